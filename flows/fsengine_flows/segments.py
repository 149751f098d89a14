"""The body of the selection flow for a spec with `by`."""

from typing import Any

from prefect import get_run_logger

from fsengine.errors import get_message
from fsengine.execution.progress import Progress
from fsengine.report import wording
from fsengine.result.segments import Segments
from fsengine.result.selection import Selection
from fsengine_flows.request import Request
from fsengine_tasks.artifacts import ProgressArtifact, create_segments_artifact
from fsengine_tasks.internals import quote_argument
from fsengine_tasks.partitions import delete_partition_checkpoints
from fsengine_tasks.redaction import redact_errors, redact_selection, redact_text
from fsengine_tasks.segments import iter_segment_outcomes, split_segments
from fsengine_tasks.storage import get_job_name


@redact_errors
def run_segments(request: Request) -> Segments:
    """Run one task per segment in the current flow run. It fails only if every segment fails."""
    spec, logger = request.spec, get_run_logger()
    table = split_segments(quote_argument(request.frame), quote_argument(spec))
    artifact = ProgressArtifact(job_name := get_job_name(spec))
    outcomes: dict[Any, Selection | Exception] = {}
    evaluation_count = 0
    for value, outcome in iter_segment_outcomes(table):
        outcomes[value], number = outcome, table.numbers[value]
        if isinstance(outcome, Exception):
            logger.error("Segment %d: %s", number, redact_text(get_message(outcome)))
        else:
            evaluation_count += sum(outcome.evaluations.values())
            redacted = redact_selection(outcome)
            for warning in redacted.warnings:
                logger.warning("Segment %d: %s", number, warning)
            logger.info("Segment %d: %s", number, wording.describe_selection(redacted))
        stage = f"{len(outcomes)} of {len(table.rows)} segments"
        fraction = len(outcomes) / len(table.rows)
        progress = Progress(stage, evaluation_count, None, [], fraction, None)
        artifact.update_progress(progress)
        if request.on_progress:
            request.on_progress(progress)
    delete_partition_checkpoints(spec)
    segments = table.make_result(outcomes)
    create_segments_artifact(segments, job_name)
    artifact.mark_complete(f"{len(segments):,} of {len(outcomes):,} segments have a selection")
    return segments
