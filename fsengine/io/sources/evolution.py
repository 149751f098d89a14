"""Warnings that say from which file on a source's schema differs."""

from itertools import pairwise
from typing import Any

import pyarrow as pa

from fsengine.errors import Message, format_message
from fsengine.io.sources.schemas import get_value_type, is_text_type
from fsengine.io.sources.stream import ColumnRequest, Stream
from fsengine.spec.urls import redact_locations_in_text


def describe_schema_changes(
    stream: Stream, request: ColumnRequest, absent_files: dict[str, list[bool]]
) -> list[str]:
    """`absent_files` has, by label, a mask of the partitions that lack the column."""
    changes: dict[tuple[str, str], list[str]] = {}  # labels, by file name and change
    for label, is_absent in absent_files.items():
        index, change = is_absent.index(False), "were added, and are missing in earlier files"
        if any(is_absent[index:]):
            index, change = is_absent.index(True), "are missing in some files"
        changes.setdefault((stream.partitions[index].name, change), []).append(label)
    retyped = set[str]()  # only a column's first change is reported
    for (_, before), (name, after) in pairwise(stream.schemas.items()):
        shared = () if before == after else set(before.names) & set(after.names) - retyped
        for label in sorted(request.select_labels(shared)):
            old, new = (_name_type(schema.field(label).type) for schema in (before, after))
            if old != new and str(pa.null()) not in (old, new):
                retyped.add(label)
                changes.setdefault((name, f"changed from {old} to {new}"), []).append(label)
    warnings: list[str] = []
    for (name, change), labels in changes.items():
        file, columns = Message(name, redact_locations_in_text(name)), ", ".join(map(repr, labels))
        warnings.append(
            format_message(t"From the file {file} on, these columns {change}: {columns}.")
        )
    return warnings


def _name_type(dtype: Any) -> str:
    """Ignore the differences that only the writer's choice of an encoding causes."""
    dtype = get_value_type(dtype)
    return "text" if is_text_type(dtype) else "nested" if dtype.num_fields else str(dtype)
