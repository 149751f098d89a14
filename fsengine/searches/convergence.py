"""The stopping and restart rules of the stochastic searches."""

import math
from collections.abc import Sequence

from fsengine.searches.space import Space, Subset, SubsetGenerator, best_of, get_sort_key


class Convergence:
    """Tracks the best subset of a search, and the best score of its current epoch.

    An epoch lasts from one restart to the next.
    """

    def __init__(self, space: Space) -> None:
        self.best: Subset = ()
        self.best_score = -math.inf
        subset_count = 2 ** min(space.count, 40)
        # Distinct subsets without an improvement: enough to propose every column several times.
        self.max_stale_subsets = min(4000 + 6 * space.count, subset_count)
        # Far above 18% of all subsets, an exhaustive search would do as well. The second bound is
        # for wide tables, where a fitness that overfits yields tiny improvements indefinitely.
        self._max_subsets = min(
            max(800, subset_count * 0.18), 6 * self.max_stale_subsets, subset_count
        )
        self.expected_evaluations = int(min(self._max_subsets, 1.5 * self.max_stale_subsets))
        self._max_stale_proposals = 300 + 3 * space.count  # within an epoch, duplicates included
        self._seen_hashes: set[int] = set()
        self._proposal_count = self._improved_at = 0
        self._excess_duplicates = 0  # grows while over nine in ten proposals are duplicates
        self.record_restart()

    def record_restart(self) -> None:
        self._epoch_score, self._epoch_improved_at = -math.inf, self._proposal_count

    def score_batch(self, subsets: Sequence[Subset]) -> SubsetGenerator[list[float]]:
        """Yield `subsets` to the loop, then record and return their scores."""
        scores = yield subsets
        previous_count = len(self._seen_hashes)
        self._seen_hashes.update(map(hash, subsets))
        new_count = len(self._seen_hashes) - previous_count
        self._proposal_count += len(subsets)
        self._excess_duplicates = max(self._excess_duplicates + len(subsets) - 10 * new_count, 0)
        if (top_score := max(scores)) > self._epoch_score:
            self._epoch_score, self._epoch_improved_at = top_score, self._proposal_count
        if top_score >= self.best_score:
            subset, score = best_of(subsets, scores)
            if get_sort_key((subset, score)) > get_sort_key((self.best, self.best_score)):
                self.best, self.best_score = subset, score
                self._improved_at = len(self._seen_hashes)
        return scores

    @property
    def is_stalled(self) -> bool:
        """Whether the current epoch should end."""
        stale_count = self._proposal_count - self._epoch_improved_at
        return stale_count > self._max_stale_proposals or self.is_converged

    @property
    def is_converged(self) -> bool:
        seen_count = len(self._seen_hashes)
        return (
            seen_count - self._improved_at > self.max_stale_subsets
            or seen_count >= self._max_subsets
            or self._excess_duplicates > self.max_stale_subsets
        )
