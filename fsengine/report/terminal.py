"""Progress and results on a terminal, or as plain lines if the stream is not a TTY."""

import json
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

lazy import pandas as pd
lazy from rich import box
lazy from rich import progress as rich_progress
lazy from rich.console import Console
lazy from rich.table import Column, Table
lazy from rich.text import Text

from fsengine.report import wording
from fsengine.result.verdicts import Verdict, VerdictRow
lazy from fsengine.execution.progress import Progress
lazy from fsengine.result.result import Result

PLAIN_PROGRESS_SECONDS = 5  # between progress lines when stderr is not a TTY
MAX_UNSELECTED_ROWS = 12


def _escape_controls(value: object) -> str:
    """Escape control characters, so that a column label cannot inject a terminal sequence."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(value))


@contextmanager
def display_progress(title: str = "Starting") -> Iterator[Callable[[Progress], None]]:
    """Yield a progress callback that writes to stderr."""
    if not sys.stderr.isatty():
        printed_at = time.monotonic()

        def print_progress(progress: Progress) -> None:
            nonlocal printed_at
            if time.monotonic() - printed_at > PLAIN_PROGRESS_SECONDS:
                printed_at = time.monotonic()
                line = _escape_controls(wording.format_progress(progress))
                print(line, file=sys.stderr, flush=True)

        yield print_progress
        return

    with rich_progress.Progress(
        rich_progress.SpinnerColumn(),
        rich_progress.BarColumn(16),
        rich_progress.TimeElapsedColumn(),
        rich_progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(title, total=None)

        def update_bar(progress: Progress) -> None:
            description = _escape_controls(wording.format_progress(progress))
            bar.update(task, total=1, completed=progress.fraction, description=description)

        yield update_bar


def _print_line(text: str, style: str = "") -> None:
    text = _escape_controls(text)
    if sys.stdout.isatty():
        Console().print(text, style=style, markup=False, highlight=False, emoji=False)
    else:
        print(text)


def _print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], highlight_count: int = 0
) -> None:
    """On a TTY, the first `highlight_count` rows are green."""
    rows = [list(map(_escape_controls, row)) for row in rows]
    if not sys.stdout.isatty():
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for row in [header, *rows]:
            print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
        return

    columns = (Column(name, overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, row in enumerate(rows):
        table.add_row(*map(Text, row), style="green" if index < highlight_count else None)
    Console().print(table)


def _format_row(selection: Result, row: VerdictRow) -> list[str]:
    verdict, reason = row["verdict"], row["reason"]
    if verdict == Verdict.SELECTED and selection.confirmed:
        verdict += f", {wording.get_evidence_level(selection, row)}"
    if row["column"] in selection.features and (substitutes := wording.format_substitutes(row)):
        reason += f"; {substitutes} could replace it"
    return [row["column"], verdict, wording.format_contribution(row), reason]


def print_selection(selection: Result, output: str | None) -> None:
    _print_line(wording.describe_selection(selection), "bold")
    for sentence in wording.get_headline(selection):
        _print_line(sentence)
    for warning in selection.warnings:
        _print_line(f"Warning: {warning}", "yellow")
    feature_count = len(selection.features)
    unselected = selection.verdicts[feature_count:]
    if len(unselected) > MAX_UNSELECTED_ROWS:
        unselected = [
            row
            for row in unselected
            if row["verdict"] != Verdict.NO_EVIDENCE or row["column"] in selection.searched
        ][:MAX_UNSELECTED_ROWS]
    listed = selection.verdicts[:feature_count] + unselected
    print()
    if rows := [_format_row(selection, row) for row in listed]:
        _print_table(["column", "verdict", "contribution", "reason"], rows, feature_count)
    omitted = Counter(row["verdict"] for row in selection.verdicts)
    omitted -= Counter(row["verdict"] for row in listed)
    if omitted:
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in omitted.items())
        _print_line(f"Not listed: {counts}", "dim")
    print()
    details = [wording.describe_tradeoff(selection), *wording.get_run_details(selection)]
    for sentence in filter(None, details):
        _print_line(sentence)
    if output:
        _print_line(f"Report: {output.rstrip('/')}/report.html")


def print_frame(frame: pd.DataFrame, as_json: bool) -> None:
    if as_json:
        records = frame.astype(object).where(frame.notna(), None).to_dict("records")
        print(json.dumps(records, default=str))
    else:
        rows = [list(map(_format_cell, row)) for row in frame.itertuples(index=False)]
        _print_table(list(frame.columns), rows)


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    if isinstance(value, float):
        return "" if pd.isna(value) else f"{value:.4g}"
    return str(value)
