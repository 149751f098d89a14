"""The confirm stage: from a SearchResult to Findings. The budget does not apply to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from fsengine.auto.frequency import compute_frequencies, rank_resamples
from fsengine.auto.path import compute_selection_path
from fsengine.auto.quantile_tests import add_quantile_evidence
from fsengine.auto.steps import Score, ScoreColumns
from fsengine.execution.steps import Plan, Subset, Terms, run_step, run_steps
from fsengine.inference.evidence import Evidence, run_screening_tests
from fsengine.inference.steps import TestPairs
from fsengine.inspection.contributions import (
    Contribution,
    FindOverlaps,
    MeasureContributions,
    Overlaps,
)
from fsengine.model_selection.crossfit import filter_terms
from fsengine.pipeline.keys import compare_entity_scores
from fsengine.pipeline.omissions import admit_keys, describe_shortfall
from fsengine.pipeline.restoration import restore_needed_columns
from fsengine.pipeline.search import SearchResult
from fsengine.preprocessing.problem import Problem

# A substitute has about as much evidence as its feature, so only the top of the ranking is tried.
MAX_SUBSTITUTE_CANDIDATES = 1000
MAX_MEASURED_FEATURES = 400  # with more features, each contribution is too small to estimate


@dataclass(frozen=True)
class Findings:
    """The selected columns and everything measured about them, by column index."""

    search_result: SearchResult
    evidence: Evidence
    confirmed: bool
    features: list[int]  # in the order of `ranking`
    ranking: list[int]  # all columns, beginning with `features`
    frequencies: dict[int, float]  # empty if the features were not confirmed
    feature_score: Score | None  # the score of `features`, if the default's path has none for them
    kept_previous: bool  # `features` are those of the previous run
    fitness: float | None  # of `features`, with a named search or fitness
    contributions: dict[int, Contribution]
    overlaps: Overlaps
    interactions: Terms
    dependence: dict[str, Any]  # additions to `Dataset.dependence`
    warnings: list[str]


def confirm_features(
    problem: Problem, search_result: SearchResult, previous: Subset | None = None
) -> Plan[Findings]:
    """Test the search's best subset, apply the goal and the size limits, and inspect the result.

    `previous` holds the last run's features, if `keep_previous` may retain them.
    """
    spec, evidence, features = problem.spec, search_result.evidence, search_result.columns
    confirmed, path = evidence is not None or spec.confirm.enabled, search_result.path
    if evidence is None and confirmed:
        evidence = yield from run_screening_tests(problem, features)
        evidence = yield from add_quantile_evidence(problem, evidence)
        # The named search chose these columns, so half the usual gain is enough to retain one.
        path = yield from compute_selection_path(
            problem, evidence, evidence.proven, features, tolerance_factor=0.5
        )
        path, evidence = yield from admit_keys(problem, evidence, path, features)
        features = path.best.columns
        if spec.effective_fitness.kind == "custom":
            searched = search_result.columns
            features = yield from restore_needed_columns(problem, evidence, searched, features)
    elif evidence is None:  # the verdicts still need the marginal tests
        evidence = yield from run_screening_tests(problem, (), rounds=0)
    ranking = path.ranking if path else evidence.ranking
    if spec.goal == "all-relevant":
        relevant = set(evidence.proven) - search_result.drifted.keys()
        features = (*sorted(features, key=ranking.index), *(j for j in ranking if j in relevant))
    features = _enforce_size_limits(problem, features, ranking)

    kept_previous = False
    if previous is not None and (
        yield from _should_keep_previous(problem, evidence, search_result, features, previous)
    ):
        features, kept_previous = previous, True
    subset, feature_score = tuple(sorted(features)), None
    is_path_optimum = search_result.path and set(features) == set(search_result.columns)
    if search_result.evidence and not spec.fitness and not is_path_optimum:
        feature_score = yield from run_step(ScoreColumns(subset, evidence.terms))

    contributions, overlaps, terms = {}, Overlaps({}, {}), filter_terms(evidence.terms, features)
    if confirmed and 0 < len(subset) <= MAX_MEASURED_FEATURES:
        unselected = tuple(sorted(set(evidence.eligible) - set(subset)))
        candidates = tuple(
            j for j in evidence.ranking[:MAX_SUBSTITUTE_CANDIDATES] if j not in subset
        )
        contributions = yield from run_step(MeasureContributions(subset, evidence.terms))
        overlaps = yield from run_step(FindOverlaps(subset, evidence.terms, unselected, candidates))
        if len(subset) > 1:
            pairs = yield from run_step(TestPairs(subset, terms))
            terms = tuple(dict.fromkeys([*terms, *pairs]))
    score = feature_score or (search_result.path.best.score if search_result.path else None)
    dependence, warnings = dict[str, Any](), list[str]()
    if not spec.effective_cv:  # otherwise the user's folds say whether entities are new
        dependence, warnings = yield from compare_entity_scores(
            problem, subset, evidence.terms, score
        )
    if score and (full_score := search_result.all_columns):
        warnings += yield from describe_shortfall(
            problem, subset, evidence.terms, score, full_score.apply_tolerance(spec.tolerance)
        )
    fitness, frequencies = None, {}
    if (spec.fitness or not search_result.evidence) and search_result.score is not None:
        (fitness,) = yield [problem.get_subset(subset)]
    if confirmed and evidence.complete:
        resamples = search_result.path and search_result.path.resamples
        resamples = resamples or (yield from rank_resamples(problem, evidence))
        frequencies = compute_frequencies(problem, resamples, len(problem.get_subset(subset)))
    eligible, selected = {*problem.expand_bundles(evidence.eligible), *problem.forced}, set(subset)
    order = sorted(ranking, key=lambda j: (j not in selected, j in selected and j not in eligible))
    return Findings(
        search_result=search_result,
        evidence=evidence,
        confirmed=confirmed,
        features=order[: len(subset)],
        ranking=order,
        frequencies=frequencies,
        fitness=fitness,
        feature_score=feature_score,
        kept_previous=kept_previous,
        contributions=contributions,
        overlaps=overlaps,
        dependence=dependence,
        warnings=warnings,
        interactions=terms,
    )


def _enforce_size_limits(problem: Problem, features: Sequence[int], ranking: Subset) -> Subset:
    """Truncate `features`, or pad them from the ranking, to a size in `problem.sizes`."""

    def get_items(columns: Sequence[int]) -> list[int]:
        item_indices = problem.item_indices
        return list(dict.fromkeys(item_indices[j] for j in columns if j in item_indices))

    size = min(max(len(get_items(features)), problem.sizes[0]), problem.sizes[-1])
    items = get_items([*features, *ranking])[:size]
    return tuple(problem.get_columns(tuple(sorted(items))))


def _should_keep_previous(
    problem: Problem,
    evidence: Evidence,
    search_result: SearchResult,
    features: Subset,
    previous: Subset,
) -> Plan[bool]:
    """Whether all of `previous` still have evidence, and `features` are not significantly better.

    The comparison is a one-sided paired z-test at `confirm.alpha`.
    """
    items = problem.get_subset(previous)
    if len(items) not in problem.sizes or sorted(previous) != list(problem.get_columns(items)):
        return False
    needs_proof = problem.spec.goal != "minimal" or not search_result.evidence
    supported = set(problem.expand_bundles(evidence.proven if needs_proof else evidence.eligible))
    supported = (supported - search_result.drifted.keys()) | set(features)
    if set(previous) == set(features) or not supported.issuperset(previous):
        return False
    new_score, previous_score = yield from run_steps(
        [ScoreColumns(tuple(sorted(columns)), evidence.terms) for columns in (features, previous)]
    )
    gain, error = new_score.compute_gain(previous_score)
    return gain <= NormalDist().inv_cdf(1 - problem.spec.confirm.alpha) * error
