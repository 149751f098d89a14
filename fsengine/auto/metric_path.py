"""The path search when the user's estimator or metric scores the subsets.

The fast models still screen and rank the columns, but they only propose: at each size, the user's
score decides among a few subsets, and the size rule reads the user's curve.
"""

from itertools import accumulate

from fsengine.auto.path_search import PathSearch
from fsengine.auto.proposals import ProposeExtensions
from fsengine.auto.size import make_size_grid
from fsengine.auto.steps import RankByTrees, ScoreColumns
from fsengine.auto.user_metric import MetricValidator
from fsengine.errors import SpecError
from fsengine.execution.steps import Plan, Subset, run_step, run_steps
from fsengine.spec import defaults


class MetricPathSearch(PathSearch):
    def find_size(self) -> Plan[int]:
        if self.max_size:
            yield from self.rank_candidates()
        size = self.sizes[0]
        while sizes := self._list_pending_sizes(size):
            for k in sizes:
                yield from self._score_size(k)
            if self.problem.table.train_mask is None:
                scored = [k for k in sizes if k in self.scores and 0 < k <= self.max_size]
                yield from self.remove_optimism(scored)
            size = self._choose_size()
        # The estimator may need more columns than have evidence.
        while size not in self.scores and size < self.problem.sizes[-1]:
            size = min(k for k in make_size_grid(self.problem.sizes[-1]) if k > size)
            yield from self._score_size(size)
        if size not in self.scores:
            raise SpecError(
                f"Bad spec: the estimator can be fitted on all columns, but not on {size}; "
                "raise size.max"
            )
        return 0 if self._is_false_positive(size) else size

    def _list_pending_sizes(self, size: int) -> list[int]:
        """`size`, every small size, and the grid up to twice `size`, as far as `size.max`."""
        max_size = min(max(defaults.MIN_PATH_SIZE, 2 * size), self.sizes[-1])
        sizes = {size, *range(defaults.MIN_PATH_SIZE), *make_size_grid(self.sizes[-1])}
        return sorted(k for k in sizes - self.subsets.keys() if k <= max_size)

    def _choose_size(self) -> int:
        """An estimator may get worse with more columns, so the rule reads the running maximum."""
        merits = {k: score.merit for k, score in sorted(self.scores.items()) if k in self.sizes}
        if not merits:
            return self.sizes[-1]
        curve = dict(zip(merits, accumulate(merits.values(), max), strict=True))
        size = self.rule.choose_subset_size(curve, self.rankings[0].significant_size)
        best = max((k for k in merits if k <= size), key=merits.__getitem__)
        is_rising = curve[min(k for k in merits if k >= size)] > merits[best]
        return size if is_rising else best

    def _is_false_positive(self, size: int) -> bool:
        """Whether the list does not beat a constant, and its evidence is only borderline."""
        min_q_value = min((test.q_value for test in self.evidence.columns), default=1)
        is_borderline = min_q_value > self.problem.spec.confirm.alpha**2
        return is_borderline and 0 in self.problem.sizes and self.scores[size].merit <= 0

    def _score_size(self, size: int) -> Plan[None]:
        """Record the best of the proposals, unless it is too small for the estimator."""
        self.proposals[size] = self.rankings[0].get_subset(size)
        subsets = list(dict.fromkeys((yield from self._propose_subsets(size))))
        scores = yield from run_steps(
            [ScoreColumns(self.get_columns(subset), self.terms) for subset in subsets]
        )
        index = max(range(len(scores)), key=lambda k: (scores[k].is_feasible, scores[k].merit))
        self.subsets[size] = subsets[index]
        if scores[index].is_feasible:
            self.scores[size] = scores[index]

    def _propose_subsets(self, size: int) -> Plan[list[Subset]]:
        """The stepwise search's subset, which wins a tie; the trees' subset; and extensions of the
        previous winner."""
        subsets, candidates = [self.proposals[size]], self.candidates
        pool = candidates.ranked_items
        if size > candidates.eligible_count:  # `size.min` asks for columns without evidence
            pool = candidates.items[: defaults.MAX_RANKED_ITEMS]
        if not 0 < size < len(pool):
            return subsets
        start = self.subsets[max(k for k in self.subsets if k < size)]
        if size <= defaults.MAX_STEPWISE_STEPS:
            subsets += yield from run_step(ProposeExtensions(pool, self.terms, start, size))
        tree_order = yield from run_step(RankByTrees(candidates.ranked_items))
        orders = [tree_order, [*start, *tree_order]]
        if self.problem.get_cached(MetricValidator).fitness.scorer.quantiles:
            orders.append([*start, *candidates.conditional])  # models of the mean miss these
        prefixes = (list(dict.fromkeys(order))[:size] for order in orders)
        return subsets + [tuple(sorted(prefix)) for prefix in prefixes if len(prefix) == size]
