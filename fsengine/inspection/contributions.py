"""Each selected feature's contribution, overall and per period, and its possible substitutes."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from fsengine.execution.steps import Step, Subset, Terms
from fsengine.execution.threads import parallel_map
from fsengine.inspection.importance import PermutationImportance
from fsengine.kernels.arrays import Array
from fsengine.model_selection.crossfit import CrossValidator
from fsengine.preprocessing.binned_features import COARSE_BINS, BinnedFeatures
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import DECISIVE_Z_SCORE, MIN_REDUNDANCY_R2, MIN_RESTORED_FRACTION

MAX_SUBSTITUTES = 5  # candidates evaluated per feature, the most similar first
MAX_PSI = 0.25  # population stability index: credit scoring's threshold for a large shift
type Estimate = tuple[float, float]  # a fraction of the null model's loss, and its standard error


class Drift(StrEnum):
    """Why a feature increases the loss in the latest period. The value is shown to users."""

    SIGN_CHANGE = "changed its sign"
    DECAY = "stopped working"


@dataclass(frozen=True)
class Contribution:
    overall: Estimate
    periods: list[Estimate]  # one per fold with a time column, otherwise empty
    drift: Drift | None
    is_shifted: bool


@dataclass(frozen=True)
class MeasureContributions(Step[dict[int, Contribution]]):
    tag = "measure-contributions"
    columns: Subset
    terms: Terms

    def run(self, problem: Problem) -> dict[int, Contribution]:
        importance = _make_importance(problem, self.columns, self.terms)
        validator = importance.validator
        # A subset can fall back on the null model, so no feature contributes more than its skill.
        max_gain = max(validator.compute_skill(importance.fit), 0)
        periods = [] if problem.table.time is None else [*filter(len, importance.fold_indices)]

        def measure_contribution(j: int) -> Contribution:
            change = importance.compute_prediction_change(j)
            losses = importance.compute_loss_increase(change)
            gain, error = validator.estimate_gain(losses, importance.indices)
            by_period, drift = [validator.estimate_gain(losses, p) for p in periods], None
            if periods and _is_negative(*by_period[-1]):
                agreement = importance.compute_sign_agreement(change)
                is_flipped = _is_negative(*validator.estimate_gain(agreement, periods[-1]))
                drift = Drift.SIGN_CHANGE if is_flipped else Drift.DECAY
            is_shifted = bool(periods) and _is_shifted(
                validator.sample.binned, j, validator.held_out[periods[-1]]
            )
            return Contribution((min(gain, max_gain), error), by_period, drift, is_shifted)

        contributions = parallel_map(measure_contribution, self.columns)
        return dict(zip(self.columns, contributions, strict=True))


@dataclass(frozen=True)
class Overlaps:
    substitutes: dict[int, list[int]]  # by selected feature
    explained: dict[int, tuple[int, float]]  # by other column: the most similar feature, and R²


@dataclass(frozen=True)
class FindOverlaps(Step[Overlaps]):
    tag = "find-stand-ins"
    features: Subset
    terms: Terms
    unselected: Subset  # significant columns that are not in `features`
    candidates: Subset  # possible substitutes

    def run(self, problem: Problem) -> Overlaps:
        features, candidates = self.features, np.array(self.candidates, int)
        importance = _make_importance(problem, features, self.terms)
        binned = importance.sample.binned

        def estimate_loss(j: int, substitute: int | None = None) -> float:
            change = importance.compute_prediction_change(j, substitute)
            return importance.compute_expected_loss(change)

        def find_substitutes(j: int) -> list[int]:
            similarity = binned.compute_similarity(j, candidates.tolist())
            nearest = np.argsort(-similarity, kind="stable")[:MAX_SUBSTITUTES]
            nearest = nearest[similarity[nearest] >= MIN_RESTORED_FRACTION - 0.1]
            if not len(nearest):
                return []
            max_loss = (1 - MIN_RESTORED_FRACTION) * estimate_loss(j)
            return [k for k in candidates[nearest].tolist() if estimate_loss(j, k) < max_loss]

        substitutes = dict(zip(features, parallel_map(find_substitutes, features), strict=True))
        explained = {}
        for k in {*self.unselected, *(k for columns in substitutes.values() for k in columns)}:
            similarity = binned.compute_similarity(k, features)
            if similarity.max() >= MIN_REDUNDANCY_R2:
                explained[k] = features[int(similarity.argmax())], float(similarity.max())
        return Overlaps(substitutes, explained)


def _make_importance(problem: Problem, columns: Subset, terms: Terms) -> PermutationImportance:
    validator = problem.get_cached(CrossValidator)
    fit = validator.fit(columns, terms)
    return PermutationImportance(validator, fit)


def _is_negative(mean: float, error: float) -> bool:
    return mean < -DECISIVE_Z_SCORE * error


def _is_shifted(binned: BinnedFeatures, j: int, latest_rows: Array) -> bool:
    """Whether the PSI of column `j`, between `latest_rows` and all earlier rows, exceeds MAX_PSI
    by more than sampling noise."""
    codes = binned.get_level_map(COARSE_BINS)[j].take(binned.codes[j])
    samples = codes[latest_rows], codes[: latest_rows.min()]
    latest, earlier = (
        (np.bincount(s, minlength=int(codes.max()) + 1) + 0.5) / (len(s) + 0.5) for s in samples
    )
    psi = (latest - earlier) @ np.log(latest / earlier)
    null_psi = len(latest) * sum(1 / max(len(s), 1) for s in samples)
    return bool(psi > MAX_PSI + DECISIVE_Z_SCORE * null_psi)
