"""The hill climbing that scatter search and variable neighbourhood search build on."""

from collections.abc import Sequence

from fsengine.searches.convergence import Convergence
from fsengine.searches.space import (
    ScoredSubset,
    Space,
    Subset,
    SubsetGenerator,
    best_of,
    get_sort_key,
)

MAX_SWAPS = 300  # per move, or twice the number of columns if that is larger
CANDIDATE_COUNT = 60


def run_local_search(
    space: Space, subset: Subset, convergence: Convergence, candidates: Sequence[int] | None
) -> SubsetGenerator[ScoredSubset]:
    """Apply the best move until none improves `subset`, adding only `candidates` (None: any)."""
    (score,) = yield from convergence.score_batch([subset])
    while True:
        neighbours = space.removals(subset) + space.additions(subset, candidates)
        if len(subset) == space.largest:  # only a swap can bring in a new column
            swaps = space.swaps(subset, candidates)
            limit = max(MAX_SWAPS, 2 * space.count)
            neighbours += swaps if len(swaps) <= limit else space.rng.sample(swaps, limit)
        if not neighbours:
            return subset, score
        best = best_of(neighbours, (yield from convergence.score_batch(neighbours)))
        if get_sort_key(best) <= get_sort_key((subset, score)):
            return subset, score
        subset, score = best


def sample_candidates(space: Space) -> list[int] | None:
    """Sample the columns that a local search may add; None, for all, on a narrow table."""
    if space.count <= CANDIDATE_COUNT:
        return None
    return sorted({space.outsider(()) for _ in range(CANDIDATE_COUNT)})
