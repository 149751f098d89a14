"""The last stage: convert Findings, indexed by column, to a Selection, keyed by label."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

from fsengine.auto.path import PathPoint
from fsengine.auto.steps import Score
from fsengine.auto.user_metric import MetricValidator, get_reported_score
from fsengine.execution.loop import Loop, StopReason
from fsengine.inspection.target_limits import count_winsorized_rows
from fsengine.model_selection.crossfit import CrossValidator
from fsengine.pipeline.confirm import Findings
from fsengine.pipeline.verdicts import assign_verdicts
from fsengine.preprocessing.ingest import Dataset
from fsengine.preprocessing.problem import Problem
from fsengine.publishing.changes import compute_changes
from fsengine.result.result import MEDIUM_EFFECT, History
from fsengine.result.selection import Selection

REPORTED_LIBRARIES = (
    "fsengine", "numpy", "pandas", "numba", "scipy", "scikit-learn", "lightgbm", "pyarrow"
)  # fmt: skip


def build_selection(
    dataset: Dataset,
    problem: Problem,
    findings: Findings,
    loop: Loop,
    *,
    score_name: str,
    assessment: dict[str, Any] | None,
    previous: Selection | None,
    key: str | None,
    seconds: float,
) -> Selection:
    table, labels = problem.table, problem.table.labels
    search_result, evidence = findings.search_result, findings.evidence
    features = [labels[j] for j in findings.features]
    subsets = [problem.get_columns(subset) for subset in loop.history]
    history = History(labels, subsets, list(loop.history.values()))
    notes = [*dataset.dependence["notes"], *findings.dependence.get("notes", [])]
    return Selection(
        features=features,
        kinds=[str(table.kinds[j]) for j in findings.features],
        searched=sorted((labels[j] for j in search_result.columns), key=str),
        confirmed=findings.confirmed,
        score_name=score_name,
        **_get_score_fields(problem, findings, history),
        assessment=assessment,
        ranking=[labels[j] for j in findings.ranking],
        scored=history,
        verdicts=assign_verdicts(dataset, problem, findings),
        periods=[
            {"column": labels[j], "period": period, "contribution": gain, "error": error}
            for j in findings.features
            if j in findings.contributions
            for period, (gain, error) in enumerate(findings.contributions[j].periods, 1)
        ],
        interactions=[sorted((labels[j] for j in term), key=str) for term in findings.interactions],
        coverage=evidence.coverage if search_result.evidence else [],
        weakest_effect=evidence.min_detectable_effect,
        warnings=[*dataset.warnings, *findings.warnings, *_get_search_warnings(findings, loop)],
        changes=compute_changes(previous, features, findings.kept_previous) if previous else None,
        target=dataset.target,
        task=table.task,
        rows=dataset.row_counts | count_winsorized_rows(table),
        dependence=dataset.dependence | findings.dependence | {"notes": notes},
        source=dataset.source,
        stopped_by=loop.stopped_by.value,
        evaluations={"computed": loop.computed_count, "reused": loop.replayed_count},
        spec=problem.spec.plain(),
        fingerprint=dataset.table.fingerprint,
        key=key,
        versions=_get_library_versions(),
        started=dataset.started.isoformat(timespec="milliseconds"),
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        seconds=round(seconds, 3),
        values=dataset.table.select_columns([dataset.table.column_indices[k] for k in features]),
    )


def _get_search_warnings(findings: Findings, loop: Loop) -> list[str]:
    warnings = []
    if loop.stopped_by != StopReason.CONVERGENCE:
        warnings.append(
            f"The budget of {loop.stopped_by} ended the search; a larger one may find more."
        )
    min_effect = findings.evidence.min_detectable_effect or 0
    if not findings.features and findings.evidence.complete and min_effect > MEDIUM_EFFECT:
        warnings.append(
            "The table is too small to tell: it would likely show only a column whose correlation "
            f"with the target is {min_effect:.2f} or more."
        )
    return warnings


def _get_score_fields(problem: Problem, findings: Findings, history: History) -> dict[str, Any]:
    """The fields of `Selection` that depend on whether the search cross-validated a path.

    `result.tradeoff.is_honest` recovers the case from the stored fields, and must agree.
    """
    search_result, feature_score = findings.search_result, findings.feature_score
    path, all_columns = search_result.path, search_result.all_columns
    if feature_score:
        note = "optimistic: the list was chosen on the rows that score it"
    elif path:
        note = "honest: corrected by repeating the selection inside each fold"
    else:
        note = "optimistic: the search maximised it"
    labels, ranks = problem.table.labels, {j: rank for rank, j in enumerate(findings.ranking)}

    def make_row(columns: Sequence[int], score: float, **fields: float | None) -> dict[str, Any]:
        features = [labels[j] for j in sorted(columns, key=ranks.__getitem__)]
        return {"size": len(columns), "score": score, **fields, "features": features}

    def merge_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """One row for each size. The returned list comes last, and so is its size's row."""
        by_size = {row["size"]: row for row in rows}
        return [by_size[size] for size in sorted(by_size)]

    if not (path and all_columns):
        rows = history.get_best_by_size()
        skill = get_reported_score(problem, feature_score.skill) if feature_score else None
        if (own_score := skill if feature_score else findings.fitness) is not None:
            rows.append(make_row(findings.features, own_score, error=None))
        return {
            "score": skill if feature_score else search_result.score,
            "score_note": note,
            "sizes": merge_rows(rows),
            "score_all_columns": None,
            "metric": None,
        }
    validator = problem.get_cached(MetricValidator) if problem.spec.has_user_metric else None

    def convert_score(score: Score) -> Score:
        if not validator:
            return score
        value = validator.convert_skill(score.skill)
        return replace(score, skill=value, metric=value, error=score.error * validator.scale)

    score, all_columns = convert_score(feature_score or path.best.score), convert_score(all_columns)
    points = [PathPoint(p.columns, convert_score(p.score)) for p in path.points.values()]
    points.append(PathPoint(tuple(findings.features), score))
    sizes = merge_rows(
        [
            make_row(p.columns, p.score.skill, error=p.score.error, metric=p.score.metric)
            for p in points
        ]
    )
    metric: dict[str, Any] = {"name": str(problem.get_cached(CrossValidator).loss.metric)}
    if validator:
        metric = {"name": validator.fitness.scorer.metric_name, "baseline": validator.baseline}
    return {
        "score": score.skill,
        "score_note": note,
        "sizes": sizes,
        "score_all_columns": all_columns.skill,
        "metric": metric | {"selected": score.metric, "all_columns": all_columns.metric},
    }


@cache
def _get_library_versions() -> dict[str, str]:
    return {name: version(name) for name in REPORTED_LIBRARIES}
