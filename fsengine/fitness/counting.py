"""Fitnesses computed from the contingency table of a binned subset and the binned target."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from fsengine.fitness.base import ColumnIndices
from fsengine.kernels import counting
from fsengine.kernels.arrays import Array, make_rng
from fsengine.kernels.p_values import compute_chi2_log_p
from fsengine.kernels.shuffling import permute_rows
from fsengine.preprocessing.discretize import BinnedColumns, discretize, discretize_target
from fsengine.preprocessing.table import Table
from fsengine.spec import Spec, methods

MAX_CUMULATIVE_CELLS = 4_000_000
MAX_CACHED_KEYS = 8  # a key is a set of columns that identifies every row


class BinnedInformation:
    """Burnakov's fitness: mutual information above its permutation null, discounted for
    redundancy."""

    name = "corrected information"

    def __init__(
        self,
        binned: BinnedColumns,
        target: Array,
        class_count: int,
        settings: methods.Information,
        seed: int,
    ) -> None:
        self.binned, self.settings = binned, settings
        self.target, self.class_count = target, class_count
        self.nlogn = nlogn = counting.make_nlogn_table(len(target))
        self.target_entropy = counting.compute_entropy(np.bincount(target).astype(np.int32), nlogn)
        entropies = (nlogn[-1] - nlogn[binned.counts].sum(axis=1)) / len(target)
        self.entropies: list[float] = entropies.tolist()
        copies = np.tile(target, (settings.shuffles, 1))
        self.shuffled = np.ascontiguousarray(make_rng(seed, "target").permuted(copies, axis=1).T)
        count = MAX_CUMULATIVE_CELLS // max(settings.shuffles * class_count, 1)
        count = min(max(count, 1), len(target) + 1)
        self.cumulative = counting.compute_cumulative_counts(self.shuffled, class_count, count)
        if settings.redundancy != "none":
            self.permuted_codes = permute_rows(binned.codes, make_rng(seed, "columns"))
        self._keys: deque[frozenset[int]] = deque(maxlen=MAX_CACHED_KEYS)

    def __call__(self, subsets: Sequence[ColumnIndices]) -> list[float]:
        return [self._score_subset(subset) if subset else 0.0 for subset in subsets]

    def _score_subset(self, subset: ColumnIndices) -> float:
        if self._keys and any(map(set(subset).issuperset, self._keys.copy())):
            return 0.0  # a key determines a shuffled target as fully as the real one
        settings, levels = self.settings, self.binned.level_counts
        columns = np.array(subset, np.int64)
        entropy, joint_entropy, null_entropies, read_count = counting.compute_subset_entropies(
            self.binned.codes, levels, columns, self.target, self.class_count,
            self.shuffled, self.cumulative, self.nlogn,
        )  # fmt: skip
        # I(S; Y) = H(S) + H(Y) − H(S, Y), and shuffling Y changes only the last term.
        null_entropy = entropy + self.target_entropy
        if settings.shuffles:
            null_entropy = _compute_quantile(sorted(null_entropies.tolist()), 1 - settings.quantile)
            if read_count < len(subset):
                self._cache_keys(columns, read_count)
        relevance = (null_entropy - joint_entropy) / self.target_entropy
        if relevance <= 0 or len(subset) == 1 or settings.redundancy == "none":
            return relevance

        # Total correlation is Σ H(Xi) − H(S), and permuting each column preserves the sum.
        excess = counting.compute_joint_entropy(self.permuted_codes, levels, columns, self.nlogn)
        excess -= entropy
        if excess <= 0:
            return relevance
        if settings.redundancy == "corrected":
            return relevance * math.exp(-excess)
        # The published denominator grows with any independent column, which rewards noise.
        entropies = [self.entropies[j] for j in subset]
        return relevance * (1 - excess / (sum(entropies) - max(entropies)))

    def _cache_keys(self, columns: Array, key_size: int) -> None:
        """Cache the key `columns[:key_size]`, and a second key among the remaining columns if there
        is one: removing any single column then leaves a cached key."""
        self._keys.append(frozenset(columns[:key_size].tolist()))
        if len(rest := columns[key_size:]) > key_size:
            binned, cell_ids = self.binned, np.empty(len(self.target), np.uint32)
            _, key_size = counting.encode_cells(binned.codes, binned.level_counts, rest, cell_ids)
            if key_size < len(rest):
                self._keys.append(frozenset(rest[:key_size].tolist()))


def _compute_quantile(sorted_values: list[float], quantile: float) -> float:
    """Equivalent to `np.quantile`, whose overhead exceeds the cost of scoring a subset."""
    index, fraction = divmod(quantile * (len(sorted_values) - 1), 1)
    low = sorted_values[int(index)]
    return low + fraction * (sorted_values[min(int(index) + 1, len(sorted_values) - 1)] - low)


class Information(BinnedInformation):
    def __init__(self, table: Table, settings: methods.Information, spec: Spec) -> None:
        binned = discretize(table.training_table, spec.bins)
        target, class_count = discretize_target(table.training_table, spec.bins)
        super().__init__(binned, target, class_count, settings, spec.seed)


class ChiSquare:
    """Pearson's test of independence, as −log p so that tables of any size are comparable."""

    name = "−log p of chi-square"

    def __init__(self, table: Table, settings: methods.ChiSquare, spec: Spec) -> None:
        self.binned = discretize(table.training_table, spec.bins)
        self.target, self.class_count = discretize_target(table.training_table, spec.bins)

    def __call__(self, subsets: Sequence[ColumnIndices]) -> list[float]:
        codes, levels, target = self.binned.codes, self.binned.level_counts, self.target
        cell_ids = np.empty(len(target), np.uint32)
        tests = np.zeros((len(subsets), 2))  # the statistic and its degrees of freedom
        for k, subset in enumerate(subsets):
            columns = np.array(subset, np.int64)
            cell_count, _ = counting.encode_cells(codes, levels, columns, cell_ids)
            counts = counting.make_contingency_table(cell_ids, cell_count, target, self.class_count)
            tests[k] = counting.compute_pearson_statistic(counts)
        scores: list[float] = (0.0 - compute_chi2_log_p(tests[:, 0], tests[:, 1])).tolist()
        return scores
