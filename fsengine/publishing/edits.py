"""What the edits between two selections' specs explain about the difference in their results."""

import json
from functools import cache, lru_cache
from typing import Any

import pandas as pd

from fsengine.errors import SpecError
from fsengine.result.selection import Selection
from fsengine.result.verdicts import Verdict
from fsengine.spec import Spec
from fsengine.spec.source import Window

# Spec fields that cannot keep a column with evidence out of the features, or are judged separately.
_NON_METHOD_FIELDS = frozenset(
    {"output", "runner", "credentials", "keep_previous", "expect", "gate", "assess", "seed"}
    | {"target", "task", "data", "columns", "dependence", "budget"}
)
# Adding one of these makes validation stricter, and can remove skill that was never real.
_VALIDATION_ROLES = ("group", "time", "split")
_TARGET_ROLES = ("weight", "exposure", "event", "frequency")  # these define what is predicted
_WITHOUT_EVIDENCE = (Verdict.NO_EVIDENCE, Verdict.SET_ASIDE)


def normalize_spec(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored spec as this release would write it, with the defaults of any newer fields."""
    fields = {name: _normalize_field(name, json.dumps(value)) for name, value in stored.items()}
    return _get_default_fields() | fields


@cache
def _get_default_fields() -> dict[str, Any]:
    return Spec.parse({"target": 0}).plain()


@lru_cache
def _normalize_field(name: str, text: str) -> Any:
    value = json.loads(text)
    try:
        return Spec.parse({"target": 0, name: value}).plain().get(name)
    except SpecError:  # the description of a Python object is no valid input
        return value


class SpecEdits:
    """The edits from the spec of `old` to that of `new`, which have the same target."""

    def __init__(self, new: Selection, old: Selection) -> None:
        self.new, self.old = new, old
        self.after, self.before = normalize_spec(new.spec), normalize_spec(old.spec)

    def is_edited(self, *path: str) -> bool:
        return bool(_get_field(self.after, *path) != _get_field(self.before, *path))

    @property
    def redefines_skill(self) -> bool:
        """Whether the edits can remove any amount of skill from the same features."""
        is_dependence_new = self.is_edited("dependence") and any(self.new.dependence.values())
        return (
            (is_dependence_new and self.after["dependence"] != "none")
            or any(map(self.is_edited, ("estimator", "scoring", "cv")))
            or any(self.is_edited("columns", role) for role in _TARGET_ROLES)
            or any(
                self.is_edited("columns", role) and role in self.after["columns"]
                for role in _VALIDATION_ROLES
            )
        )

    @property
    def changes_task(self) -> bool:
        """Whether the task differs by an edit, as opposed to its inference from the data."""
        return self.new.task != self.old.task and self.is_edited("task")

    @property
    def row_fraction(self) -> float:
        """The fraction of the rows that a narrower window retains, or 0 if it is unknown."""
        after, before = (_get_field(spec, "data", "window") for spec in (self.after, self.before))
        if not after:
            return 1.0
        if not before or after["column"] != before["column"]:
            return 0.0
        return min(1.0, _measure_window(after) / _measure_window(before))

    def find_excluded_features(self) -> set[Any]:
        """The old features that are absent from the new ones because of an edit.

        One that has lost its evidence is absent because of the data, whatever was edited. The
        exception is a member of an interaction, which another method may be unable to detect.
        """
        verdicts = {row["column"]: row["verdict"] for row in self.new.verdicts}
        interacting = {label for term in self.old.interactions for label in term}
        is_method_edited, excluded = self._is_method_edited(), set()
        for label in set(self.old.features) - set(self.new.features):
            if label not in verdicts:
                is_excluded = self._is_unread(label)
            elif verdicts[label] == Verdict.IGNORED:
                is_excluded = self.is_edited("columns") or self.is_edited("data", "window")
                is_excluded = is_excluded or self._is_unread(label)
            elif label in self.new.leaks:
                is_excluded = self.is_edited("leaks") or self.is_edited("columns", "force")
            else:
                has_evidence = verdicts[label] not in _WITHOUT_EVIDENCE
                is_excluded = is_method_edited and (has_evidence or label in interacting)
            if is_excluded:
                excluded.add(label)
        # An interaction loses its evidence with any of its members.
        partners = (term for term in self.old.interactions if excluded.intersection(term))
        return excluded.union(*partners) - set(self.new.features)

    def _is_method_edited(self) -> bool:
        fields = (self.after.keys() | self.before.keys()) - _NON_METHOD_FIELDS
        was_truncated = self.new.stopped_by in self.after["budget"]
        return (
            any(map(self.is_edited, fields))
            or (was_truncated and self.is_edited("budget"))
            or any(self.is_edited("columns", name) for name in ("force", "together"))
        )

    def _is_unread(self, label: Any) -> bool:
        """Whether the new spec tells the reader to omit `label`."""
        read = _get_field(self.after, "data", "columns")
        ignored = self.after["columns"]["ignore"]
        return str(label) in map(str, ignored) or bool(read and str(label) not in map(str, read))


def _get_field(spec: Any, *path: str) -> Any:
    for name in path:
        spec = (spec or {}).get(name)
    return spec


def _measure_window(fields: dict[str, Any]) -> float:
    """The window's length, in seconds if it is a span of time."""
    window, origin = Window(column=fields["column"], last=fields["last"]), pd.Timestamp(0, unit="s")
    span: Any = window.span
    return (origin + pd.DateOffset(**span) - origin).total_seconds() if span else float(window.last)
