"""A search's only input: the number of columns, the size limits and a seeded random generator."""

import random
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field

from fsengine.execution.steps import Subset as Subset

type ScoredSubset = tuple[Subset, float]
# Yields batches of subsets, is sent their scores, and returns an R.
type SubsetGenerator[R] = Generator[Sequence[Subset], list[float], R]
type SearchGenerator = SubsetGenerator[None]


def add_column(subset: Subset, column: int) -> Subset:
    return tuple(sorted((*subset, column)))


def remove_column(subset: Subset, column: int) -> Subset:
    index = subset.index(column)
    return subset[:index] + subset[index + 1 :]


def get_sort_key(scored: ScoredSubset) -> tuple[float, int]:
    """Return a key that is greater for a higher score and, on a tie, for fewer columns."""
    subset, score = scored
    return score, -len(subset)


def best_of(subsets: Sequence[Subset], scores: Sequence[float]) -> ScoredSubset:
    """Return the best subset and its score. Ties go to the smallest, and then to the first."""
    return max(zip(subsets, scores, strict=True), key=get_sort_key)


@dataclass
class Space:
    """The input of a search. A subset is a sorted tuple of column indices.

    Forced columns are added to every subset and have no index; a `together` bundle has one.

    Attributes
    ----------
    count : int
        The number of columns, which are indexed from 0 to `count - 1`.
    smallest : int
        The minimum size of a subset.
    largest : int
        The maximum size of a subset.
    typical : int
        A suggested initial size.
    rng : random.Random
        Seeded by the spec. A search that uses any other source of randomness cannot resume.
    order : list of int or None
        A ranker's order, for the search `ranking`.
    """

    count: int
    smallest: int
    largest: int
    typical: int = 3
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    order: Sequence[int] | None = None
    _permutation: list[int] = field(default_factory=list, repr=False)

    def additions(self, subset: Subset, among: Iterable[int] | None = None) -> list[Subset]:
        """Return the subsets with one more column, from `among` if given; none at `largest`."""
        if len(subset) >= self.largest:
            return []
        return [add_column(subset, column) for column in self._list_excluded(subset, among)]

    def removals(self, subset: Subset) -> list[Subset]:
        """Return the subsets with one column fewer; none at `smallest`."""
        if len(subset) <= self.smallest:
            return []
        return [remove_column(subset, column) for column in subset]

    def swaps(self, subset: Subset, among: Iterable[int] | None = None) -> list[Subset]:
        """Return the subsets with one column replaced by another, from `among` if given."""
        excluded = self._list_excluded(subset, among)
        return [add_column(remove_column(subset, old), new) for old in subset for new in excluded]

    def neighbours(self, subset: Subset) -> list[Subset]:
        """Return the removals and additions, or the swaps if the size is fixed."""
        return self.removals(subset) + self.additions(subset) or self.swaps(subset)

    def outsider(self, subset: Subset) -> int:
        """Return a random column that is not in `subset`.

        Columns are sampled without replacement: 3,000 draws cover all of 3,000 columns, where
        independent draws would need about 25,000.
        """
        while True:
            if not self._permutation:
                self._permutation = self.rng.sample(range(self.count), self.count)
            if (column := self._permutation.pop()) not in subset:
                return column

    def move(self, subset: Subset) -> Subset:
        """Apply a random addition, removal or swap, within the size limits."""
        size = len(subset)
        while True:
            # The integer part picks the move, with odds of 2:1:1, and the fraction its column.
            draw = self.rng.random() * 4
            if draw < 2:
                if size < self.largest:
                    return add_column(subset, self.outsider(subset))
            elif draw < 3:
                if size > self.smallest:
                    return remove_column(subset, subset[int((draw - 2) * size)])
            elif 0 < size < self.count:
                reduced = remove_column(subset, subset[int((draw - 3) * size)])
                return add_column(reduced, self.outsider(subset))
            elif self.smallest == self.largest:
                return subset

    def fit(self, columns: Iterable[int], size: int | None = None) -> Subset:
        """Remove or add random columns to reach `size`, or else the nearest size allowed."""
        subset = tuple(sorted(columns))
        size = min(max(len(subset) if size is None else size, self.smallest), self.largest)
        if len(subset) > size:
            return tuple(sorted(self.rng.sample(subset, size)))
        while len(subset) < size:
            subset = add_column(subset, self.outsider(subset))
        return subset

    def draw(self) -> Subset:
        """Return a random subset whose size is within one of `typical`."""
        return self.fit((), max(1, self.typical + self.rng.randint(-1, 1)))

    def draw_any(self) -> Subset:
        """Return a random subset whose size is from 1 to several times `typical`."""
        max_size = max(2 * self.typical, min(self.count * 2 // 3, 10))
        return self.fit((), self.rng.randint(1, max_size))

    def _list_excluded(self, subset: Subset, among: Iterable[int] | None) -> list[int]:
        members = set(subset)
        columns = range(self.count) if among is None else among
        return [column for column in columns if column not in members]
