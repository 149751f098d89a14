import io
import json
import sys
from unittest import mock

import pandas as pd
import pyarrow.parquet
import pytest
import yaml
from prefect.settings import PREFECT_API_URL, temporary_settings

from fsengine.errors import explain_missing_openmp
from fsengine_flows import commands
from helpers import make_planted_frame, run_command, write_spec


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_planted_frame().assign(plan=["gold", "basic"] * 300).to_csv("t.csv", index=False)
    return "t.csv"


def test_select_prints_a_plain_table_when_piped(cli, table):
    stdout, _ = cli("select", table, "--target", "Y", "--ignore", "c5")
    assert stdout.startswith("2 of 7 columns were selected for y")
    assert "listed in columns.ignore" in stdout
    assert "regression (inferred)" in stdout
    assert "\x1b" not in stdout


def test_json_output_equals_the_stored_selection(cli, table, tmp_path):
    stdout, _ = cli(
        "select", table, "--target", "y", "--search", "forward", "--output", "o", "--json"
    )
    assert stdout == (tmp_path / "o/selection.json").read_text()
    keys = {"format", "features", "searched", "score", "stopped_by", "evaluations", "versions"}
    assert keys <= json.loads(stdout).keys()


def test_select_accepts_several_files_and_targets(cli, table):
    make_planted_frame(seed=1).assign(plan="gold").to_csv("u.csv", index=False)
    stdout, _ = cli("select", table, "u.csv", "--target", "y", "--target", "c0", "--json")
    assert (json.loads(stdout)["rows"]["used"], json.loads(stdout)["target"]) == (1200, ["y", "c0"])


def test_rank_prints_the_top_columns(cli, table):
    stdout, _ = cli("rank", table, "--target", "y", "--by", "pearson", "--top", 2, "--json")
    assert {row["feature"] for row in json.loads(stdout)} == {"c0", "c1"}


def test_init_writes_a_valid_spec_without_cell_values(cli, table, tmp_path):
    cli("init", table, "--target", "y")
    text = (tmp_path / "t.yaml").read_text()
    assert yaml.safe_load(text)["expect"]["plan"] == {"type": "category", "nullable": False}
    assert "gold" not in text
    assert "2 of 7" in cli("select", "--spec", "t.yaml")[0]
    assert "exists already" in cli("init", table, "--target", "y", status=2)[1]


def test_apply_preserves_index_order_and_types(cli, table):
    cli("select", table, "--target", "y", "--output", "o")
    later = make_planted_frame(seed=1).drop(columns="y").astype({"c0": "float32"})
    later = later.assign(key=pd.array([1, None] * 300, "Int16")).sample(frac=1).rename_axis("row")
    later.to_parquet("later.parquet")
    cli("apply", "o", "later.parquet", "--output", "reduced.parquet", "--keep", "key")
    reduced = pd.read_parquet("reduced.parquet")
    assert sorted(reduced) == ["c0", "c1", "key"]
    pd.testing.assert_frame_equal(reduced, later[reduced.columns])
    assert pyarrow.parquet.read_schema("reduced.parquet").field("key").type == "int16"
    later.drop(columns="c1").to_csv("less.csv")
    assert "no column 'c1'" in cli("apply", "o", "less.csv", "--output", "x.csv", status=2)[1]


@pytest.mark.parametrize(
    ("row_count", "fields", "message"),
    [
        (99, {"data": "other.csv"}, "no such file"),
        (99, {"target": "yy"}, "did you mean 'y'"),
        (99, {"sead": 1}, "did you mean 'seed'"),
        (0, {}, "is empty"),
        (99, {"expect": {"c0": {"min": 9}}}, "'c0' fails min: 9 in 99 rows"),
    ],
)
def test_invalid_input_exits_with_status_2_before_the_flow_starts(
    tmp_path, cli, monkeypatch, row_count, fields, message
):
    monkeypatch.setitem(vars(commands), "select_features", None)  # a call would raise TypeError
    stdout, stderr = cli(
        "run", write_spec(tmp_path, make_planted_frame().head(row_count), **fields), status=2
    )
    assert (stdout, message in stderr, stderr.count("\n")) == ("", True, 1)


@pytest.mark.parametrize(
    "loader_message",
    [
        "libgomp.so.1: cannot open shared object file: No such file or directory",
        "dlopen(lib_lightgbm.dylib, 0x0006): Library not loaded: @rpath/libomp.dylib",
    ],
)
def test_missing_openmp_runtime_is_explained(cli, table, monkeypatch, loader_message):
    def raise_error(*_, **__):
        raise OSError(loader_message)

    monkeypatch.setattr("fsengine.api.select", raise_error)
    cli("select", table, "--target", "y", status=explain_missing_openmp(OSError(loader_message)))
    assert "libgomp1" in explain_missing_openmp(OSError(loader_message))
    assert explain_missing_openmp(OSError("No space left on device")) is None


def test_output_is_escaped_on_an_ascii_console(cli, tmp_path, monkeypatch):
    spec = write_spec(tmp_path, make_planted_frame().rename(columns={"c0": "возраст"}))
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))
    cli("select", "--spec", spec)
    console.flush()
    assert b"\\u0432\\u043e" in console.buffer.getvalue()


@pytest.mark.parametrize("command", ["run", "deploy"])
def test_unreachable_server_is_reported_without_a_traceback(cli, tmp_path, closed_address, command):
    spec = write_spec(tmp_path, make_planted_frame())
    with (
        temporary_settings({PREFECT_API_URL: f"http://{closed_address}/api"}),
        mock.patch("sys.exit", wraps=sys.exit) as exit_spy,
    ):
        cli(command, spec, status=None)
    assert exit_spy.call_args.args[0].startswith("Cannot reach the Prefect server")


def list_imported_modules(statement):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {statement}"
    return set(run_command("-c", script, program=sys.executable)[0].split())


def test_help_imports_no_large_library():
    statement = "sys.argv[1:] = ['--help']; from fsengine_flows.cli import main; main()"
    modules = list_imported_modules(statement)
    assert "cyclopts" in modules
    assert not {"numpy", "prefect", "pydantic"} & modules


def test_prefect_entry_point_does_not_import_the_engine():
    modules = list_imported_modules("import fsengine_flows.blocks")
    ours = {name for name in modules if name.startswith("fsengine")}
    assert ours == {"fsengine_flows", "fsengine_flows.blocks"}
