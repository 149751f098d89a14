"""The selection flow: ingest, discretize, score, checkpoint, confirm, publish."""

import multiprocessing
from collections.abc import Callable
from typing import Any, cast, overload

from prefect import get_run_logger

from fsengine.api import parse_call
from fsengine.execution.loop import Loop
from fsengine.execution.progress import Progress
from fsengine.report import wording
from fsengine.result.segments import Segments
from fsengine.result.selection import Selection
from fsengine.spec import Spec
from fsengine.spec.base import Label
from fsengine_flows import recovery
from fsengine_flows.blocks import SelectionSpec
from fsengine_flows.request import (
    BLOCK_PREFIX,
    Request,
    apply_scheduled_time,
    read_request,
    redact_parameter,
    resolve_spec_block,
)
from fsengine_flows.segments import run_segments
from fsengine_flows.server import ensure_server
from fsengine_tasks import discretize, ingest
from fsengine_tasks.artifacts import ProgressArtifact
from fsengine_tasks.evaluator import open_task_evaluator
from fsengine_tasks.internals import RedactingFlow, quote_argument
from fsengine_tasks.publishing import make_publish_task
from fsengine_tasks.redaction import MAIN_GUARD_MESSAGE, redact_errors, redact_selection
from fsengine_tasks.storage import get_job_name


def run_selection(request: Request, notify: bool = True) -> Selection:
    """Run the selection's tasks in the current flow run."""
    spec, logger = request.spec, get_run_logger()
    run = discretize(
        quote_argument(ingest(quote_argument(request.frame), spec=quote_argument(spec)))
    )
    artifact = ProgressArtifact(get_job_name(run.spec, run.dataset.labels))

    def report_progress(_: Loop) -> None:
        artifact.update_progress(progress := run.get_progress())
        if request.on_progress:
            request.on_progress(progress)

    with open_task_evaluator(run, report_progress) as evaluator:
        selection = redact_errors(run.select_features)(evaluator)
    selection = make_publish_task(run)(run, quote_argument(selection), notify)
    redacted = redact_selection(selection)
    description = wording.describe_selection(redacted)
    artifact.mark_complete(description)
    for warning in redacted.warnings:
        logger.warning("%s", warning)
    sentences = [description, *wording.get_headline(redacted), *wording.get_run_details(redacted)]
    logger.info("%s", " ".join(sentences))
    return selection


def _selection_flow(spec: Spec | str) -> Selection | Segments:
    """Select the columns of a table that matter for a target. A killed run resumes.

    Args:
        spec: The spec, a spec file's path, or a block's name as `fsengine-spec/NAME`.

    Raises:
        SpecError: The spec is malformed, or requests an unsupported combination.
        DataError: The table cannot be used.
        Rejected: The gate rejected the selection; the stored one is unchanged.
    """
    if final_state := recovery.get_previous_final_state():
        return cast(Selection, final_state)  # a returned state becomes the flow run's state
    with recovery.emit_heartbeats():
        request = apply_scheduled_time(redact_errors(read_request)(spec))
        return run_selection(request) if request.spec.by is None else run_segments(request)


selection_flow = RedactingFlow.from_function(
    _selection_flow,
    redact_parameter,
    name=recovery.FLOW_NAME,
    on_completion=[recovery.emit_ended_event],
    on_failure=[recovery.emit_ended_event],
    on_cancellation=[recovery.emit_ended_event],
    on_crashed=[recovery.start_crash_timeout],
)


@overload
def select_features(
    data: Any = None,
    target: Any = None,
    *,
    by: Label,
    progress: Callable[[Progress], None] | bool | None = None,
    **fields: Any,
) -> Segments: ...
@overload
def select_features(
    data: Any = None,
    target: Any = None,
    *,
    by: None = None,
    progress: Callable[[Progress], None] | bool | None = None,
    **fields: Any,
) -> Selection: ...
def select_features(
    data: Any = None,
    target: Any = None,
    *,
    by: Label | None = None,
    progress: Callable[[Progress], None] | bool | None = None,
    **fields: Any,
) -> Selection | Segments:
    """`fsengine.select` as a flow, or as a subflow when called inside another.

    `data` may also be a SelectionSpec block; with a frame, give the block as `spec=`.

    Args:
        data: A frame, a path, a Spec or a block.
        target: The column to explain.
        by: A column; each of its values gets its own selection, in parallel tasks.
        progress: A function to call with each Progress.
        **fields: The spec's fields, which override those of `spec=`.

    Raises:
        SpecError: The spec is malformed, or requests an unsupported combination.
        DataError: The table cannot be used, or the gate rejected the selection.
    """
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        # A spawned worker is importing an unguarded script, and would start another flow run.
        raise SystemExit(MAIN_GUARD_MESSAGE)
    if isinstance(data, SelectionSpec) or (isinstance(data, str) and data.startswith(BLOCK_PREFIX)):
        data, fields = None, {"spec": data, **fields}
    if by is not None:
        fields["by"] = by
    with ensure_server():
        if "spec" in fields:
            fields["spec"] = resolve_spec_block(fields["spec"])
        on_progress = progress if callable(progress) else None
        request = apply_scheduled_time(Request(*parse_call(data, target, fields), on_progress))
        return selection_flow(cast(Spec, request))  # annotated as Spec for the UI's form
