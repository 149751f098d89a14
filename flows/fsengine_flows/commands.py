"""Implementations of the commands that `cli` parses."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

lazy import httpx
lazy import pandas as pd

from fsengine.errors import SpecError
from fsengine.spec import Spec
lazy from fsengine import api
lazy from fsengine.demo import surface
lazy from fsengine.io.formats.write import write_table
lazy from fsengine.io.load import is_small_source
lazy from fsengine.io.sources.opening import check_source_exists
lazy from fsengine.io.storage import Directory
lazy from fsengine.pipeline.comparison import Comparison
lazy from fsengine.pipeline.export import export_features
lazy from fsengine.pipeline.run import Run, prepare_dataset
lazy from fsengine.preprocessing.loading import load_validated
lazy from fsengine.publishing.history import list_history
lazy from fsengine.publishing.outputs import OutputStore
lazy from fsengine.publishing.publishing import promote_selection, unpin_selection
lazy from fsengine.report import wording
lazy from fsengine.report.terminal import display_progress, print_frame, print_selection
lazy from fsengine.result.segments import Segments
lazy from fsengine.result.selection import Selection
lazy from fsengine.spec.source import make_absolute
lazy from fsengine_flows.compare import compare_methods
lazy from fsengine_flows.deploy import DeployOptions, apply_deployment, serve_deployment
lazy from fsengine_flows.selection import select_features
lazy from fsengine_flows.server import ensure_server, is_server_configured
lazy from fsengine_tasks.events import announce_change


def make_spec(
    spec_file: Path | None,
    options: dict[str, Any],
    ignore: list[str] | None = None,
    seconds: float | None = None,
) -> Spec:
    overrides = {key: value for key, value in options.items() if value is not None}
    if isinstance(targets := overrides.get("target"), list) and len(targets) == 1:
        overrides["target"] = targets[0]
    if spec_file is None and not {"data", "target"} <= overrides.keys():
        raise SpecError("Give a table and --target, or a spec file with --spec")
    spec = Spec.load(spec_file, **overrides) if spec_file else Spec.parse(overrides)
    columns = dict(spec.columns) | {"ignore": [*spec.columns.ignore, *(ignore or ())]}
    budget = dict(spec.budget) | ({} if seconds is None else {"seconds": seconds})
    return Spec.parse(dict(spec) | {"columns": columns, "budget": budget})


@contextmanager
def _handle_interrupt(is_resumable: bool = True) -> Iterator[None]:
    """Explain how to resume after Ctrl-C. Also reserves stdout for the result."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except KeyboardInterrupt:
        advice = "Progress is saved: run the same command to resume."
        if not is_resumable:
            advice = "With --output DIR, a run saves its progress and can resume."
        print(f"\nInterrupted. {advice}", file=sys.stderr)
        sys.exit(130)


@contextmanager
def _handle_connection_error() -> Iterator[None]:
    try:
        yield
    except (httpx.TransportError, RuntimeError) as error:
        # Prefect wraps a failed health check or version check in a plain RuntimeError.
        if isinstance(error, RuntimeError) and not isinstance(error.__cause__, httpx.HTTPError):
            raise
        sys.exit(f"Cannot reach the Prefect server; check PREFECT_API_URL. {error}")


def _print_segments(segments: Segments, as_json: bool, output: str | None) -> None:
    if as_json:
        sys.stdout.write(segments.to_json())
    else:
        rows = [
            (segments.numbers[value], str(value), each.rows["used"], each.score, each.features)
            for value, each in segments.items()
        ]
        columns = ["segment", str(segments.by), "rows", "score", "features"]
        print_frame(pd.DataFrame(rows, columns=columns), as_json=False)
        if output:
            print(f"\nReports: {output.rstrip('/')}/*/report.html")
    for value, selection in segments.items():
        for warning in selection.warnings:
            print(f"Warning for {value!r}: {warning}", file=sys.stderr)
    for value, error in segments.errors.items():
        print(f"No selection for {value!r}: {error}", file=sys.stderr)


def _print_result(selection: Selection | Segments, as_json: bool, output: str | None) -> None:
    if isinstance(selection, Segments):
        _print_segments(selection, as_json, output)
    elif as_json:
        sys.stdout.write(selection.to_json())
        for warning in selection.warnings:
            print(f"Warning: {warning}", file=sys.stderr)
    else:
        print_selection(selection, output)


def select_locally(spec: Spec, as_json: bool) -> None:
    with _handle_interrupt(is_resumable=spec.output is not None):
        selection = api.select(spec, progress=True)
    _print_result(selection, as_json, spec.output)


def _can_validate_early(spec: Spec) -> bool:
    """Invalid input should fail before a server starts, but only the flow reads a large source."""
    assert spec.data
    check_source_exists(spec.data)
    return not spec.credentials and is_small_source(spec)


def run_flow(spec: Spec, as_json: bool) -> None:
    with _handle_interrupt():
        frame = None
        if _can_validate_early(spec) and spec.by is None:
            frame = load_validated(None, spec)
            Run(prepare_dataset(frame, spec))
        with _handle_connection_error(), display_progress("Starting the Prefect flow") as callback:
            selection = select_features(frame, spec=spec, progress=callback)
    _print_result(selection, as_json, spec.output)


def print_ranking(spec: Spec, ranker: str, top: int | None, as_json: bool) -> None:
    fields = {key: getattr(spec, key) for key in ("task", "columns", "expect", "bins", "seed")}
    print_frame(api.rank(spec.data, spec.target, ranker, top, **fields), as_json)


def apply_selection(selection_path: str, file: str, output: str, keep: list[str]) -> None:
    row_count, column_count = export_features(Selection.load(selection_path), file, output, keep)
    print(f"Wrote {row_count:,} rows of {column_count:,} columns to {output}")


def compare_specs(spec_files: list[Path], data: str | None, as_json: bool) -> None:
    if not spec_files:
        raise SpecError("Give the spec files to compare")
    specs = [make_spec(file, {"data": data and {"path": data}}) for file in spec_files]
    names = [file.stem for file in spec_files]
    if len(set(names)) < len(names):
        names = list(map(str, spec_files))
    with _handle_interrupt():
        if _can_validate_early(specs[0]):
            Comparison(None, specs)
        with _handle_connection_error(), ensure_server():
            table = compare_methods(dict(zip(names, specs, strict=True)))
    print_frame(table if as_json else table.drop(columns=["score_name", "reused"]), as_json)


def deploy_spec(
    location: str, serve: bool, image: str | None, assignments: list[str], **fields: Any
) -> None:
    is_block = location.startswith("fsengine-spec/") and not os.path.exists(location)
    spec = location if is_block else Spec.load(location)
    job_variables = _parse_job_variables(assignments) | ({"image": image} if image else {})
    # A served run logs to this terminal. This must precede the lazy import of Prefect.
    del os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"]
    options = DeployOptions(spec, job_variables=job_variables, **fields)
    with _handle_connection_error():
        if serve:
            serve_deployment(options)
            return
        has_changed, pool_name = apply_deployment(options)
    status = "deployed" if has_changed else "up to date"
    print(f"{options.full_name} is {status}. To run it, start:")
    print(f"  prefect worker start --pool {pool_name} --limit 1")


def _parse_job_variables(assignments: list[str]) -> dict[str, Any]:
    """Parse KEY=VALUE strings. VALUE may be JSON, and `env.NAME` is a key nested in `env`."""
    variables: dict[str, Any] = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not (key and separator):
            raise SpecError("--job-variable takes KEY=VALUE, such as env.AWS_REGION=eu-west-1")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        parent, _, child = key.partition(".")
        if not child:
            variables[key] = value
        else:
            is_string = parent == "env" and value is not None  # environment values are strings
            variables.setdefault(parent, {})[child] = text if is_string else value
    return variables


def print_history(output_directory: str, as_json: bool) -> None:
    print_frame(pd.DataFrame(list_history(Directory(output_directory))), as_json)


def promote_and_announce(output_directory: str, name: str, pin: bool) -> None:
    output = Directory(make_absolute(output_directory))
    selection = promote_selection(OutputStore(output), name, pin=pin)
    print(f"Promoted {name}. {wording.describe_selection(selection)}")
    if selection.pinned:  # even without `pin`, as only `unpin` releases a pin
        print(f"It is pinned until: fsengine unpin {output_directory}")
    # Only flows write this file, so other directories have no subscribers and need no Prefect.
    has_subscribers = "announced.json" in output.list_names()
    if has_subscribers and not (is_server_configured() and announce_change(output)):
        print("No Prefect server stored the event, so the flow's next run announces any change.")


def unpin_output(output_directory: str) -> None:
    if unpin_selection(OutputStore(Directory(make_absolute(output_directory)))):
        print("Unpinned. The next run that passes the gate is published.")
    else:
        print("Nothing was pinned.")


def run_demo(output: str, as_json: bool) -> None:
    path = os.path.join(output, "surface.parquet")
    write_table(surface(), path)
    print(f"In {path}, z depends on x and y; the other ten columns are noise.", file=sys.stderr)
    spec = Spec.parse({"data": path, "target": "z", "search": "annealing", "output": output})
    run_flow(spec, as_json)
