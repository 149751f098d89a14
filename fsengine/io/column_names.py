"""Resolve the column names that users type to a table's labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import cached_property

from fsengine.errors import format_suggestion

VALUE_PATTERN = re.compile(r"\W{0,3}\d[\d\W]*([eET][\d\W]+Z?)?")  # a number, amount, date or time
MAX_SUGGESTION_EXCESS = 3  # characters beyond the typed name, so a suggestion discloses little
NO_HEADER_HINT = "if the table has no header, set data.header to false"


def normalize_name(name: object) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def number_duplicates(names: list[str]) -> list[str]:
    """Rename `a`, `a` to `a (1)`, `a (2)`. Neither keeps the name, which would be ambiguous."""
    totals, counts, labels = Counter(names), Counter[str](), []
    for name in names:
        counts[name] += 1
        labels.append(f"{name} ({counts[name]})" if totals[name] > 1 else name)
    return labels


class ColumnResolver:
    """Matches a label exactly, or else ignoring case, whitespace and type (7 matches "7")."""

    def __init__(self, labels: Iterable[Hashable]) -> None:
        self.labels = {label: label for label in labels}

    @cached_property
    def _labels_by_name(self) -> dict[str, list[Hashable]]:
        groups: dict[str, list[Hashable]] = {}
        for label in self.labels:
            groups.setdefault(normalize_name(label), []).append(label)
        return groups

    @cached_property
    def has_value_like_labels(self) -> bool:
        """Whether the labels may be the first row of a headerless file, which is never quoted."""
        names = [label for label in self.labels if isinstance(label, str)]
        is_range = names == [str(k) for k in range(len(names))]
        return not is_range and any(map(VALUE_PATTERN.fullmatch, names))

    def find_label(self, name: Hashable) -> Hashable | None:
        if name in self.labels:
            return self.labels[name]
        matches = self._labels_by_name.get(normalize_name(name), [])
        return matches[0] if len(matches) == 1 else None

    def format_label(self, label: Hashable) -> str:
        """Format `label` for a message, as a position if it may be a cell value."""
        if self.has_value_like_labels and label in self.labels:
            return f"number {list(self.labels).index(label) + 1} from the left"
        return repr(label)

    def format_not_found(self, name: Hashable) -> str:
        """Explain why `find_label(name)` returned None."""
        keys = (normalize_name(name) + suffix for suffix in ("", " (1)", " (2)"))
        if len(matches := [k for key in keys for k in self._labels_by_name.get(key, [])]) > 1:
            labels = ", ".join(map(self.format_label, matches))
            return f"{name!r} could be any of the columns {labels}"
        if self.has_value_like_labels:
            return f"there is no column {name!r}, and some names look like values; {NO_HEADER_HINT}"
        max_length = len(str(name)) + MAX_SUGGESTION_EXCESS
        candidates = [label for label in self.labels if len(str(label)) <= max_length]
        return f"there is no column {name!r}{format_suggestion(name, candidates)}"
