"""Runs documented page's examples in order in an empty directory, and checks links and coverage."""

import dataclasses
import inspect
import json
import re
import runpy
import shlex

import pytest

import fsengine
from fsengine.demo import churn
from fsengine.result.verdicts import Verdict
from fsengine.spec.sections import Columns
from helpers import ROOT, make_planted_frame, on_other_server, on_server

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
XDIST_GROUPS = {"prefect": on_server, "tutorial": on_other_server}  # pages that need the server
# These pages render reports only as a side effect, and of the same table as getting-started.
PAGES_WITHOUT_RENDERING = ("prefect", "unattended")


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def api():
    return runpy.run_path(str(ROOT / "docs/make_api.py"))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=XDIST_GROUPS.get(page.stem, ()))
        for page in PAGES
        if re.search("```(python|yaml|sh)", read_page(page))
    ],
)
def test_examples_run(page, tmp_path, monkeypatch, cli, request):
    if page.stem in XDIST_GROUPS:
        request.getfixturevalue("client")
    if page.stem in PAGES_WITHOUT_RENDERING:
        request.getfixturevalue("no_pictures")
    monkeypatch.chdir(tmp_path)
    churn().to_parquet("churn.parquet")
    namespace = {"__name__": "example"}
    for language, block in re.findall(r"```(\w*)\n(.*?)```", read_page(page), re.DOTALL):
        if language == "python":
            exec(block, namespace)
        elif language == "yaml":
            (tmp_path / "example.yaml").write_text(block)
            assert fsengine.select(spec="example.yaml").features
        elif language == "sh":
            for line in block.splitlines():
                cli(*shlex.split(line)[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:  # GitHub's slugs of the headings
            headings = re.findall(r"^#+ (.*)", read_page(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_readme_lists_every_page():
    readme = read_page("README.md")
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_field_is_documented():
    stored = json.loads(fsengine.select(make_planted_frame(), "y").to_json())
    for page, fields in (
        ("spec", [*fsengine.Spec.model_fields, *Columns.model_fields]),
        ("formats", stored),
        ("getting-started", list(Verdict)),
    ):
        text = read_page(f"docs/{page}.md")
        assert [field for field in fields if not re.search(f"`{field}[`:]", text)] == []


def test_api_reference_is_current(api):
    assert read_page("docs/api.md") == api["render_page"](), "run python docs/make_api.py"


def test_api_reference_has_every_public_name(api):
    for package, listed in api["PACKAGES"].items():
        assert {name for name in package.__all__ if not name.startswith("_")} <= set(listed)


def test_docstrings_describe_every_parameter_and_attribute(api):
    def get_documented_names(owner):
        rows = "\n".join(api["render_docstring"](owner))
        return {name.lstrip("*") for name in re.findall(r"^\| `(.*?)`", rows, re.MULTILINE)}

    missing = []
    for name, owner in api["iter_public_objects"]():
        members = api["get_public_members"](owner) if inspect.isclass(owner) else {}
        missing += [
            f"{name}.{member}" for member, documented in members.items() if not documented.__doc__
        ]
        # The methods of Space have one-line docstrings.
        methods = [] if name == "fsengine.Space" else list(filter(callable, members.values()))
        has_fields = dataclasses.is_dataclass(owner) or owner is fsengine.FeatureSelector
        for documented in [*[owner] * (has_fields or inspect.isroutine(owner)), *methods]:
            undocumented = (
                inspect.signature(documented).parameters.keys()
                - {"self"}
                - get_documented_names(documented)
            )
            missing += [f"{name}: {key}" for key in undocumented if not key.startswith("_")]
    assert missing == []
