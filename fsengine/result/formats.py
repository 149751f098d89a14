"""The stored form of a result, `selection.json`, and the migration of its earlier formats."""

import json
from dataclasses import fields
from typing import Any

import numpy as np

from fsengine.errors import DataError, redact_messages
from fsengine.result.result import History, Result

FORMAT_VERSION = 3
SELECTION_FILE = "selection.json"
# The fields of `Result` that are stored under another key.
_RENAMED_FIELDS = frozendict(verdicts="columns", sizes="path", scored="history")


class NewerFormatError(DataError):
    """A later release wrote the file. It is intact, so it must not be overwritten."""


def encode_result(result: Result) -> str:
    """JSON with one top-level key per line, so that two files are easy to diff."""
    values = {field.name: redact_messages(getattr(result, field.name)) for field in fields(Result)}
    values["scored"] = vars(result.scored.downsample())
    renamed = {key: values.pop(name) for name, key in _RENAMED_FIELDS.items()}
    lines = (
        f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False, default=_encode_label)}"
        for key, value in {"format": FORMAT_VERSION, **values, **renamed}.items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def decode_fields(text: str | bytes) -> dict[str, Any]:
    """The fields of `Result`, from a `selection.json` of any format up to FORMAT_VERSION."""
    try:
        stored = json.loads(text)
        if stored["format"] > FORMAT_VERSION:
            raise NewerFormatError(
                f"This selection has format {stored['format']}; upgrade fsengine"
            )
        for migrate in (_migrate_format_1, _migrate_format_2)[stored["format"] - 1 :]:
            stored = migrate(stored)
        _restore_labels(stored)
        stored["history"] = History(**stored["history"])
        names = (field.name for field in fields(Result))
        return {name: stored[_RENAMED_FIELDS.get(name, name)] for name in names}
    except json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError:
        raise DataError("This is not a selection.json, or it is damaged") from None


def _migrate_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    for row in stored["columns"]:  # format 1 stored family-wise adjusted p-values
        if row.get("p_value", 1) <= stored["spec"]["confirm"]["alpha"]:
            row["proven"] = True
    return stored | {
        "started": stored["created"],
        "path": History(**stored["history"]).get_best_by_size(),  # as for a named search
        "ranking": list(stored["features"]),
        "score_all_columns": None,
        "metric": None,
        "periods": [],
        "kinds": [],
        "dependence": {},
        "source": {},
        "weakest_effect": None,
    }


def _migrate_format_2(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"summaries": [], "pinned": False}


def _restore_labels(stored: dict[str, Any]) -> None:
    """Decode the column labels in place."""
    label_lists = [stored[key] for key in ("features", "searched", "ranking")]
    label_lists += [stored["history"]["labels"], *stored["interactions"]]
    label_lists += [row["features"] for row in stored["path"]]
    for labels in label_lists:
        labels[:] = map(decode_label, labels)
    shifts = (stored["changes"] or {}).get("health", [])
    for row in [*stored["columns"], *stored["periods"], *stored["summaries"], *shifts]:
        row["column"] = decode_label(row["column"])


def _encode_label(label: Any) -> Any:
    return label.item() if isinstance(label, np.generic) else str(label)


def decode_label(stored: Any) -> Any:
    """The labels of a MultiIndex are tuples, which JSON stores as lists."""
    return tuple(stored) if isinstance(stored, list) else stored
