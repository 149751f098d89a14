"""Score against subset size, derived from a result's stored fields for the reports to display."""

from typing import Any, NamedTuple

from fsengine.result.result import Result
lazy from fsengine.models.metrics import Metric

Z_95 = 1.96  # the half-width of a 95% interval, in standard errors
MIN_SKILL = 0.01  # a percentage of a lower skill is meaningless
MILESTONE_PERCENTS = (90, 95, 99)  # of the skill of all columns
MAX_VALID_SCORE = 1e299  # in magnitude: a subset that cannot be scored gets WORST_SCORE


class Point(NamedTuple):
    size: int
    value: float
    error: float | None
    features: list[Any]
    is_selected: bool

    @property
    def margin(self) -> float:
        """The half-width of the 95% interval of `value`, or 0 if it has no error."""
        return Z_95 * (self.error or 0)


class SizeTradeoff(NamedTuple):
    """The selection path in the familiar metric if there is one, and otherwise in the score."""

    name: str  # of the points' values
    points: list[Point]
    all_columns: float | None

    @property
    def selected_point(self) -> Point | None:
        return next((point for point in self.points if point.is_selected), None)


def is_honest(result: Result) -> bool:
    """Whether `score` was computed on rows that had no part in choosing the features.

    Only the default's cross-validated path is, and only while the features are its optimum.
    """
    return result.score_all_columns is not None and set(result.features) == set(result.searched)


def get_size_tradeoff(result: Result) -> SizeTradeoff:
    rows = [row for row in result.sizes if abs(row["score"]) < MAX_VALID_SCORE]
    if result.features and len(rows) > 2:  # the empty subset's score would compress the y axis
        rows = [row for row in rows if row["size"]]
    name, key, all_columns = result.score_name, "score", result.score_all_columns
    if result.metric and all(row.get("metric") is not None for row in rows):
        name, key = f"held-out {result.metric['name']}", "metric"
        all_columns = result.metric["all_columns"]
    # The stored errors are the score's, so they apply only to a metric that equals it, as R² does.
    has_errors = all(abs(row[key] - row["score"]) <= 0.1 * (row["error"] or 0) for row in rows)
    points = []
    for row in rows:
        is_selected = set(row["features"]) == set(result.features)
        features = result.features if is_selected else row["features"]
        error = row["error"] if has_errors else None
        points.append(Point(row["size"], row[key], error, features, is_selected))
    return SizeTradeoff(name if is_honest(result) else f"{name} (optimistic)", points, all_columns)


def get_baseline(result: Result) -> float:
    """The score of a constant prediction: 0 for skill, and stored for the user's own metric."""
    return float((result.metric or {}).get("baseline", 0))


def get_percent_retained(result: Result, score: float | None, metric: float | None) -> int | None:
    """The skill of a subset with `score` and `metric`, in percent of the skill of all columns.

    R² is itself a skill and is the number displayed, so it is used where it is the metric: with a
    time column, its baseline differs from the score's.
    """
    all_columns = result.score_all_columns
    if result.metric and result.metric["name"] == Metric.R2:
        score, all_columns = metric, result.metric["all_columns"]
    if score is None or all_columns is None:
        return None
    baseline = get_baseline(result)
    score, all_columns = score - baseline, all_columns - baseline
    # A negative baseline is an error, which is in the target's units.
    is_loss = baseline < 0 and result.metric is not None and result.metric["name"] != Metric.R2
    if all_columns < MIN_SKILL * (-baseline if is_loss else 1) or score < 0:
        return None
    return round(100 * score / all_columns)


def find_milestones(result: Result) -> dict[int, int]:
    """The percent retained at each size, below the selected one, that first passes a milestone."""
    percents: dict[int, int] = {}
    for row in result.sizes:
        percent = get_percent_retained(result, row["score"], row.get("metric")) or 0
        previous = max(percents.values(), default=0)
        is_milestone = any(previous < milestone <= percent for milestone in MILESTONE_PERCENTS)
        if is_milestone and row["size"] < len(result.features):
            percents[row["size"]] = min(percent, 100)
    return percents


def get_running_best(result: Result) -> list[tuple[int, float]]:
    """(evaluation count, best score) at each improvement and at the end of the search."""
    history = result.scored
    steps = history.steps or range(len(history.scores))
    records: list[tuple[int, float]] = []
    for step, score in zip(steps, history.scores, strict=True):
        if abs(score) < MAX_VALID_SCORE and (not records or score > records[-1][1]):
            records.append((step + 1, score))
    return [*records, (steps[-1] + 1, records[-1][1])] if records else []
