"""The interface of a fitness."""

from collections.abc import Sequence
from typing import Protocol

type ColumnIndices = Sequence[int]
WORST_SCORE = -1e300  # finite, so that JSON can store it and differences are not NaN


class Fitness(Protocol):
    name: str  # the score's display name

    def __call__(self, subsets: Sequence[ColumnIndices]) -> list[float]:
        """A subset's score must not depend on the batch, its order or the thread."""
