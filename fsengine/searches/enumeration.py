"""Searches that score a fixed list of subsets."""

import math
from itertools import chain, combinations, islice

from fsengine.searches.space import SearchGenerator, Space


def count_subsets(space: Space) -> int:
    return sum(math.comb(space.count, size) for size in range(space.smallest, space.largest + 1))


def run_exhaustive_search(space: Space) -> SearchGenerator:
    """Score every subset within the size limits, in ascending order of size."""
    sizes = range(space.smallest, space.largest + 1)
    subsets = chain.from_iterable(combinations(range(space.count), size) for size in sizes)
    while batch := list(islice(subsets, 2048)):
        yield batch


def run_ranking_search(space: Space) -> SearchGenerator:
    """Score the prefixes of `space.order`, or else of the columns sorted by univariate score."""
    order = space.order
    if order is None:
        univariate_scores = yield [(column,) for column in range(space.count)]
        order = sorted(range(space.count), key=lambda column: -univariate_scores[column])
    sizes = range(max(1, space.smallest), min(space.largest, len(order)) + 1)
    yield [tuple(sorted(order[:size])) for size in sizes]
