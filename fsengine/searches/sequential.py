"""Searches that add or remove one column at a time."""

import heapq
import math

from fsengine.searches.space import (
    ScoredSubset,
    SearchGenerator,
    Space,
    Subset,
    best_of,
    get_sort_key,
    remove_column,
)


class GreedyBatch(list[Subset]):
    """A batch of which the search uses only the best subset, so the rest may be pruned early."""


def run_forward_search(space: Space) -> SearchGenerator:
    """Add the best column while that raises the score (Whitney 1971)."""
    current: Subset = ()
    score = -math.inf
    while batch := GreedyBatch(space.additions(current)):
        best, best_score = best_of(batch, (yield batch))
        if best_score <= score and len(current) >= space.smallest:
            return
        current, score = best, best_score


def run_backward_search(space: Space) -> SearchGenerator:
    """Remove the least useful column unless that lowers the score (Marill and Green 1963)."""
    current = tuple(range(space.count))
    (score,) = yield [current]
    while batch := GreedyBatch(space.removals(current)):
        best, best_score = best_of(batch, (yield batch))
        if best_score < score and len(current) <= space.largest:
            return
        current, score = best, best_score


def run_floating_search(space: Space, patience: int = 3) -> SearchGenerator:
    """Run sequential floating forward selection (Pudil, Novovičová and Kittler 1994)."""
    current: Subset = ()
    best_by_size: dict[int, ScoredSubset] = {}
    while batch := GreedyBatch(space.additions(current)):
        current, score = best_of(batch, (yield batch))
        if len(current) not in best_by_size or score > best_by_size[len(current)][1]:
            best_by_size[len(current)] = current, score
        current = best_by_size[len(current)][0]
        while len(current) > 2:
            removals = [remove_column(current, column) for column in current]
            smaller, score = best_of(removals, (yield removals))
            if score <= best_by_size[len(smaller)][1]:
                break
            current, best_by_size[len(smaller)] = smaller, (smaller, score)
        feasible = [scored for size, scored in best_by_size.items() if size >= space.smallest]
        if feasible and len(current) - len(max(feasible, key=get_sort_key)[0]) >= patience:
            return


def run_best_first_search(space: Space, patience: int = 5) -> SearchGenerator:
    """Expand the best open subset until `patience` in a row give no gain (Kohavi and John 1997)."""
    frontier: list[tuple[float, int, Subset]] = [(0.0, 0, ())]
    visited: set[Subset] = {()}
    best_score, stale_count = -math.inf, 0
    while frontier and stale_count < patience:
        current = heapq.heappop(frontier)[2]
        is_undersized = len(current) < space.smallest
        neighbours = space.additions(current) if is_undersized else space.neighbours(current)
        children = [child for child in neighbours if child not in visited]
        if not children:
            continue
        visited.update(children)
        scores = yield children
        if is_undersized:  # grow greedily to `space.smallest`, without backtracking
            frontier.clear()
        for child, score in zip(children, scores, strict=True):
            heapq.heappush(frontier, (-score, len(child), child))
        if is_undersized or max(scores) > best_score:
            best_score, stale_count = max(scores), 0
        else:
            stale_count += 1
