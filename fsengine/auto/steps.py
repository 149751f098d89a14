"""The default method's work, as steps that any worker can run and the journal stores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fsengine.auto.candidates import Candidates
from fsengine.auto.design import DesignBuilder
from fsengine.auto.elimination import rank_by_elimination
from fsengine.auto.resampling import Estimate, Resampler
from fsengine.auto.stepwise import Ranking, search_stepwise
from fsengine.auto.user_metric import MetricValidator
from fsengine.execution.steps import Step, Subset, Terms
from fsengine.execution.threads import parallel_map
from fsengine.kernels.arrays import Array
from fsengine.model_selection.crossfit import CrossValidator
from fsengine.preprocessing.problem import Problem
from fsengine.spec import defaults


@dataclass(frozen=True)
class RankResamples(Step[list[Ranking]]):
    """Screen and rank the candidates anew on the training rows of each of the resampler's folds."""

    tag = "order-in-fold"
    candidates: Candidates
    # Where trees have overruled the search: so many items of this pool enter first, in the trees'
    # order. That is costly, so only the first repetition is run.
    tree_pool: Subset = ()
    tree_count: int = 0

    def run(self, problem: Problem) -> list[Ranking]:
        candidates, builder = self.candidates, problem.get_cached(DesignBuilder)
        row_sets = [fold.train for fold in problem.get_cached(Resampler).folds]
        row_sets = row_sets[: defaults.FOLD_COUNT] if self.tree_count else row_sets
        overall, *statistics = builder.compute_marginal_statistics(
            candidates.items, [builder.sample.training_rows, *row_sets]
        )
        is_conditional = np.isin(candidates.items, candidates.conditional)

        def rank_fold(k: int) -> Ranking:
            # A log p-value is about proportional to its statistic. Scaling it is cheaper than a
            # new test, and preserves the allowance that the test made for dependent rows.
            log_p = np.where(is_conditional, 1, statistics[k] / overall) * np.array(
                candidates.log_p
            )
            order = np.argsort(log_p, kind="stable")
            items = tuple(np.take(candidates.items, order).tolist())
            resampled = candidates._replace(items=items, log_p=tuple(np.take(log_p, order)))
            pool = [item for item in self.tree_pool if item in resampled.ranked_items]
            start = rank_by_elimination(problem, builder.sample, pool, row_sets[k])
            return _rank_candidates(
                problem, resampled, row_sets[k], tuple(start[: self.tree_count])
            )

        return parallel_map(rank_fold, range(len(row_sets)))


@dataclass(frozen=True)
class RankAllRows(Step[Ranking]):
    """Search on all training rows, from the items in `start`."""

    tag = "order-columns"
    candidates: Candidates
    start: Subset = ()

    def run(self, problem: Problem) -> Ranking:
        rows = problem.get_cached(CrossValidator).sample.training_rows
        return _rank_candidates(problem, self.candidates, rows, self.start)


@dataclass(frozen=True)
class RankByTrees(Step[list[int]]):
    tag = "order-by-trees"
    items: Subset

    def run(self, problem: Problem) -> list[int]:
        sample = problem.get_cached(CrossValidator).sample
        return rank_by_elimination(problem, sample, self.items, sample.training_rows)


@dataclass(frozen=True)
class ScoreResamples(Step[list[Estimate]]):
    """The least-squares model's held-out score at some sizes. With each fold's own ranking it is
    free of selection bias; a single ranking serves all folds."""

    tag = "score-resamples"
    subsets: tuple[tuple[Subset, ...], ...]  # by size, then by fold
    terms: Terms

    def run(self, problem: Problem) -> list[Estimate]:
        return problem.get_cached(Resampler).score_subsets(self.subsets, self.terms)


@dataclass(frozen=True)
class Score:
    skill: float
    error: float
    metric: float
    needs_trees: bool  # the trees have at least half the weight in the blend
    block_losses: list[float]  # for paired comparisons
    optimism: float = 0.0  # the selection bias that was subtracted from `skill`
    is_feasible: bool = True  # false if the subset is too small for the user's estimator

    @property
    def merit(self) -> float:
        """The skill that subsets are compared by, in which rare classes have more weight."""
        return 1 - sum(self.block_losses) - self.optimism

    def compute_gain(self, other: Score) -> tuple[float, float]:
        """This merit minus that of `other`, and the paired standard error."""
        differences = np.subtract(other.block_losses, self.block_losses)
        return self.merit - other.merit, float(differences.std() * np.sqrt(len(differences)))

    def apply_tolerance(self, tolerance: float | None) -> Score:
        """Lower the merit by the fraction of the skill that the user agrees to give up."""
        return replace(self, optimism=self.optimism + (tolerance or 0) * max(self.skill, 0))

    def remove_optimism(self, inner: Estimate, outer: Estimate) -> Score:
        """Subtract the excess of the least-squares model's score with columns chosen on all rows
        (`inner`) over its score with columns chosen in each fold (`outer`)."""
        # A selection can overfit only the loss that its model leaves. The bias is scaled down
        # where the blend leaves less than half of what least squares does.
        scale = min(2 * (1 - self.skill) / max(1 - inner.skill, 1e-12), 1)
        optimism = scale * max(inner.skill - outer.skill, 0)
        metric = self.metric - scale * max(inner.metric - outer.metric, 0)
        return replace(self, skill=self.skill - optimism, metric=metric, optimism=optimism)


@dataclass(frozen=True)
class ScoreColumns(Step[Score]):
    """The cross-validated score, by the blend's loss or in the user's metric; for all columns if
    `columns` is None."""

    tag = "score-lists"
    columns: Subset | None
    terms: Terms

    def run(self, problem: Problem) -> Score:
        columns = range(problem.table.column_count) if self.columns is None else self.columns
        if problem.spec.has_user_metric:
            return _score_in_metric(problem.get_cached(MetricValidator), columns, self.terms)
        validator = problem.get_cached(CrossValidator)
        fit = validator.fit(columns, self.terms)
        return Score(
            validator.compute_skill(fit),
            validator.compute_skill_error(fit),
            validator.compute_metric(fit),
            fit.blend <= 0.5,
            validator.compute_block_losses(fit),
        )


def _score_in_metric(validator: MetricValidator, columns: Sequence[int], terms: Terms) -> Score:
    scores = validator.score_subset(columns, terms)
    is_feasible, scores = (
        scores is not None,
        validator.baseline_blocks if scores is None else scores,
    )
    skills = (scores - validator.baseline_blocks) / validator.scale
    return Score(
        skill=float(skills.mean()),
        error=float(scores.std(ddof=1) / np.sqrt(len(scores)) / validator.scale),
        metric=float(scores.mean()),
        needs_trees=False,
        block_losses=list(map(float, (1 - skills) / len(skills))),
        is_feasible=is_feasible,
    )


def _rank_candidates(
    problem: Problem, candidates: Candidates, rows: Array, start: Subset = ()
) -> Ranking:
    builder, items = problem.get_cached(DesignBuilder), candidates.ranked_items
    design = builder.make_design(items, candidates.terms, rows)
    # Noise that passed a test by chance also gains by that chance. So a gain is discounted by the
    # number of null columns that are expected to have as small a p-value.
    test_count = problem.table.column_count + problem.table.screened_out_count
    p_values = np.exp(candidates.log_p[: len(items)])
    priors = 1 / (1 + test_count * p_values)
    # An accepted item has passed Bonferroni's bound already, in a test that may be more powerful.
    alpha = problem.spec.confirm.alpha
    alphas = dict.fromkeys(items, defaults.MARGINAL_ALPHA_FRACTION * alpha / test_count)
    alphas |= dict.fromkeys(candidates.accepted, alpha)
    # A fold has fewer rows than the tests had, so it is not held to their bound.
    is_fold = len(rows) < len(builder.sample.training_rows)
    ranking = search_stepwise(design, priors, start, alphas, p_values * (not is_fold))
    return replace(ranking, order=list(dict.fromkeys([*ranking.order, *candidates.items])))
