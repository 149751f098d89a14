"""Crash recovery: server automations for runs tagged `fsengine`, and the flow's heartbeat.

After a restart, the server may delay a run's state events by 15 minutes while it waits for their
lost predecessors. The flow's own events have no predecessors, so they are never delayed.
"""

import contextvars
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from prefect import get_client
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture

from fsengine_tasks.internals import retry_until_timeout

TAG, FLOW_NAME = "fsengine", "select-features"
HEARTBEAT_EVENT, ENDED_EVENT = "fsengine.run.heartbeat", "fsengine.run.ended"
SUBMITTED_EVENT = "prefect.worker.submitted-flow-run"
RECOVERING, GAVE_UP = "Recovering", "GaveUp"  # state names, which also name the states' events
HEARTBEAT_SECONDS = 30
HEARTBEAT_TIMEOUT = timedelta(seconds=3 * HEARTBEAT_SECONDS)
STARTUP_TIMEOUT = timedelta(minutes=5)  # allows for pulling an image
PREFECT_HEARTBEAT_TIMEOUT = timedelta(minutes=20)  # exceeds its 180 s period plus the event delay
MAX_RECOVERIES = 3
# A worker reports most crashes twice, and each report reschedules the run.
MAX_CRASH_REPORTS = 2 * MAX_RECOVERIES
_TAG_RESOURCE = {"prefect.resource.id": f"prefect.tag.{TAG}", "prefect.resource.role": "tag"}
_FLOW_RESOURCE = {"prefect.resource.name": FLOW_NAME, "prefect.resource.role": "flow"}
_FINAL_STATE_TYPES = (StateType.COMPLETED, StateType.FAILED, StateType.CANCELLED)


def _get_event_names(*states: str) -> set[str]:
    return {f"prefect.flow-run.{state}" for state in states}


def _make_action(state: StateType, message: str, name: str | None = None) -> ChangeFlowRunState:
    return ChangeFlowRunState(state=state, message=message, name=name, force=False)


def _make_automation(name: str, description: str, action: Any, **trigger: Any) -> AutomationCore:
    defaults: Any = {
        "match": {"prefect.resource.id": "prefect.flow-run.*"},
        "match_related": _TAG_RESOURCE,
        "for_each": {"prefect.resource.id"},
        "posture": Posture.Proactive if "after" in trigger else Posture.Reactive,
    }
    return AutomationCore(
        name=f"fsengine: {name}",
        description=description,
        actions=[action],  # only one, since the server runs several in no defined order
        trigger=EventTrigger(**defaults | trigger),
    )


def build_automations() -> list[AutomationCore]:
    """Names and descriptions are persistent keys: `set_up_recovery` compares them."""
    reschedule = _make_action(StateType.SCHEDULED, "Resuming after a crash", RECOVERING)
    active_events = _get_event_names("Pending", "Running", "heartbeat")
    inactive_events = {ENDED_EVENT} | _get_event_names(
        "Completed", "Failed", "Cancelling", "Cancelled", "Paused", "Suspended", "TimedOut",
        "Scheduled", "AwaitingRetry", RECOVERING, GAVE_UP,
    )  # fmt: skip
    return [
        _make_automation(
            "reschedule crashed runs",
            "Every report counts, as a worker's second one may land on the rescheduled run.",
            reschedule,
            expect=_get_event_names("Crashed"),
        ),
        _make_automation(
            "give up on runs that keep crashing",
            f"Raises the event prefect.flow-run.{GAVE_UP}.",
            _make_action(StateType.FAILED, "It crashed too often to be resumed again", GAVE_UP),
            expect=_get_event_names(RECOVERING),
            threshold=MAX_CRASH_REPORTS + 1,
            within=timedelta(days=7),
        ),
        _make_automation(
            "reschedule silent runs",
            "Follows the selection flow's own heartbeat.",
            reschedule,
            after={HEARTBEAT_EVENT},
            expect={HEARTBEAT_EVENT} | inactive_events,
            within=HEARTBEAT_TIMEOUT,
        ),
        # Only the selection flow is idempotent, so only it is rescheduled without a crash report.
        _make_automation(
            "restart runs that never start",
            "For a selection flow that dies while it is Pending.",
            reschedule,
            match_related=[_TAG_RESOURCE, _FLOW_RESOURCE],
            after={HEARTBEAT_EVENT} | _get_event_names("Pending"),
            expect={HEARTBEAT_EVENT} | _get_event_names("Pending", "Running") | inactive_events,
            within=STARTUP_TIMEOUT,
        ),
        # The deployment is the only resource that worker events and flow run events share.
        _make_automation(
            "restart runs that a worker submitted in vain",
            "For a start whose state events were lost in a restart of the server.",
            reschedule,
            match={},
            match_related=[_TAG_RESOURCE, _FLOW_RESOURCE],
            for_each={"related:deployment:prefect.resource.id"},
            after={SUBMITTED_EVENT},
            expect={SUBMITTED_EVENT, HEARTBEAT_EVENT}
            | (inactive_events - _get_event_names("Scheduled")),
            within=STARTUP_TIMEOUT + HEARTBEAT_TIMEOUT,  # the previous automation fires first
        ),
        _make_automation(
            "mark lost runs as crashed",
            "For any flow with the tag, by Prefect's own heartbeat.",
            _make_action(StateType.CRASHED, "No sign of life"),
            after=active_events,
            expect=active_events | inactive_events,
            within=PREFECT_HEARTBEAT_TIMEOUT,
        ),
    ]


def set_up_recovery() -> dict[str, str]:
    """Create missing automations, and overwrite those whose description differs.

    This is also a build step in users' prefect.yaml files, which read its absolute directory from
    the key `folder`.
    """
    with get_client(sync_client=True) as client:
        for automation in build_automations():
            existing = client.read_automations_by_name(automation.name)
            if not existing:
                client.create_automation(automation)
            elif existing[0].description != automation.description:
                automation.enabled = existing[0].enabled
                client.update_automation(existing[0].id, automation)
    return {"folder": os.getcwd()}


def _get_deployment_run() -> FlowRun | None:
    """Return the current flow run if it has a deployment; others cannot be rescheduled."""
    context = FlowRunContext.get()
    run = context.flow_run if context else None
    return run if run and run.deployment_id else None


def _emit_run_event(name: str, run: FlowRun) -> None:
    if run.deployment_id and TAG in run.tags:
        flow = _FLOW_RESOURCE | {"prefect.resource.id": f"prefect.flow.{run.flow_id}"}
        resource = {
            "prefect.resource.id": f"prefect.flow-run.{run.id}",
            "prefect.resource.name": run.name,
        }
        emit_event(name, resource, related=[_TAG_RESOURCE, flow])


@contextmanager
def emit_heartbeats() -> Iterator[None]:
    """Emit HEARTBEAT_EVENT every HEARTBEAT_SECONDS, independently of Prefect's own heartbeat."""
    run, stopped = _get_deployment_run(), threading.Event()

    def emit_until_stopped() -> None:
        while run and not stopped.is_set():
            _emit_run_event(HEARTBEAT_EVENT, run)
            stopped.wait(HEARTBEAT_SECONDS)

    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=[emit_until_stopped], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()  # a heartbeat after ENDED_EVENT would restart the timeout


def emit_ended_event(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    _emit_run_event(ENDED_EVENT, flow_run)


def start_crash_timeout(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    """If the run is still Crashed, emit a heartbeat so that HEARTBEAT_TIMEOUT reschedules it."""
    if flow_run.deployment_id:
        with get_client(sync_client=True) as client:
            current = client.read_flow_run(flow_run.id)
        if current.state and current.state.is_crashed():
            _emit_run_event(HEARTBEAT_EVENT, current)


def get_previous_final_state() -> State[Any] | None:
    """Return the state to restore if a late crash report rescheduled a run that had ended."""
    if not (run := _get_deployment_run()):
        return None
    with get_client(sync_client=True) as client:
        states = retry_until_timeout(lambda: client.read_flow_run_states(run.id))
    for state in sorted(states, key=lambda state: state.timestamp, reverse=True):
        if state.is_scheduled() and state.name not in (RECOVERING, "Late"):
            return None  # this attempt was requested explicitly
        if state.type in _FINAL_STATE_TYPES:
            return State(type=state.type, name=state.name, message=state.message)
    return None
