"""Messages keep their cell values apart from their text."""

import pickle

import pytest

from fsengine.errors import (
    DataError,
    format_errors,
    format_message,
    get_message,
    join_messages,
    redact_messages,
)

LABEL, CELL, ROW_COUNT = "y", "Ann", 1200
MESSAGE = format_message(t"{LABEL!r} reads {CELL!r:private} in {ROW_COUNT:,} rows")


@pytest.mark.parametrize(
    ("message", "pattern"),
    [
        (MESSAGE, "{}"),
        ("a " + MESSAGE + " b", "a {} b"),
        (join_messages(", ", ["a", MESSAGE]), "a, {}"),
        (format_message(t"a: {MESSAGE}"), "a: {}"),
        (format_message(t"a: {DataError(MESSAGE)}"), "a: {}"),
        (get_message(pickle.loads(pickle.dumps(DataError(MESSAGE)))), "{}"),
        (format_errors("a", [MESSAGE]), "a: {}"),
        (format_errors("a", ["b", MESSAGE]), "a:\n  - b\n  - {}"),
    ],
)
def test_composed_message_has_full_and_redacted_forms(message, pattern):
    assert message == pattern.format("'y' reads 'Ann' in 1,200 rows")
    expected = pattern.format("'y' reads <value> in 1,200 rows")
    assert redact_messages({"notes": [message, 1]}) == {"notes": [expected, 1]}
