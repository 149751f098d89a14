"""The search for the selection path.

1. Rank the eligible items by stepwise least squares, on all rows and in resamples.
2. Choose a size on the resamples' held-out curve, which is smooth and free of selection bias.
3. Cross-validate the subsets with the blend of the additive model and trees. It replaces a subset,
   or the size, only on a significant paired gain.
"""

from dataclasses import dataclass, replace

from fsengine.auto.candidates import collect_candidates
from fsengine.auto.resampling import Estimate
from fsengine.auto.size import SizeRule, make_size_grid
from fsengine.auto.steps import (
    RankAllRows,
    RankByTrees,
    RankResamples,
    Score,
    ScoreColumns,
    ScoreResamples,
)
from fsengine.auto.stepwise import Ranking
from fsengine.execution.steps import Plan, Subset, run_step, run_steps
from fsengine.inference.evidence import Evidence
from fsengine.preprocessing.problem import Problem
from fsengine.spec import defaults
from fsengine.spec.defaults import DECISIVE_Z_SCORE, MIN_Z_SCORE


@dataclass(frozen=True)
class PathPoint:
    columns: Subset  # with the forced ones
    score: Score


@dataclass(frozen=True)
class SelectionPath:
    points: dict[int, PathPoint]  # by increasing item count
    size: int  # the chosen item count
    ranking: Subset  # all columns: the forced ones, the chosen ones, then the rest, as they enter
    resamples: list[Ranking]

    @property
    def best(self) -> PathPoint:
        return self.points[self.size]


class PathSearch:
    def __init__(
        self,
        problem: Problem,
        evidence: Evidence,
        eligible: set[int],
        among: Subset | None,
        tolerance: float,
    ) -> None:
        self.problem, self.evidence, self.terms = problem, evidence, evidence.terms
        self.candidates, self.all_items = collect_candidates(problem, evidence, eligible, among)
        row_count = min(problem.table.training_table.row_count, defaults.MAX_MODEL_ROWS)
        self.rule = SizeRule(tolerance, row_count, problem.table.class_count > 0)
        self.max_size = max(self.candidates.eligible_count, problem.sizes[0])
        # The tests have shown that something matters, which a noisy curve does not refute.
        is_nonempty = self.candidates.eligible_count > 0 and not problem.forced
        self.sizes = range(
            min(max(problem.sizes[0], int(is_nonempty)), problem.sizes[-1]),
            min(problem.sizes[-1], self.max_size) + 1,
        )
        self.resamples = [Ranking([], [], 0)]
        self.rankings = {0: Ranking(self.all_items, [], 0)}  # by the size from which each applies
        self.outer: dict[int, Estimate] = {}  # the resamples' scores, by size
        self.biases: dict[int, float] = {}  # of the least-squares score with all rows' subset
        self.proposals: dict[int, Subset] = {}  # from the stepwise search
        self.subsets: dict[int, Subset] = {}  # after the challenge by the trees
        self.scores: dict[int, Score] = {}  # corrected for selection bias

    def find_size(self) -> Plan[int]:
        """Fill `subsets` and `scores`, and return the chosen size."""
        size = 0
        if self.max_size:
            yield from self.rank_candidates()
            size = yield from self._propose_size()
        yield from self._extend_path(size)
        size = yield from self._revise_size(size)
        if tree_count := max(k for k in self.rankings if k <= size):
            order = yield from run_step(RankByTrees(self.candidates.ranked_items))
            pool = tuple(order[: defaults.RESCREENING_FACTOR * tree_count])
            self.resamples = yield from run_step(RankResamples(self.candidates, pool, tree_count))
        return size

    def rank_candidates(self) -> Plan[None]:
        self.resamples = yield from run_step(RankResamples(self.candidates))
        yield from self._restart_search(())

    def run(self) -> Plan[SelectionPath]:
        problem, size = self.problem, (yield from self.find_size())
        scores = self.scores
        points = {
            k: PathPoint(self.get_columns(self.subsets[k]), scores[k]) for k in sorted(scores)
        }
        order = self.rankings[max(self.rankings)].order
        entries = [k for size in points for k in sorted(self.subsets[size], key=order.index)]
        items = sorted(dict.fromkeys([*entries, *order]), key=lambda k: k not in self.subsets[size])
        ranking = (*problem.forced, *(j for item in items for j in problem.items[item]))
        return SelectionPath(points, size, ranking, self.resamples)

    def _propose_size(self) -> Plan[int]:
        significant_size = self.rankings[0].significant_size
        grid = make_size_grid(min(self.sizes[-1], defaults.MAX_PROPOSED_SIZE))
        sizes = sorted(
            k
            for k in {self.sizes[0], significant_size, *range(defaults.MIN_PATH_SIZE), *grid}
            if k in self.sizes
        )
        yield from self._score_resamples(sizes)
        skills = {k: self.outer[k].skill for k in sizes}
        return self.rule.choose_subset_size(skills, significant_size)

    def _extend_path(self, size: int) -> Plan[None]:
        """Score `size`, and the grid up to twice that size."""
        max_size = max(defaults.MIN_PATH_SIZE, 2 * size)
        grid = (k for k in make_size_grid(self.max_size) if k <= max_size)
        sizes = sorted({size, self.sizes[0], *grid} - self.scores.keys())
        for k in sizes:
            subset = self.rankings[max(start for start in self.rankings if start <= k)].get_subset(
                k
            )
            score = yield from run_step(ScoreColumns(self.get_columns(subset), self.terms))
            self.proposals[k] = subset
            is_last = k > max(self.scores, default=0)
            if is_last and score.needs_trees and k < self.candidates.eligible_count:
                # A list that is too short for the tolerance is not the stable answer anyway.
                is_short = k < size or k == size == self.problem.sizes[-1]
                subset, score = yield from self._challenge_subset(subset, score, is_short)
            self.subsets[k], self.scores[k] = subset, score
        if self.problem.table.train_mask is None:  # a split's validation side has chosen nothing
            yield from self.remove_optimism([k for k in sizes if k])

    def _challenge_subset(
        self, subset: Subset, score: Score, is_short: bool
    ) -> Plan[tuple[Subset, Score]]:
        """Return `subset` and its `score`, unless the trees' subset of that size, or the previous
        subset with the trees' next items, is better: decisively, or at all if `is_short`. The
        search resumes from a decisively better one."""
        if len(subset) > defaults.MAX_CHALLENGED_SIZE:
            return subset, score
        order = yield from run_step(RankByTrees(self.candidates.ranked_items))
        orders = [order, list(dict.fromkeys([*self.subsets[max(self.subsets)], *order]))]
        challengers = sorted({tuple(sorted(each[: len(subset)])) for each in orders} - {subset})
        if not challengers:
            return subset, score
        scores = yield from run_steps(
            [ScoreColumns(self.get_columns(each), self.terms) for each in challengers]
        )
        index = max(range(len(scores)), key=lambda k: scores[k].merit)
        gain, error = scores[index].compute_gain(score)
        if gain > DECISIVE_Z_SCORE * error:
            yield from self._restart_search(challengers[index])
        elif not (is_short and gain > 0):
            return subset, score
        return challengers[index], scores[index]

    def _restart_search(self, start: Subset) -> Plan[None]:
        ranking = yield from run_step(RankAllRows(self.candidates, start))
        order = dict.fromkeys([*ranking.order[: self.candidates.eligible_count], *self.all_items])
        self.rankings[len(start)] = replace(ranking, order=list(order))

    def _revise_size(self, size: int) -> Plan[int]:
        """If the blend finds a longer list decisively better, or a shorter one significantly as
        good, apply the size rule to that side of its own curve."""
        scores = {k: score for k, score in self.scores.items() if k in self.sizes}
        allowed = self.rule.compute_allowed_loss(max(score.merit for score in scores.values()))
        gains = [(k, *score.compute_gain(scores[size])) for k, score in scores.items()]
        # Where the selection bias is large, a short list is as good only on the rows that chose it.
        is_reliable = self.biases.get(size, 0) <= defaults.MAX_SELECTION_BIAS * scores[size].skill
        if any(k > size and gain - DECISIVE_Z_SCORE * error > allowed for k, gain, error in gains):
            side = range(size, self.sizes.stop)
        elif is_reliable and any(
            k < size and gain - MIN_Z_SCORE * error > -allowed for k, gain, error in gains
        ):
            side = range(self.sizes.start, size + 1)
        else:
            return size
        while True:
            curve = {k: score.merit for k, score in self.scores.items() if k in side}
            size = self.rule.choose_subset_size(curve)
            yield from self._extend_path(size)
            if all(k in curve or k == size for k in self.scores if k in side):
                return size

    def _score_resamples(self, sizes: list[int]) -> Plan[None]:
        if missing := [k for k in sizes if k not in self.outer]:
            subsets = tuple(tuple(each.get_subset(k) for each in self.resamples) for k in missing)
            estimates = yield from run_step(ScoreResamples(subsets, self.terms))
            self.outer.update(zip(missing, estimates, strict=True))

    def remove_optimism(self, sizes: list[int]) -> Plan[None]:
        if sizes:
            yield from self._score_resamples(sizes)
            subsets = tuple((self.proposals[k],) for k in sizes)
            inner = yield from run_step(ScoreResamples(subsets, self.terms))
            for k, estimate in zip(sizes, inner, strict=True):
                self.biases[k] = estimate.skill - self.outer[k].skill
                self.scores[k] = self.scores[k].remove_optimism(estimate, self.outer[k])

    def get_columns(self, subset: Subset) -> Subset:
        return tuple(self.problem.get_columns(subset))
