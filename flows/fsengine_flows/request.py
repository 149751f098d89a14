"""Parses and redacts flow parameters, so that the table never reaches the Prefect server."""

import json
import os
from collections.abc import Callable
from typing import Any

from prefect.context import FlowRunContext

from fsengine.api import parse_call
from fsengine.errors import SpecError
from fsengine.execution.progress import Progress
from fsengine.spec import Spec
from fsengine.spec.source import Source
from fsengine.spec.urls import redact_location
from fsengine_flows.blocks import SelectionSpec
from fsengine_tasks.internals import MAX_PARAMETER_BYTES, call_sync, load_block

BLOCK_PREFIX = "fsengine-spec/"


class Request:
    """Prefect's JSON encoder cannot serialize an object with slots and no `__iter__`."""

    __slots__ = ("frame", "on_progress", "spec")

    def __init__(
        self, frame: Any, spec: Spec, on_progress: Callable[[Progress], None] | None = None
    ) -> None:
        if spec.runner.address and not spec.output:
            raise SpecError("Bad spec: a remote cluster needs an output that its workers share")
        self.frame, self.spec, self.on_progress = frame, spec, on_progress

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the frame: process and Dask runners pickle the flow parameters with every task."""
        return Request, (None, self.spec)


def resolve_spec_block(value: Any) -> Any:
    """Return the spec fields of a block, a block name or a `$ref`, and other values unchanged."""
    try:
        if isinstance(value, str) and value.startswith(BLOCK_PREFIX):
            value = load_block(SelectionSpec, value.removeprefix(BLOCK_PREFIX))
        elif isinstance(value, dict) and "$ref" in value:
            value = call_sync(SelectionSpec.load_from_ref, value["$ref"])
    except ValueError as error:
        raise SpecError(f"Cannot load the spec block: {error}") from None
    return value.spec if isinstance(value, SelectionSpec) else value


def read_request(value: Any) -> Request:
    """Parse a spec, a dict of its fields, a block, a block name or the path of a spec file."""
    value = resolve_spec_block(value)
    if isinstance(value, Request):
        return value
    if isinstance(value, str | os.PathLike):
        if "://" in os.fspath(value):  # the message omits the URL, which may contain a password
            raise SpecError("Bad spec: expected a spec or its file, not a URL; that goes in `data`")
        return Request(None, Spec.load(value))
    if not isinstance(value, dict | Spec):
        raise SpecError(f"Bad spec: expected its keys and values, not {type(value).__name__}")
    fields = dict(value)
    if "spec" in fields and len(fields) == 1:  # prefect.yaml expands a block to its fields
        return read_request(fields["spec"])
    data = fields.pop("data", None)
    if isinstance(data, dict) and not data.keys() & Source.model_fields.keys():
        # The keys may be a table's index values, so the message does not list them.
        raise SpecError("Bad spec: data: expected a path, a source's keys or a DataFrame")
    return Request(*parse_call(data, None, fields))


def apply_scheduled_time(request: Request) -> Request:
    """In a deployment's run, default `window.until` to the time for which the run was scheduled.

    A late, retried or recovered run then reads the same rows as a punctual one.
    """
    context, data = FlowRunContext.get(), request.spec.data
    run = context.flow_run if context else None
    if not (run and run.deployment_id and run.expected_start_time and data and data.window):
        return request
    if data.window.until is not None or not data.window.span:
        return request
    window = data.window.model_copy(update={"until": run.expected_start_time})
    spec = request.spec.model_copy(update={"data": data.model_copy(update={"window": window})})
    return Request(request.frame, spec, request.on_progress)


def redact_parameter(name: str, value: Any) -> Any:
    """Return the form of a flow parameter that the server may store: a valid spec or path.

    An invalid value may be a table or contain a password, so only its type name is returned.
    """
    try:
        if name == "specs":
            specs = value if isinstance(value, dict) else dict(enumerate(value))
            redacted: Any = {str(key): _redact_spec(spec) for key, spec in specs.items()}
        elif name == "data":
            fields = {"data": value, "target": ""}
            redacted = None if value is None else _redact_spec(fields)["data"]
        else:
            redacted = _redact_spec(value)
    except Exception:  # the flow function raises the same error, and reports it
        return f"<{type(value).__name__}>"
    if len(json.dumps(redacted)) >= MAX_PARAMETER_BYTES // 2:  # a flow has up to two parameters
        return "<too large to show; selection.json holds it>"
    return redacted


def _redact_spec(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return redact_location(os.fspath(value))
    request = read_request(value)
    frame = {} if request.frame is None else {"data": f"<{type(request.frame).__name__}>"}
    return request.spec.plain() | frame
