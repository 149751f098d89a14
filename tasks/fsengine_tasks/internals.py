"""Code that depends on Prefect's implementation details. Review it when upgrading Prefect."""

import copy
import time
from collections.abc import Callable
from typing import Any, Self, cast

import httpx
from prefect import Flow, Task, get_client
from prefect.context import FlowRunContext
from prefect.tasks import MaterializingTask
from prefect.utilities.annotations import quote

MAX_PARAMETER_BYTES = 512 * 1024  # the server's limit on a flow run's parameters
OUTAGE_TIMEOUT_SECONDS = 900  # Prefect's client retries for only about a minute


class Opaque:
    """A wrapper that Prefect does not traverse for futures, which is slow for long lists."""

    __slots__ = ("content",)

    def __init__(self, content: Any) -> None:
        self.content = content


def quote_argument[T](value: T) -> T:
    """Mark a task argument as not to be traversed for futures. The task receives `value`."""
    return cast(T, quote(value))


def call_sync(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a Prefect function that would return a coroutine inside an async flow."""
    return function(*args, _sync=True, **kwargs)


def retry_until_timeout[R](call: Callable[[], R]) -> R:
    """Inside a flow run, retry an API call through a server outage. A 4xx status is not retried."""
    deadline = time.monotonic() + (OUTAGE_TIMEOUT_SECONDS if FlowRunContext.get() else 0)
    while True:
        try:
            return call()
        except (httpx.TransportError, httpx.HTTPStatusError) as error:
            is_4xx = isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error
            if is_4xx or time.monotonic() >= deadline:
                raise
        time.sleep(2)


def load_block(block_class: Any, name: str) -> Any:
    return retry_until_timeout(lambda: call_sync(block_class.load, name))


def make_materializing_task[**P, R](task: Task[P, R], asset: str, sources: list[str]) -> Task[P, R]:
    """Copy `task` as a task that materializes `asset` from the upstream assets `sources`."""
    copied = ("name", "cache_policy", "persist_result", "retries", "retry_delay_seconds")
    options: Any = {name: getattr(task, name) for name in (*copied, "retry_condition_fn")}
    return MaterializingTask(
        task.fn, assets=[asset], materialized_by="fsengine", asset_deps=list(sources), **options
    )


def read_events(**criteria: Any) -> list[dict[str, Any]]:
    """Return the latest events that match a filter. The synchronous client lacks this method."""
    with get_client(sync_client=True) as client:
        response = client.request("POST", "/events/filter", json={"filter": criteria})
    return list(response.json()["events"])


class RedactingFlow[**P, R](Flow[P, R]):
    """A flow that redacts its parameters; Prefect would store every value on the server.

    The flow function validates the parameters itself, because its errors name their cause.
    """

    redact_parameter: Callable[[str, Any], Any]

    @classmethod
    def from_function(
        cls, function: Callable[P, R], redact_parameter: Callable[[str, Any], Any], **options: Any
    ) -> Self:
        # Prefect derives a deployment's entrypoint from `__name__`, which must resolve to the flow.
        function.__name__ = function.__name__.lstrip("_")
        flow = cls(function, validate_parameters=False, **options)
        flow.redact_parameter = redact_parameter
        return flow

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return {name: self.redact_parameter(name, value) for name, value in parameters.items()}

    def with_options(self, **options: Any) -> Self:
        """The base method returns a plain `Flow`, which would not redact."""
        flow = copy.copy(self)
        vars(flow).update(vars(super().with_options(**options)))
        return flow
