"""Argument parsing. The implementations are imported lazily, which keeps `--help` fast."""

import atexit
import gc
import io
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

import fsengine
from fsengine.errors import DataError, SpecError, explain_missing_openmp
lazy from fsengine.pipeline.starter import write_starter_spec
lazy from fsengine_flows import commands

app = App(
    name="fsengine",
    help="Find the few columns of a table that matter, with a reason for every column.",
    help_format="plaintext",
    version=lambda: fsengine.__version__,
    default_parameter=Parameter(negative=()),
)
Targets = Annotated[list[str] | None, Parameter(json_list=False)]  # a name may begin with [
JsonFlag = Annotated[bool, Parameter(name="--json")]
SelectionJsonFlag = Annotated[
    bool, Parameter(name="--json", help="Print selection.json and nothing else.")
]


def _make_source(files: tuple[str, ...]) -> dict[str, Any] | None:
    """There may be several files, since a shell expands an unquoted glob."""
    return {"path": list(files) if files[1:] else files[0]} if files else None


@app.command(name="select", sort_key=1)
def select_features(
    *files: str,
    target: Targets = None,
    spec: Path | None = None,
    by: str | None = None,
    search: str | None = None,
    fitness: str | None = None,
    estimator: str | None = None,
    scoring: str | None = None,
    cv: int | None = None,
    tolerance: float | None = None,
    size: int | None = None,
    ignore: list[str] | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    output: str | None = None,
    as_json: SelectionJsonFlag = False,
) -> None:
    """Select features in this process, without Prefect.

    Args:
        files: A table: Parquet, CSV, Excel, Feather, JSON Lines, a directory or a URL. Several
            files are read as one table.
        target: The column to explain; repeat it for several.
        spec: A spec file. The other options override its fields.
        by: A column; each of its values gets its own selection.
        search: auto (the default), annealing, forward, backward, floating, best-first, exhaustive,
            genetic, swarm, scatter, neighbourhood or ranking.
        fitness: information, chi-square, r2, f-statistic, p-value, bic or lightgbm.
        estimator: The model to select for, such as LogisticRegression or LGBMRegressor.
        scoring: A scikit-learn scorer's name, such as roc_auc.
        cv: The number of folds.
        tolerance: The fraction of the best skill that a shorter list may give up.
        size: Select exactly this many columns.
        ignore: A column to exclude; may be repeated.
        seconds: The time limit of the search.
        seed: Seeds every random choice.
        output: A directory for the result, the report and the checkpoints that let a run resume.
    """
    fields: dict[str, Any] = {"data": _make_source(files), "target": target, "search": search}
    fields |= {"size": size, "by": by, "fitness": fitness, "seed": seed, "output": output}
    fields |= {"estimator": estimator, "scoring": scoring, "cv": cv, "tolerance": tolerance}
    commands.select_locally(commands.make_spec(spec, fields, ignore, seconds), as_json)


@app.command(name="run", sort_key=2)
def run_flow(spec: Path, /, *, as_json: SelectionJsonFlag = False) -> None:
    """Run a spec as a Prefect flow, on a temporary server if none is configured.

    Args:
        spec: A spec file.
    """
    commands.run_flow(commands.make_spec(spec, {}), as_json)


@app.command(name="rank", sort_key=3)
def rank_columns(
    *files: str,
    target: Targets = None,
    by: str = "information",
    top: int | None = None,
    spec: Path | None = None,
    ignore: list[str] | None = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank the columns with one ranker.

    Args:
        files: A table, or several files of one.
        target: The column to explain.
        by: pearson, spearman, anova, chi-square, information, mrmr, jmi, cmim, pairs, linear,
            lightgbm, forest, network or projection.
        top: Show only this many.
        spec: A spec file, for the data, the target and their options.
        ignore: A column to exclude; may be repeated.
        as_json: Print a JSON list.
    """
    fields = {"data": _make_source(files), "target": target}
    commands.print_ranking(commands.make_spec(spec, fields, ignore), by, top, as_json)


@app.command(name="apply", sort_key=4)
def apply_selection(
    selection: str, file: str, /, *, output: str, keep: list[str] | None = None
) -> None:
    """Reduce a table to the features of a stored selection.

    Args:
        selection: A selection.json, or its directory.
        file: The input table.
        output: The file to write: .parquet, .feather, .csv, .tsv or .jsonl.
        keep: An additional column to keep, such as an id; may be repeated.
    """
    commands.apply_selection(selection, file, output, keep or [])


@app.command(name="init", sort_key=5)
def write_spec(file: str, /, *, target: str, output: Path | None = None) -> None:
    """Write a starter spec, with a contract inferred from the table.

    Args:
        file: A table.
        target: The column to explain.
        output: The spec file to write; by default ./NAME.yaml, named after the table.
    """
    spec_file = write_starter_spec(file, target, output)
    print(f"Wrote {spec_file}. Next: fsengine select --spec {spec_file}")


@app.command(name="compare", sort_key=6)
def compare_specs(
    *specs: Path,
    data: str | None = None,
    as_json: JsonFlag = False,
) -> None:
    """Run several specs on one table as a flow, and compare their results.

    Args:
        specs: Spec files.
        data: A table that overrides the specs' `data`.
        as_json: Print a JSON list.
    """
    commands.compare_specs(list(specs), data, as_json)


@app.command(name="deploy", sort_key=7)
def deploy_spec(
    spec: str,
    /,
    *,
    cron: str | None = None,
    timezone: str | None = None,
    name: str | None = None,
    pool: str | None = None,
    image: str | None = None,
    tag: list[str] | None = None,
    job_variable: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    mounted: bool = False,
    serve: bool = False,
) -> None:
    """Schedule a spec on a Prefect server, with recovery after a crash.

    A repeated call updates the spec and the given options, and keeps all other settings.

    Args:
        spec: A spec file, or a block as fsengine-spec/NAME.
        cron: When to run, such as "0 6 * * 1", or none for runs that are started manually.
        timezone: The schedule's time zone; by default UTC.
        name: The deployment's name; by default the spec's.
        pool: The work pool, by default fsengine. A missing one is created as a process pool.
        image: The container image, for a Docker or Kubernetes pool.
        tag: A tag to add; may be repeated.
        job_variable: KEY=VALUE or env.NAME=VALUE, where null removes it; may be repeated.
        mounted: The spec's local paths are on volumes that the pool's containers mount.
        serve: Run it from this process, with no worker.
    """
    commands.deploy_spec(
        spec, serve, image, job_variable or [], name=name or Path(spec).stem, cron=cron,
        timezone=timezone, pool=pool, tags=tag or [], is_mounted=mounted,
    )  # fmt: skip


@app.command(name="history", sort_key=8)
def print_history(directory: str, /, *, as_json: JsonFlag = False) -> None:
    """List the published and the rejected selections in an output directory.

    Args:
        directory: A spec's output directory.
        as_json: Print a JSON list.
    """
    commands.print_history(directory, as_json)


@app.command(name="promote", sort_key=9)
def promote_selection(directory: str, name: str, /, *, pin: bool = False) -> None:
    """Make a selection current: accept a rejected one, or roll back to an earlier one.

    Args:
        directory: A spec's output directory.
        name: The selection's name, as `fsengine history` lists it.
        pin: Keep it current until `fsengine unpin`. Later runs are stored, and replace nothing.
    """
    commands.promote_and_announce(directory, name, pin)


@app.command(name="unpin", sort_key=10)
def unpin_selection(directory: str, /) -> None:
    """Let the next run replace a pinned selection.

    Args:
        directory: A spec's output directory.
    """
    commands.unpin_output(directory)


@app.command(name="demo", sort_key=11)
def run_demo(*, output: str = "runs/demo", as_json: SelectionJsonFlag = False) -> None:
    """Run the flow on a generated table: a curved surface among look-alike noise.

    Args:
        output: A directory for the table and the result.
    """
    commands.run_demo(output, as_json)


def _handle_sigterm(*_: Any) -> None:
    raise SystemExit(128 + signal.SIGTERM)  # unwinding the stack saves a final checkpoint


def main() -> None:
    os.environ.setdefault("DO_NOT_TRACK", "1")
    # The result and any error are printed here; Prefect's own logs still go to its server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    signal.signal(signal.SIGTERM, _handle_sigterm)
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape what the console cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    # Garbage collection during imports and at exit would take a sixth of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(sys.argv[1:], exit_on_error=False)
    except CycloptsError:  # cyclopts has already printed the message
        sys.exit(2)
    except (SpecError, DataError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        sys.exit(explain_missing_openmp(error) or f"Storage failed: {error}")
