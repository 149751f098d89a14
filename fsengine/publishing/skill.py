"""Compare the skill of two selections, on the best scale that both have."""

import math
from collections.abc import Collection
from enum import Enum, auto
from typing import Any, NamedTuple

from fsengine.result.selection import Selection
from fsengine.result.tradeoff import get_baseline
from fsengine.result.verdicts import Verdict, VerdictRow


class _Scale(Enum):
    """The measures of skill, most reliable first. Values on different scales are not comparable."""

    HELD_OUT = auto()
    CONTRIBUTIONS = auto()  # their sum, which counts an interaction once for each member
    FITNESS = auto()


class _Estimate(NamedTuple):
    value: float
    error: float


class SkillComparison(NamedTuple):
    expected: _Estimate
    actual: _Estimate

    def is_below(self, fraction: float, min_z_score: float) -> bool:
        """A one-sided z-test of whether `actual` is under `fraction` of `expected`."""
        error = math.hypot(fraction * self.expected.error, self.actual.error)
        return fraction * self.expected.value - self.actual.value > min_z_score * error

    def without_skill(self) -> SkillComparison:
        """The comparison if the new selection had no skill, at the same standard error."""
        return self._replace(actual=self.actual._replace(value=0.0))


def get_selected_rows(selection: Selection) -> list[VerdictRow]:
    """The features' rows, without those that only pad the selection to its size."""
    return [row for row in selection.verdicts if row["verdict"] == Verdict.SELECTED]


def compare_skill(
    new: Selection, old: Selection, excluded: Collection[Any], is_same_fitness: bool
) -> SkillComparison | None:
    """Compare `new` with what `old` achieves without its `excluded` features."""
    new_skills, old_skills = _estimate_skills(new), _estimate_skills(old)
    if not is_same_fitness:
        old_skills.pop(_Scale.FITNESS, None)
    scale = next((scale for scale in _Scale if scale in new_skills and scale in old_skills), None)
    if scale is None:
        return None
    after, before = new_skills[scale], old_skills[scale]
    # An empty selection has error 0, although its rows were as noisy as the old one's.
    scaled_error = before.error * math.sqrt(max(1, old.rows["used"] / new.rows["used"]))
    expected = before._replace(value=before.value * _get_retained_fraction(old, excluded))
    return SkillComparison(expected, after._replace(error=max(scaled_error, after.error)))


def _get_retained_fraction(selection: Selection, excluded: Collection[Any]) -> float:
    """A lower bound on the fraction of the skill that remains without the `excluded` features."""
    if not excluded:
        return 1.0
    baseline = get_baseline(selection)
    if (
        selection.score_all_columns is None
        or selection.score is None
        or selection.score <= baseline
    ):
        return 0.0  # only the default's path holds skills
    rows = [row for row in selection.sizes if set(row["features"]).isdisjoint(excluded)]
    return min(
        1.0, max([0.0, *(row["score"] - baseline for row in rows)]) / (selection.score - baseline)
    )


def _estimate_skills(selection: Selection) -> dict[_Scale, _Estimate]:
    """The features' gain over the empty subset, on each scale that the selection has."""
    if not get_selected_rows(selection):
        return dict.fromkeys(_Scale, _Estimate(0.0, 0.0))
    path = {row["size"]: row for row in selection.sizes}
    measured = [row for row in selection.verdicts if "contribution" in row]
    contribution_error = math.hypot(*(row["error"] for row in measured))
    error = path.get(len(selection.features), {}).get("error")
    if not error and selection.spec["search"]["kind"] == "auto":
        # A goal, a budget or `keep_previous` can give a size that the path did not score. The
        # contributions' error is about as large as the missing one.
        error = contribution_error
    skills = {}
    if selection.score is not None and "fitness" not in selection.spec and error:
        skills[_Scale.HELD_OUT] = _Estimate(selection.score - get_baseline(selection), error)
    # A named fitness has an arbitrary scale and no error; contributions are fractions of the loss.
    if measured:
        total = sum(row["contribution"] for row in measured)
        skills[_Scale.CONTRIBUTIONS] = _Estimate(total, contribution_error)
    if selection.score is not None and 0 in path and not selection.confirmed:
        skills[_Scale.FITNESS] = _Estimate(selection.score - path[0]["score"], 0.0)
    return skills
