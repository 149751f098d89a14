"""Events that notify downstream jobs of a selection. A change is delivered at least once."""

import json
import logging
import time
import uuid
from dataclasses import dataclass
from typing import Any

import httpx
from prefect.events import emit_event

from fsengine.io.storage import Directory
from fsengine.publishing.outputs import OutputStore
from fsengine.result.selection import Selection
from fsengine_tasks.internals import read_events, retry_until_timeout

logger = logging.getLogger("fsengine")

CHANGED_EVENT = "fsengine.selection.changed"
REJECTED_EVENT = "fsengine.selection.rejected"
ANNOUNCED_FILE = "announced.json"  # the features of the last delivered event
MAX_DELIVERY_ATTEMPTS = 3
CONFIRM_TIMEOUT_SECONDS = 12  # the server flushes events to its database every 5 s
POLL_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class Job:
    """The identity of a selection in events."""

    name: str
    segment_number: int | None = None
    # Replaces the URL of a segment's own directory, whose name holds the segment's value.
    parent_url: str | None = None


def announce_change(output: Directory, job: Job | None = None) -> bool:
    """Emit CHANGED_EVENT if the stored features, or their health, differ from ANNOUNCED_FILE.

    The file is updated only after the server has stored the event, so after a crash at any point
    the next run into `output` emits it. `job` defaults to that of the last event.
    Returns False if a change remains undelivered.
    """
    if not (selection := OutputStore(output).read_selection()):
        return True
    features, changes = list(map(str, selection.features)), selection.changes or {}
    try:
        previous = json.loads(output.read_bytes(ANNOUNCED_FILE))
    except FileNotFoundError, ValueError:
        previous = None  # the first selection is not a change
    if previous:
        health = [row | {"column": str(row["column"])} for row in changes.get("health", [])]
        # A retried run has the same `since`.
        is_health_new = health and previous.get("since") != changes["since"]
        if set(previous["features"]) == set(features) and not is_health_new:
            return True
        job = job or Job(previous["job"], previous.get("segment"), previous.get("parent"))
        payload = _make_payload(selection, output, job) | {
            "added": [label for label in features if label not in previous["features"]],
            "dropped": [label for label in previous["features"] if label not in features],
            "health": health,
        }
        # A deterministic id lets receivers deduplicate redeliveries.
        key = json.dumps([job.name, previous["created"], selection.created, selection.changes])
        if not _deliver_change(job.name, payload, uuid.uuid5(uuid.NAMESPACE_URL, key)):
            logger.warning("The server did not store the change event; the next run resends it")
            return False
    if job:
        announced = {"job": job.name, "segment": job.segment_number, "parent": job.parent_url}
        state = {"features": features, "created": selection.created, "since": changes.get("since")}
        output.write_bytes(ANNOUNCED_FILE, json.dumps(announced | state).encode())
    return True


def announce_rejection(selection: Selection, output: Directory, job: Job, reason: str) -> None:
    payload = _make_payload(selection, output, job) | {"reason": reason}
    _emit_job_event(REJECTED_EVENT, job.name, payload, uuid.uuid4())


def _make_payload(selection: Selection, output: Directory, job: Job) -> dict[str, Any]:
    return {
        "features": list(map(str, selection.features)),
        "output": job.parent_url or output.url,
        "rows": selection.rows["used"],
        "score": selection.score,
        "created": selection.created,
    } | ({"segment": job.segment_number} if job.segment_number else {})


def _emit_job_event(name: str, job_name: str, payload: dict[str, Any], event_id: uuid.UUID) -> None:
    resource = {"prefect.resource.id": f"fsengine.selection.{job_name}"}
    emit_event(event=name, resource=resource, payload=payload, id=event_id)


def _deliver_change(job_name: str, payload: dict[str, Any], event_id: uuid.UUID) -> bool:
    """Emit the event and read it back, since `emit_event` only queues it in memory."""
    for _ in range(MAX_DELIVERY_ATTEMPTS):
        _emit_job_event(CHANGED_EVENT, job_name, payload, event_id)
        deadline = time.monotonic() + CONFIRM_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_SECONDS)
            try:
                if retry_until_timeout(lambda: read_events(id={"id": [str(event_id)]})):
                    return True
            except httpx.HTTPStatusError as error:
                return error.response.status_code == 403  # the API key may emit, but not read
            except httpx.TransportError:
                return False
    return False
