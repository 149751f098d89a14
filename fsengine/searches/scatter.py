"""Scatter search (Glover 1998), with the greedy combination of García López et al. (2006)."""

from itertools import combinations

from fsengine.searches.convergence import Convergence
from fsengine.searches.local_search import run_local_search, sample_candidates
from fsengine.searches.space import (
    ScoredSubset,
    SearchGenerator,
    Space,
    Subset,
    SubsetGenerator,
    get_sort_key,
)


def run_scatter_search(space: Space, references: int = 10) -> SearchGenerator:
    """Combine each pair of the reference set, and rebuild the set when no new pair is left."""
    convergence = Convergence(space)
    pool: dict[Subset, float] = {}
    combined_pairs: set[tuple[Subset, Subset]] = set()

    def improve_subset(start: Subset) -> SubsetGenerator[ScoredSubset]:
        return run_local_search(space, start, convergence, sample_candidates(space))

    while not convergence.is_converged:
        pool = dict(list(pool.items())[:1])  # only the best subset survives a rebuild
        for _ in range(references):
            subset, score = yield from improve_subset(space.draw_any())
            pool[subset] = score
        while not convergence.is_converged:
            pool = _select_reference_set(pool, references)
            pairs = [pair for pair in combinations(sorted(pool), 2) if pair not in combined_pairs]
            if not pairs:
                break
            combined_pairs.update(pairs)
            for first, second in pairs:
                if convergence.is_converged:
                    return
                # Start from the parents' intersection, and add greedily from their union.
                shared, union = {*first} & {*second}, sorted({*first, *second})
                unshared = [column for column in union if column not in shared]
                start = space.fit([*shared, *unshared[: max(0, space.smallest - len(shared))]])
                subset, score = yield from run_local_search(space, start, convergence, union)
                if subset not in pool:  # a new child may also take columns from outside the union
                    subset, score = yield from improve_subset(subset)
                pool[subset] = score


def _select_reference_set(pool: dict[Subset, float], size: int) -> dict[Subset, float]:
    """Fill half of `size` by score, and the rest by max-min Hamming distance to those selected."""
    ranked = [subset for subset, _ in sorted(pool.items(), key=get_sort_key, reverse=True)]
    selected, rest = ranked[: size // 2], ranked[size // 2 :]
    while rest and len(selected) < size:
        farthest = max(rest, key=lambda subset: min(len({*subset} ^ {*each}) for each in selected))
        rest.remove(farthest)
        selected.append(farthest)
    return {subset: pool[subset] for subset in selected}
