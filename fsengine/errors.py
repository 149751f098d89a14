"""Errors that the user can fix, and messages that keep cell values apart from their text."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from string.templatelib import Template, convert
from typing import Any, Self

MAX_LISTED_ERRORS = 20
REDACTED = "<value>"


class Message(str):
    """An error's or a warning's text, with a second form, `redacted`, that has no cell value.

    Create it with `format_message`. `+` and `join_messages` preserve `redacted`; f-strings and
    the other `str` methods do not.
    """

    redacted: str

    def __new__(cls, text: str, redacted: str) -> Self:
        message = super().__new__(cls, text)
        message.redacted = redacted
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, (str(self), self.redacted)

    def __add__(self, other: str) -> Message:
        return join_messages("", [self, other])

    def __radd__(self, other: str) -> Message:
        return join_messages("", [other, self])


def format_message(template: Template) -> Message:
    """Render a t-string as an f-string would. `{value:private}` marks a cell value.

    An interpolated `Message`, or an exception raised with one, keeps its own redactions.
    """
    parts = []
    for part in template:
        if isinstance(part, str):
            parts.append(part)
        elif part.format_spec == "private":
            parts.append(Message(str(convert(part.value, part.conversion)), REDACTED))
        else:
            value = get_message(part.value) if isinstance(part.value, Exception) else part.value
            text, redacted = (
                format(convert(form, part.conversion), part.format_spec)
                for form in (value, redact_messages(value))
            )
            parts.append(Message(text, redacted))
    return join_messages("", parts)


def join_messages(separator: str, messages: Iterable[str]) -> Message:
    """`separator.join(messages)`, preserving the redactions."""
    parts = list(messages)
    return Message(separator.join(parts), separator.join(redact_messages(parts)))


def get_message(error: BaseException) -> str:
    """`str(error)`, preserving the redactions."""
    match error.args:
        case [Message() as message]:
            return message
    return str(error)


def redact_messages(value: Any) -> Any:
    """Replace each `Message` in `value`, or in its nested lists and dicts, by its redacted form."""
    match value:
        case Message():
            return value.redacted
        case list():
            return [redact_messages(item) for item in value]
        case dict():
            return {key: redact_messages(item) for key, item in value.items()}
    return value


class SpecError(ValueError):
    """The spec is malformed, or requests something unsupported or infeasible."""


class DataError(ValueError):
    """The table cannot be read, or violates a contract."""


class Rejected(DataError):
    """The gate rejected the new selection as a collapse, and the stored one is unchanged."""


def explain_missing_openmp(error: BaseException) -> str | None:
    """Return installation advice if `error` is the dynamic loader's failure to find OpenMP."""
    # The loader raises an OSError without an errno, so only its message identifies the library.
    if not re.search(r"libg?omp[\w.]*\.(so|dylib)", str(error)):
        return None
    return (
        "LightGBM needs the OpenMP runtime, which is not installed. Install it with "
        "`apt-get install libgomp1` (Debian, Ubuntu), `dnf install libgomp` (Fedora, Amazon Linux) "
        "or `brew install libomp` (macOS)."
    )


def format_suggestion(name: object, candidates: Iterable[object]) -> str:
    """Return a message suffix with the closest match to `name`, or "" if none is close."""
    matches = get_close_matches(str(name), [str(candidate) for candidate in candidates], n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""


def format_errors(title: str, errors: Sequence[str]) -> str:
    """Join `errors` into one message under `title`."""
    if len(errors) == 1:
        return join_messages(": ", [title, errors[0]])
    lines = [title + ":", *errors[:MAX_LISTED_ERRORS]]
    if len(errors) > MAX_LISTED_ERRORS:
        lines.append(f"... and {len(errors) - MAX_LISTED_ERRORS} more")
    return join_messages("\n  - ", lines)
