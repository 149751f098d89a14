"""Defines tasks that cache nothing, persist nothing and raise errors without cell values."""

import functools
import logging
import traceback
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from dataclasses import fields, replace
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext

from fsengine.errors import (
    DataError,
    SpecError,
    explain_missing_openmp,
    get_message,
    redact_messages,
)
from fsengine.result.selection import Selection
from fsengine.spec.urls import redact_locations_in_text

MAIN_GUARD_MESSAGE = (
    "runner: processes starts each worker by importing your script, so the script must start the "
    'flow under `if __name__ == "__main__":`'
)
RETRY_DELAYS_SECONDS = (1, 4, 15)
# These packages call user-defined fitnesses and searches, and never access storage.
_USER_CODE_CALLERS = ("fsengine.fitness", "fsengine.searches")


class StepFailed(RuntimeError):
    """Replaces an exception whose message was redacted."""


def redact_text(message: str) -> str:
    """Return the form of an error's or a warning's text that Prefect may store."""
    return redact_locations_in_text(redact_messages(message))


def redact_selection(selection: Selection) -> Selection:
    """Return a copy from which logs and artifacts can be rendered: no message quotes a value."""
    values = {field.name: getattr(selection, field.name) for field in fields(selection)}
    values["warnings"] = list(map(redact_text, selection.warnings))  # one may name the output
    return replace(selection, **redact_messages(values))


def _redact_log_record(record: logging.LogRecord) -> bool:
    """PREFECT_LOGGING_EXTRA_LOGGERS can send the engine's records, which may quote a path."""
    if FlowRunContext.get():
        record.msg, record.args = redact_locations_in_text(record.getMessage()), None
    return True


logging.getLogger("fsengine").addFilter(_redact_log_record)


def redact_errors[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Prefect stores exception messages, and those of libraries or user code may contain data."""

    @functools.wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            redacted = _redact_error(error)
        raise redacted  # outside the handler, so that `__context__` is not the original

    return call_function


def _redact_error(error: Exception) -> Exception:
    if isinstance(error, SpecError | DataError | StepFailed):
        return type(error)(redact_text(get_message(error)))
    if message := explain_missing_openmp(error):
        return StepFailed(message)
    if isinstance(error, BrokenProcessPool):
        return SpecError(
            f"A worker process died. {MAIN_GUARD_MESSAGE}. If it does, memory may have run out."
        )
    is_from_user_code = any(
        frame.f_globals.get("__name__", "").startswith(_USER_CODE_CALLERS)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    if isinstance(error, OSError) and not is_from_user_code:
        return _redact_storage_error(error)
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return StepFailed(
        f"{type(error).__name__} in {origin.name} ({origin.filename}, line {origin.lineno}). "
        "Its message is withheld, as it may contain cell values; `fsengine select` or "
        "fsengine.select shows it."
    )


def _redact_storage_error(error: OSError) -> OSError:
    """Build a new error, as a library's subclass may hold a URL in any attribute."""
    error_type: type[OSError] = next(
        base
        for base in type(error).__mro__
        if issubclass(base, OSError) and base.__module__.startswith(("builtins", "fsengine."))
    )
    redacted = error_type(redact_text(get_message(error)) or type(error).__name__)
    redacted.errno = error.errno
    return redacted


def _is_storage_error(task: Any, task_run: Any, state: Any) -> bool:
    return isinstance(state.result(raise_on_failure=False), OSError)


def define_task[**P, R](name: str, retry: bool = False) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Return a task decorator. With `retry`, an OSError is retried; invalid input never is."""
    return lambda function: Task(
        redact_errors(function),
        name=name,
        cache_policy=NO_CACHE,  # the journal is the only cache
        persist_result=False,
        retries=len(RETRY_DELAYS_SECONDS) if retry else 0,
        retry_delay_seconds=list(RETRY_DELAYS_SECONDS) if retry else None,
        retry_condition_fn=_is_storage_error,
    )
