"""`segments.json`: the append-only list of an output's segment directories, which numbers them."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any
from urllib.parse import quote

import xxhash

from fsengine.io.storage import Directory

INDEX_FILE = "segments.json"
MISSING_VALUE_NAME = "__HIVE_DEFAULT_PARTITION__"  # as in Hive, Spark and Arrow
MAX_NAME_LENGTH = 120  # file systems allow 255 bytes, and Windows 260 for a whole path


def register_segments(
    output: Directory | None, column: Any, values: Sequence[Any]
) -> list[tuple[int, str]]:
    """Return the number and the directory name of each value, and store those that are new."""
    while True:  # repeats only if a concurrent run wins the compare-and-swap
        content, revision = output.read_revision(INDEX_FILE) if output else (b"", None)
        stored = _decode_numbers(content)
        numbers = dict(stored)
        names = _assign_names(numbers, column, values)
        content = json.dumps(numbers, indent=2).encode()
        if (
            not output
            or numbers == stored
            or output.compare_and_swap(INDEX_FILE, revision, content)
        ):
            return [(numbers[name], name) for name in names]


def _decode_numbers(content: bytes) -> dict[str, int]:
    """An absent or damaged index is rebuilt. That changes numbers, but not directory names."""
    try:
        return {name: int(number) for name, number in json.loads(content).items()}
    except ValueError, TypeError, AttributeError:
        return {}


def _assign_names(numbers: dict[str, int], column: Any, values: Sequence[Any]) -> list[str]:
    """Return `COLUMN=VALUE` for each value, and add new names to `numbers`.

    A name gets a hash suffix if it is too long, or if it would collide with another one on a file
    system that ignores letter case.
    """
    names: dict[str, None] = {}
    folded_names = {name.lower() for name in numbers}
    last_number = max(numbers.values(), default=0)
    for value in values:
        plain = f"{_escape_text(str(column))}={_escape_text(_format_value(value))}"
        digest = xxhash.xxh3_64_hexdigest(ascii([column, value]).encode())
        hashed = f"{plain[:MAX_NAME_LENGTH]}~{digest}"
        is_collision = plain in names or (plain not in numbers and plain.lower() in folded_names)
        is_reserved = value == MISSING_VALUE_NAME
        needs_hash = is_collision or is_reserved or len(plain) > MAX_NAME_LENGTH
        name = hashed if needs_hash or hashed in numbers else plain
        if name not in numbers:
            numbers[name] = last_number = last_number + 1
            folded_names.add(name.lower())
        names[name] = None
    return list(names)


def _format_value(value: Any) -> str:
    if isinstance(value, datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return MISSING_VALUE_NAME if value is None else str(value)


def _escape_text(text: str) -> str:
    """Percent-encode as Hive does, and also `~`, and a final dot, which Windows would drop."""
    escaped = quote(text, safe="", errors="surrogatepass").replace("~", "%7E")
    return escaped[:-1] + "%2E" if escaped.endswith(".") else escaped
