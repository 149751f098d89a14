"""Progress reports, and the estimate of a search's remaining time."""

from dataclasses import dataclass
from typing import Any

from fsengine.execution.loop import Loop
from fsengine.execution.steps import get_item_tag
from fsengine.spec.sections import Budget

# Estimating the remaining time needs MIN_TIMED_SUBSETS, and either of the other two minimums.
MIN_TIMED_SUBSETS = 30
MIN_COMPLETED_FRACTION = 0.2
MIN_ELAPSED_SECONDS = 60


@dataclass(frozen=True)
class Progress:
    """The state of a run, as passed to a `progress` callback.

    Attributes
    ----------
    stage : str
        The current stage, as the progress line names it.
    evaluations : int
        The number of completed subsets and steps, including those replayed from checkpoints.
    best_score : float or None
        The best score so far; None before the first.
    best_features : list
        The columns that have that score.
    fraction : float
        A rough estimate of the completed fraction, from 0 to 1.
    seconds_left : float or None
        The search's remaining time. None until the estimate is reliable, and always for `auto`.
    """

    stage: str
    evaluations: int
    best_score: float | None
    best_features: list[Any]
    fraction: float
    seconds_left: float | None


def estimate_progress(
    loop: Loop, budget: Budget, expected_count: float, elapsed: float
) -> tuple[float, float | None]:
    """Return a run's completed fraction and its search's remaining seconds.

    The seconds are None on too few timings, for steps, whose costs differ a hundredfold, and once
    the search has exceeded `expected_count` evaluations.
    """
    done_count, seconds_left = loop.computed_count + loop.replayed_count, None
    expected_count = min(expected_count, budget.evaluations or expected_count)
    item = next(iter(loop.pending), None)
    latest_cost = loop.seconds_per_item.get(get_item_tag(item)) if isinstance(item, tuple) else None
    is_reliable = loop.computed_count >= MIN_TIMED_SUBSETS and (
        done_count > MIN_COMPLETED_FRACTION * expected_count or elapsed > MIN_ELAPSED_SECONDS
    )
    if latest_cost is not None and is_reliable and done_count < expected_count:
        # Both overestimate: the mean includes JIT compilation, and the latest ignores parallelism.
        cost = min(elapsed / loop.computed_count, latest_cost)
        seconds_left = (expected_count - done_count) * cost
        if budget.seconds:
            seconds_left = max(0, min(seconds_left, budget.seconds - elapsed))
    work_fraction = done_count / max(expected_count, done_count + len(loop.pending), 1)
    time_fraction = elapsed / budget.seconds if budget.seconds else 0
    return 0.9 * min(max(work_fraction, time_fraction), 1), seconds_left
