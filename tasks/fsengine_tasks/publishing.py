"""The task that stores a selection and reports it to Prefect as events, artifacts and an asset."""

import re
from typing import Any

from prefect import Task

from fsengine.errors import Rejected, get_message
from fsengine.pipeline.run import Run
from fsengine.result.selection import Selection
from fsengine_tasks import artifacts, events
from fsengine_tasks.internals import make_materializing_task
from fsengine_tasks.partitions import delete_partition_checkpoints
from fsengine_tasks.redaction import define_task, redact_selection, redact_text
from fsengine_tasks.storage import get_job_name

MAX_ASSET_KEY_LENGTH = 512
MAX_SOURCE_ASSETS = 20  # Prefect limits the related resources of an event


@define_task("publish", retry=True)
def publish(run: Run, selection: Selection, notify: bool = True) -> Selection:
    """Store `selection.json` and the report, notify Prefect, and return the stored selection.

    Args:
        run: The result of `discretize`.
        selection: The result of `confirm`.
        notify: Whether to emit an event when the list of features changes.

    Raises:
        Rejected: The gate rejected the selection; the stored one is unchanged.
    """
    assert run.store
    delete_partition_checkpoints(run.spec)
    output, job = run.store.directory, events.Job(get_job_name(run.spec, run.dataset.labels))
    if notify:
        events.announce_change(output, job)  # a change that a killed run did not deliver
    selection = publish_or_announce_rejection(run, selection, job)
    if notify:
        events.announce_change(output, job)
    artifacts.create_summary_artifacts(redact_selection(selection), job.name, output.url)
    return selection


def publish_or_announce_rejection(run: Run, selection: Selection, job: events.Job) -> Selection:
    assert run.store
    try:
        return run.publish_selection(selection)
    except Rejected as error:
        reason = redact_text(get_message(error))
        events.announce_rejection(selection, run.store.directory, job, reason)
        raise


def make_publish_task(run: Run) -> Task[..., Selection]:
    """Return `publish` as a task that materializes `selection.json` from the source's assets."""
    assert run.store
    asset = _make_asset_key(f"{run.store.directory.url.rstrip('/')}/selection.json")
    data: dict[str, Any] = run.spec.anchored().plain().get("data", {})
    source = data.get("path") or data.get("database") or []
    locations = [source] if isinstance(source, str) else source[:MAX_SOURCE_ASSETS]
    table = f"/{data['table']}" if "table" in data else ""
    sources = [_make_asset_key(location + table) for location in locations]
    return make_materializing_task(publish, asset, sources)


def _make_asset_key(location: str) -> str:
    """Return a URI of the characters that Prefect allows, which exclude percent-encoding."""
    scheme, has_scheme, path = location.rpartition("://")
    scheme = (
        re.sub(r"[^a-z0-9]", "", re.split(r"\+|::", scheme.lower())[0]) if has_scheme else "file"
    )
    path = re.sub(r"[^\w/.:*=@-]", "_", path.partition("?")[0] if has_scheme else path)
    return f"{scheme}://{path}"[:MAX_ASSET_KEY_LENGTH]
