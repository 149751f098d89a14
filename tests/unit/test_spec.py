import pytest

from fsengine import Spec, SpecError
from helpers import ROOT


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"serch": "forward"}, "unknown key 'serch'; did you mean 'search'"),
        ({"search": "anealing"}, "did you mean 'annealing'"),
        ({"search": {"kind": "annealing", "chain": 2}}, "did you mean 'chains'"),
        ({"search": {"kind": "annealing", "steps": -1}}, "steps: should be greater"),
        ({"size": {"min": 3, "max": 2}}, r"min \(3\) is greater than max \(2\)"),
        ({"seed": -1, "leaks": "no"}, "(?s)leaks.*seed"),
        ({"output": "s3://me:password@bucket/x"}, "no credentials"),
        (
            {"fitness": {"kind": "estimator", "estimator": "os.system"}},
            "not a classifier or regressor",
        ),
        ({"fitness": {"kind": "custom", "code": "os.system"}}, "cannot name code"),
        (
            {"fitness": {"kind": "lightgbm", "params": {"forcedsplits_filename": "f"}}},
            "not allowed",
        ),
    ],
)
def test_invalid_spec_reports_its_error(fields, message):
    with pytest.raises(SpecError, match=message):
        Spec.parse({"target": "y"} | fields)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: a\ntarget: y\ntarget: z", "line 3 repeats 'target'"),
        ("data: [a", "not valid YAML"),
        ("- a", "must be a mapping"),
        ("target: y", "data: is required"),
        ("data: !!python/name:os.getcwd\ntarget: y", "not valid YAML"),
        ("#" * 16_000_001, "over the limit"),
    ],
    ids=range(6),
)
def test_invalid_spec_file_reports_its_error(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(SpecError, match=message):
        Spec.load(tmp_path / "s.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_paths_are_relative_to_the_file_and_no_stays_a_string(tmp_path, encoding):
    (tmp_path / "s.yaml").write_text("data: größe.csv\r\ntarget: no\r\noutput: ../out", encoding)
    spec = Spec.load(tmp_path / "s.yaml")
    assert (spec.data.path, spec.target) == (str(tmp_path / "größe.csv"), "no")
    assert spec.output == str(tmp_path.parent / "out")


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("deployments/*/*.yaml")), ids=lambda file: file.stem
)
def test_example_specs_round_trip_through_json(file):
    spec = Spec.load(file)
    assert Spec.parse(spec.plain()) == spec


def test_labels_are_not_coerced_and_integers_are_decimal(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "data: {path: a.csv, missing: [NULL, -200]}\ntarget: 3.10\nseed: 010\n"
        "columns: {ignore: [01, 7, 12:30, TRUE], time: null}\nexpect: {007: number}\n"
        "fitness: {kind: lightgbm, params: {learning_rate: 1e-2}}"
    )
    spec = Spec.load(tmp_path / "s.yaml")
    assert (spec.target, spec.data.missing, spec.seed) == ("3.10", ["NULL", -200], 10)
    assert (spec.columns.ignore, list(spec.expect)) == (["01", 7, "12:30", "TRUE"], ["007"])
    assert spec.fitness.params == {"learning_rate": 0.01}
