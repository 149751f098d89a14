"""Writes docs/api.md from the docstrings: `python docs/make_api.py`."""

import inspect
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import griffe
from pydantic import BaseModel

import fsengine
import fsengine_flows
import fsengine_tasks

HEADER = """# API reference

`python docs/make_api.py` writes this page from the docstrings.
[Getting started](getting-started.md) shows these names in use, and defines the terms.
Among the spec's fields, `search[annealing].chains` means `search: {kind: annealing, chains: ...}`.
"""
PACKAGES = {
    fsengine: [
        "select", "rank", "score", "Selection", "Segments", "FeatureSelector", "Spec", "SpecError",
        "DataError", "Rejected", "Progress", "Space",
    ],
    fsengine_flows: ["select_features", "selection_flow", "compare_methods", "SelectionSpec"],
    fsengine_tasks: ["ingest", "discretize", "score", "search", "checkpoint", "confirm", "publish"],
}  # fmt: skip
SPEC_METHODS = ("load", "parse", "plain", "anchored")  # the others are internal
TITLES = {"parameters": "Parameter", "attributes": "Attribute", "raises": "Raises"}


def iter_public_objects() -> Iterator[tuple[str, Any]]:
    """Yield each export with its qualified name. A flow or task is unwrapped to its function."""
    for package, names in PACKAGES.items():
        for name in names:
            exported = getattr(package, name)
            yield f"{package.__name__}.{name}", getattr(exported, "fn", exported)


def get_public_members(cls: type) -> dict[str, Any]:
    """Return the public methods and properties of `cls` that this project defines."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("fsengine")]
    names = [name for base in bases for name in vars(base) if not name.startswith("_")]
    return {
        name: member
        for name in (SPEC_METHODS if cls is fsengine.Spec else names)
        if isinstance(member := getattr(cls, name), property | cached_property)
        or (inspect.isroutine(member) and member.__module__.startswith("fsengine"))
    }


def render_table(header: list[str], rows: Iterable[Iterable[Any]]) -> str:
    """Return a Markdown table without its empty columns."""
    cells = [[" ".join(str(cell or "").split()).replace("|", r"\|") for cell in r] for r in rows]
    columns = [column for column in zip(header, *cells, strict=True) if any(column[1:])]
    lines = ["| " + " | ".join(row) + " |" for row in zip(*columns, strict=True)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])


def render_signature(name: str, function: Any) -> str:
    """Omit the annotations, since the parameter tables are more informative."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def render_docstring(owner: Any) -> Iterator[str]:
    text = inspect.getdoc(owner) or ""
    style = "numpy" if "\n---" in text else "google"  # Prefect parses only the Google style
    for section in griffe.Docstring(text).parse(style, warnings=False):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind == "returns":
            annotation = section.value[0].annotation
            return_type = f" {annotation}." if annotation else ""
            description = " ".join(item.description for item in section.value)
            yield f"**Returns:**{return_type} {description}".rstrip()
        elif kind == "raises":
            rows = [(f"`{item.annotation}`", item.description) for item in section.value]
            yield render_table([TITLES[kind], "When"], rows)
        elif kind in TITLES:
            rows = [(f"`{item.name}`", item.annotation, item.description) for item in section.value]
            yield render_table([TITLES[kind], "Type", "Meaning"], rows)


def iter_type_leaves(annotation: Any) -> Iterator[Any]:
    """Yield the pydantic models and the string literals in `annotation`."""
    if get_origin(annotation) is Literal:
        yield from (value for value in get_args(annotation) if isinstance(value, str))
    elif inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    else:
        for argument in get_args(annotation):
            yield from iter_type_leaves(argument)


def iter_field_rows(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield a row for each field, recursively. A method's options are prefixed with its kind."""
    for name, field in model.model_fields.items():
        if name == "kind" and prefix.endswith("]."):
            continue
        leaves = list(iter_type_leaves(field.annotation))
        models = [leaf for leaf in leaves if not isinstance(leaf, str)]
        kinds = {m: get_args(m.model_fields["kind"].annotation) for m in models if len(models) > 1}
        choices = [leaf for leaf in leaves if isinstance(leaf, str)]
        choices += [kind for names in kinds.values() for kind in names if kind != "custom"]
        value = getattr(field.default, "kind", None) if kinds else field.default
        default = "required" if field.is_required() else ""
        if isinstance(value, str | int | float):
            default = f"`{str(value).lower()}`"
        description = field.description or ""
        if choices:
            description += f" Takes {', '.join(f'`{choice}`' for choice in choices)}."
        yield f"`{prefix}{name}`", default, description
        if prefix == "search[ranking].":
            continue  # its rankers are listed under `screen.by`
        for nested in models:
            suffix = f"[{', '.join(kinds[nested])}]" if kinds else ""
            if get_origin(field.annotation) is dict:
                suffix += ".COLUMN"
            yield from iter_field_rows(nested, f"{prefix}{name}{suffix}.")


def render_entry(qualified_name: str, owner: Any) -> Iterator[str]:
    name = qualified_name.rpartition(".")[2]
    yield f"## {qualified_name}"
    if not inspect.isclass(owner):
        yield render_signature(name, owner)
    elif issubclass(owner, Exception):
        yield f"A `{owner.__base__.__name__}`."
    yield from render_docstring(owner)
    if not inspect.isclass(owner):
        return
    if issubclass(owner, BaseModel):
        yield render_table(["Field", "Default", "Meaning"], iter_field_rows(owner))
    for member_name, member in get_public_members(owner).items():
        yield f"### {name}.{member_name}"
        if callable(member):
            yield render_signature(member_name, member)
        yield from render_docstring(member)


def render_page() -> str:
    contents = [
        f"- `{package.__name__}`: "
        + ", ".join(f"[{name}](#{package.__name__}{name.lower()})" for name in names)
        for package, names in PACKAGES.items()
    ]
    blocks = [block for export in iter_public_objects() for block in render_entry(*export) if block]
    return "\n\n".join([HEADER.rstrip(), "\n".join(contents), *blocks]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_page(), encoding="utf-8")
