"""Prefect artifacts of a run. They contain column names, verdicts and scores, but no cell values.

Delivery is best effort: background threads send them, and an error never fails the run.
"""

import contextvars
import logging
import re
import threading
import time
from collections.abc import Callable
from typing import Any
from uuid import UUID

from prefect import artifacts

from fsengine.errors import get_message
from fsengine.execution.progress import Progress
from fsengine.report import wording
from fsengine.result.segments import Segments
from fsengine.result.selection import Selection
from fsengine_tasks.internals import call_sync
from fsengine_tasks.redaction import redact_text
lazy from fsengine.report import plots

logger = logging.getLogger("fsengine")

MAX_ROWS = 500
PROGRESS_INTERVAL_SECONDS = 5
SEND_TIMEOUT_SECONDS = 10  # how long a finished run blocks on one artifact
_MARKDOWN_SYNTAX = r"[\\`*\[\]<>|$~&#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."


def escape_markdown(value: object) -> str:
    """Return one line of Markdown that renders `value` literally."""
    line = " ".join(str(value).split())
    return re.sub(_MARKDOWN_SYNTAX, lambda match: f"&#{ord(match[0])};", line)


def escape_table_cell(value: object) -> str:
    """Escape only potential links and tags: some Prefect UIs render a cell as plain text."""
    return escape_markdown(value) if re.search(r"<\S|\]\(", str(value)) else str(value)


def _send_in_background(send: Callable[[], object]) -> threading.Thread:
    """Call `send` in a thread that inherits the run context and only logs errors."""

    def try_send() -> None:
        try:
            send()
        except Exception as error:
            logger.warning("Could not send an artifact to Prefect: %s", type(error).__name__)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[try_send], daemon=True)
    thread.start()
    return thread


def create_artifact(create: Any, *arguments: Any) -> None:
    """Call one of Prefect's `create_*_artifact`, blocking for at most SEND_TIMEOUT_SECONDS."""
    _send_in_background(lambda: call_sync(create, *arguments)).join(SEND_TIMEOUT_SECONDS)


class ProgressArtifact:
    """At most one update is in flight; updates that arrive in the meantime are dropped."""

    def __init__(self, job_name: str) -> None:
        self.key = f"{job_name}-progress"
        self.id: UUID | None = None
        self._start_update(0.0, "Starting")

    def update_progress(self, progress: Progress) -> None:
        is_due = time.monotonic() - self.updated_at > PROGRESS_INTERVAL_SECONDS
        if is_due and not self.sender.is_alive():
            self._start_update(100 * progress.fraction, wording.format_progress(progress))

    def mark_complete(self, description: str) -> None:
        self.sender.join(SEND_TIMEOUT_SECONDS)
        if not self.sender.is_alive():
            self._start_update(100.0, description)
            self.sender.join(SEND_TIMEOUT_SECONDS)

    def _start_update(self, percent: float, description: str) -> None:
        markdown = escape_markdown(description)

        def send_update() -> None:
            if self.id:
                call_sync(artifacts.update_progress_artifact, self.id, percent, markdown)
            else:
                self.id = call_sync(artifacts.create_progress_artifact, percent, self.key, markdown)

        self.updated_at, self.sender = time.monotonic(), _send_in_background(send_update)


def create_segments_artifact(segments: Segments, job_name: str) -> None:
    rows = []
    for value, number in sorted(segments.numbers.items(), key=lambda item: item[1])[:MAX_ROWS]:
        selection, error = segments.get(value), segments.errors.get(value)
        features = ", ".join(map(str, selection.features if selection else ()))
        rows.append(
            {
                "segment": number,
                "rows": selection and selection.rows["used"],
                "score": selection and selection.score,
                "features": escape_table_cell(features),
                "error": error and escape_table_cell(redact_text(get_message(error))),
            }
        )
    description = f"{len(rows):,} of {len(segments.numbers):,} segments"
    create_artifact(artifacts.create_table_artifact, rows, f"{job_name}-segments", description)


def create_summary_artifacts(selection: Selection, job_name: str, output_url: str) -> None:
    verdicts = selection.verdicts[:MAX_ROWS]  # the selected features come first
    feature_list = "\n".join(
        f"- **{escape_markdown(row['column'])}**: {escape_markdown(row['reason'])}"
        for row in verdicts[: len(selection.features)]
    )
    plot_uri = plots.render_data_uri(plots.plot_score_by_size, selection, form="png")
    paragraphs = [
        f"## {escape_markdown(wording.describe_selection(selection))}",
        *map(escape_markdown, wording.get_headline(selection)),
        *(f"> {escape_markdown(warning)}" for warning in selection.warnings),
        feature_list,
        *map(escape_markdown, wording.get_run_details(selection)),
        f"![Score by size]({plot_uri})",
        f"Stored in {escape_markdown(output_url)}",
    ]
    summary = "\n\n".join(paragraphs)
    create_artifact(artifacts.create_markdown_artifact, summary, f"{job_name}-summary")

    rows = [
        {
            "column": escape_table_cell(row["column"]),
            "verdict": row["verdict"],
            "contribution": wording.format_contribution(row),
            "reason": escape_table_cell(row["reason"]),
        }
        for row in verdicts
    ]
    description = f"{len(rows):,} of {len(selection.verdicts):,} columns"
    create_artifact(artifacts.create_table_artifact, rows, f"{job_name}-columns", description)
