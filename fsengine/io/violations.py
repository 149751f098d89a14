"""Failed checks of the `expect` contract, as values that can be summed over batches."""

from typing import NamedTuple

from fsengine.errors import DataError, format_errors


class Violation(NamedTuple):
    description: str  # names the column and the check, never a cell value
    row_count: int = 0  # 0 if the check applies to the column or the table as a whole

    def __str__(self) -> str:
        return self.description + (f" in {self.row_count:,} rows" if self.row_count else "")


def raise_violations(violations: list[Violation]) -> None:
    if violations:
        raise DataError(format_errors("Bad data", list(map(str, violations))))
