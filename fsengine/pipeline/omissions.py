"""Reconsider the columns that the default method omitted, by their held-out gain.

The tests compare entities with each other, so they cannot support the key that identifies them. And
a list that scores clearly below all columns has missed something, whatever the cause.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_ndtr

from fsengine.auto.path import PathPoint, SelectionPath
from fsengine.auto.steps import Score, ScoreColumns
from fsengine.execution.steps import Plan, Step, Subset, Terms, run_step, run_steps
from fsengine.inference.evidence import Evidence, EvidenceKind
from fsengine.model_selection.crossfit import CrossValidator
from fsengine.model_selection.dependence import COORDINATE_ROLES
from fsengine.model_selection.splitters import get_periods
from fsengine.model_selection.user_folds import get_user_folds
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import (
    DECISIVE_Z_SCORE,
    MAX_RECONSIDERED_COLUMNS,
    MAX_SHORTFALL,
    MIN_Z_SCORE,
    TOLERANCE,
)

MAX_NAMED_COLUMNS = 5  # in the warning

type Outcome = tuple[SelectionPath, Evidence]


@dataclass(frozen=True)
class RankOmittedColumns(Step[list[int]]):
    """The omitted columns that significantly explain what all columns predict and `columns` do
    not, the strongest first."""

    tag = "rank-omitted-columns"
    columns: Subset
    terms: Terms

    def run(self, problem: Problem) -> list[int]:
        validator, all_columns = (
            problem.get_cached(CrossValidator),
            range(problem.table.column_count),
        )
        full, partial = (
            validator.fit(each, self.terms).raw for each in (all_columns, self.columns)
        )
        difference = full - partial - (full - partial).mean(axis=0)
        variance, z_scores = max((difference**2).sum(axis=1).mean(), 1e-300), {}
        for j in sorted(set(all_columns) - set(self.columns)):
            codes = validator.sample.binned.codes[j, validator.held_out]
            counts = np.bincount(codes)
            squares = sum(np.bincount(codes, output) ** 2 for output in difference.T)
            chi_square = np.sum(squares / np.maximum(counts, 1)) / variance
            dof = max(int(np.count_nonzero(counts)) - 1, 1)
            z_scores[j] = (chi_square - dof) / math.sqrt(2 * dof)
        ranked = sorted(z_scores, key=lambda j: -z_scores[j])
        return [j for j in ranked if z_scores[j] > MIN_Z_SCORE] or ranked


def admit_keys(
    problem: Problem, evidence: Evidence, path: SelectionPath, among: Subset | None
) -> Plan[Outcome]:
    """Add the entity's key, or the spatial coordinates, where they improve the chosen list.

    They are added after the path and not ranked in it, or they would displace the causes that
    they memorize, which are all that can predict a new entity.
    """
    table = problem.table
    coordinates = [
        table.role_labels[role] for role in COORDINATE_ROLES if role in table.role_labels
    ]
    labels = (*table.key_labels, *coordinates)
    keys = [j for j, label in enumerate(table.labels) if label in labels]
    keys = [j for j in keys if j not in path.best.columns and (among is None or j in among)]
    if not keys:
        return path, evidence
    options = [[j] for j in keys] + [keys] * (len(keys) > 1)
    scores = yield from run_steps(
        [_score_with(problem, evidence, path.best, each) for each in options]
    )
    best = max(scores, key=lambda score: score.merit)
    index = next(k for k, score in enumerate(scores) if not _is_better(best, score))
    if not _is_better(scores[index], path.best.score):
        return path, evidence
    return (yield from _add_columns(problem, evidence, path, options[index], scores[index]))


def recover_shortfall(
    problem: Problem, evidence: Evidence, path: SelectionPath, among: Collection[int], full: Score
) -> Plan[Outcome]:
    """While the list is clearly below `full`, the score of all columns, add the responsible ones.

    One without evidence needs a gain that is significant for the number of columns. On a series,
    or on known entities, an unrelated column can gain too, so there it is not added. Nor is it for
    a winsorized target, whose mean a column can change through the spread alone.
    """
    if not _has_shortfall(problem, path.best.columns, path.best.score, full):
        return path, evidence
    table = problem.table
    is_gain_evidence = get_periods(table) is None and not table.key_labels
    is_gain_evidence &= not any(single.target_limits for single in table.split_by_target())
    if (group := table.group) is not None:  # the folds of `cv` may validate on known entities
        folds = get_user_folds(table)
        is_gain_evidence &= not any(
            np.isin(group[valid], group[train]).any() for train, valid in folds
        )
    supported = _get_supported_columns(problem, evidence)
    max_log_p = math.log(problem.spec.confirm.alpha / table.column_count)
    ranked = yield from run_step(RankOmittedColumns(path.best.columns, evidence.terms))
    allowed = [j for j in ranked if j in among and (is_gain_evidence or j in supported)]
    for j in allowed[:MAX_RECONSIDERED_COLUMNS]:
        score = yield from run_step(_score_with(problem, evidence, path.best, [j]))
        is_significant = j in supported or _compute_log_p(score, path.best.score) < max_log_p
        if is_significant and _is_better(score, path.best.score):
            path, evidence = yield from _add_columns(problem, evidence, path, [j], score)
            if not _has_shortfall(problem, path.best.columns, path.best.score, full):
                break
    return path, evidence


def describe_shortfall(
    problem: Problem, columns: Subset, terms: Terms, score: Score, full: Score
) -> Plan[list[str]]:
    """A warning if the `score` of `columns` is clearly below `full`, the score of all columns."""
    if not _has_shortfall(problem, columns, score, full):
        return []
    ranked = yield from run_step(RankOmittedColumns(columns, terms))
    names = ", ".join(repr(problem.table.labels[j]) for j in ranked[:MAX_NAMED_COLUMNS])
    if len(ranked) > MAX_NAMED_COLUMNS:
        names += f" and {len(ranked) - MAX_NAMED_COLUMNS:,} more"
    advice = "columns.together keeps weak columns as one, and columns.force keeps any"
    if get_periods(problem.table) is not None or problem.table.group is not None:
        advice = "on dependent rows an unrelated column can do that too; columns.force keeps any"
    return [
        f"Held-out skill is {score.skill:.2f} for the list and {full.skill:.2f} for all columns. "
        f"The difference comes from {names}: {advice}."
    ]


def _get_supported_columns(problem: Problem, evidence: Evidence) -> Subset:
    return evidence.eligible if problem.spec.goal == "minimal" else evidence.proven


def _has_shortfall(problem: Problem, columns: Subset, score: Score, full: Score) -> bool:
    if len(problem.get_subset(columns)) >= problem.sizes[-1]:  # the user limited the size
        return False
    gain, error = full.compute_gain(score)
    return full.skill > TOLERANCE and gain > max(
        DECISIVE_Z_SCORE * error, MAX_SHORTFALL * full.skill
    )


def _is_better(score: Score, other: Score) -> bool:
    """Whether the gain is significant and exceeds what the size rule lets a shorter list lose."""
    gain, error = score.compute_gain(other)
    return gain > max(MIN_Z_SCORE * error, TOLERANCE * min(abs(score.skill), 1 - score.skill))


def _compute_log_p(score: Score, other: Score) -> float:
    gain, error = score.compute_gain(other)
    return float(log_ndtr(-gain / max(error, 1e-12)))


def _score_with(
    problem: Problem, evidence: Evidence, point: PathPoint, added: Sequence[int]
) -> ScoreColumns:
    columns = problem.expand_bundles([*point.columns, *added])
    return ScoreColumns(tuple(sorted(columns)), evidence.terms)


def _add_columns(
    problem: Problem, evidence: Evidence, path: SelectionPath, added: list[int], score: Score
) -> Plan[Outcome]:
    """Add the columns to every point of `path`, with the paired test of `score` as evidence."""
    log_p, tests = _compute_log_p(score, path.best.score), list(evidence.columns)
    for j in set(added) - set(_get_supported_columns(problem, evidence)):
        kind = EvidenceKind.CONDITIONAL
        tests[j] = replace(
            tests[j], log_p=log_p, q_value=math.exp(log_p), proven=True, test_kind=kind
        )
    supported = [j for j in path.best.columns if j in evidence.eligible]
    evidence = replace(
        evidence, columns=tests, eligible=tuple(sorted({*evidence.eligible, *added}))
    )

    size = len(problem.get_subset([*supported, *added]))
    size = min(max(size, problem.sizes[0]), problem.sizes[-1])
    steps = [_score_with(problem, evidence, point, added) for point in path.points.values()]
    scores, points = (yield from run_steps(steps)), dict(path.points)
    for step, point, new in zip(steps, path.points.values(), scores, strict=True):
        optimism, columns = point.score.optimism, step.columns or ()
        new = replace(new, skill=new.skill - optimism, optimism=optimism)
        k = len(problem.get_subset(columns))
        if k not in points or new.merit > points[k].score.merit or size <= k < problem.sizes[-1]:
            points[k] = PathPoint(columns, new)
    size = min((k for k in points if size <= k <= problem.sizes[-1]), default=path.size)
    ranking = tuple(dict.fromkeys([*problem.forced, *points[size].columns, *added, *path.ranking]))
    return replace(path, points=dict(sorted(points.items())), size=size, ranking=ranking), evidence
