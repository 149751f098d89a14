"""The result of a run with `by`: one selection per segment."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import pandas as pd

from fsengine.result.selection import Selection


class Segments(Mapping[Any, Selection]):
    """Maps each value of the column `by` to its `Selection`, in sorted order.

    The rows in which `by` is missing form the segment None.

    Attributes
    ----------
    by : label
        The column's name.
    errors : dict
        The exception of each segment that has no selection, such as `DataError` for too few rows
        or `Rejected` from its gate. These segments are not keys of the mapping.
    numbers : dict
        The number by which Prefect identifies each segment. With an `output`, it never changes.
    """

    def __init__(
        self, by: Any, outcomes: Mapping[Any, Selection | Exception], numbers: dict[Any, int]
    ) -> None:
        self.by, self.numbers = by, numbers
        ordered = [(value, outcomes[value]) for value in numbers]
        self._selections = {value: each for value, each in ordered if isinstance(each, Selection)}
        self.errors = {value: each for value, each in ordered if isinstance(each, Exception)}

    def __getitem__(self, value: Any) -> Selection:
        if value in self.errors:
            raise KeyError(f"Segment {self.numbers[value]} has no selection; see `errors`")
        return self._selections[value]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._selections)

    def __len__(self) -> int:
        return len(self._selections)

    def __repr__(self) -> str:
        """Omit the segments' values, as a flow may log this."""
        return f"Segments(by={self.by!r}, selections={len(self)}, errors={len(self.errors)})"

    @cached_property
    def table(self) -> pd.DataFrame:
        """Whether each feature (rows) is selected in each segment (columns), most often first."""
        counts = Counter(label for selection in self.values() for label in selection.features)
        labels = [label for label, _ in counts.most_common()]
        return pd.DataFrame(
            [[label in selection.features for selection in self.values()] for label in labels],
            index=pd.Index(labels, dtype=object, name="feature", tupleize_cols=False),
            columns=pd.Index(list(self), dtype=object, name=self.by, tupleize_cols=False),
            dtype=bool,
        )

    def _repr_html_(self) -> str:
        return str(self.table.map(lambda is_selected: "✓" * is_selected).to_html())

    def to_json(self) -> str:
        """A list with each segment's `value` and `number`, and its `selection` or its `error`."""
        records = [
            {"value": value, "number": number}
            | (
                {"error": str(self.errors[value])}
                if value in self.errors
                else {"selection": json.loads(self[value].to_json())}
            )
            for value, number in self.numbers.items()
        ]
        return "[\n" + ",\n".join(json.dumps(each, default=str) for each in records) + "\n]\n"
