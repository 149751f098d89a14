"""Rule induction by sequential covering: find the conjunction with the highest likelihood ratio for
an outcome, exclude the rows that it covers, and repeat. Rules are descriptive, not tested."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import combinations, islice, zip_longest
from typing import NamedTuple

import numpy as np
import pandas as pd

from fsengine.inspection.bands import Bands, make_bands, make_numeric_bands
from fsengine.inspection.effects import compute_shrunk_deviations
from fsengine.inspection.outcomes import Outcome, make_outcomes
from fsengine.kernels.arrays import Array, subsample_rows
from fsengine.preprocessing.table import Table

RULE_COLUMNS = ["rule", "outcome", "share", "usual", "rows", "lift"]
MAX_RULES = 6
MAX_FEATURES = 10
MAX_FEATURE_USES = 2  # per outcome, to diversify the rules
MAX_CONDITION_LEVELS = 4
MAX_LEVELS = 60  # the most frequent ones; rarer levels have too little support for a rule
BAND_COUNT = 8
MAX_SEARCH_ROWS = 20_000  # the reported statistics use all rows
MIN_GAIN = 7.0  # the log-likelihood ratio that the best of thousands of conditions gets by chance
MIN_RELATIVE_GAIN = 0.1  # an additional condition must also raise the gain by this fraction
EPSILON = 1e-100  # keeps logarithms finite

type Conditions = list[tuple[int, list[int]]]  # pairs of a feature and its allowed bands


class _RuleTarget(NamedTuple):
    """An outcome whose mean a rule should raise (`sign` 1) or lower (`sign` -1)."""

    name: str
    outcome: Outcome
    sign: int = 1


def find_rules(table: Table, target: object) -> pd.DataFrame:
    """Rules for the outcomes in round-robin order. `rows` is a rule's support; `share` and `usual`
    are the outcome's weighted mean in those rows and in all rows; `lift` is their ratio."""
    columns = range(min(table.column_count, MAX_FEATURES))
    features = [_pool_rare_levels(make_bands(table, j, BAND_COUNT)) for j in columns]
    sample = subsample_rows(np.arange(table.row_count), MAX_SEARCH_ROWS, 0)
    targets = [t for o in make_outcomes(table, target) for t in _make_rule_targets(table, o)]
    if table.class_count == 2 and table.positive_class:
        targets[:2] = targets[1::-1]  # the positive class first
    rounds = zip_longest(*(_iter_covering_rules(features, t, sample) for t in targets[:MAX_RULES]))
    rules = (rule for round_rules in rounds for rule in round_rules if rule)
    return pd.DataFrame(list(islice(rules, MAX_RULES)), columns=RULE_COLUMNS)


def _make_rule_targets(table: Table, outcome: Outcome) -> list[_RuleTarget]:
    """A class, a high and a low rate, or the top and bottom terciles of a numeric target."""
    if outcome.class_name is not None:
        return [_RuleTarget(outcome.name if table.extra_targets else outcome.class_name, outcome)]
    if table.exposure is not None or table.event is not None:
        return [_RuleTarget("high", outcome), _RuleTarget("low", outcome, -1)]
    terciles, targets = make_numeric_bands(outcome.name, outcome.values, 3), []
    if cuts := terciles.cuts:
        for name, limit, band in ("high", f"≥ {cuts[-1]}", len(cuts)), ("low", f"< {cuts[0]}", 0):
            predicate, values = f"{outcome.name} is {name} ({limit})", terciles.codes == band
            targets.append(_RuleTarget(name, Outcome(predicate, values, outcome.weight, True)))
    return targets


def _iter_covering_rules(
    features: list[Bands], target: _RuleTarget, sample: Array
) -> Iterator[tuple[object, ...]]:
    values, weight = target.outcome.values, target.outcome.get_weights()
    overall_mean = float(np.average(values, weights=weight))
    if overall_mean <= 0 or values[sample].min() == values[sample].max():
        return
    search, use_counts = _RuleSearch(features, target, sample, overall_mean), Counter[int]()
    reported: list[tuple[set[int], Array]] = []
    while conditions := search.find_best_rule(
        j for j in range(len(features)) if use_counts[j] < MAX_FEATURE_USES
    ):
        covered = np.logical_and.reduce([np.isin(features[j].codes, k) for j, k in conditions])
        search.exclude_rows(covered[sample])
        use_counts.update(columns := {j for j, _ in conditions})
        mean = float(np.average(values[covered], weights=weight[covered]))
        if target.sign * (mean - overall_mean) <= 0:  # it holds only on the rows not yet covered
            continue
        if any(_is_duplicate(columns, covered, *earlier) for earlier in reported):
            continue
        reported.append((columns, covered))
        support = int(covered.sum())
        antecedent = " and ".join(features[j].format_condition(k) for j, k in sorted(conditions))
        rule = f"{antecedent} → {_format_consequent(target.outcome, mean, overall_mean, support)}"
        yield rule, target.name, mean, overall_mean, support, mean / overall_mean


def _is_duplicate(columns: set[int], mask: Array, other: set[int], other_mask: Array) -> bool:
    """Whether two rules have nested column sets and share most rows of the smaller one."""
    is_nested = columns <= other or other <= columns
    return bool(is_nested and 2 * (mask & other_mask).sum() > min(mask.sum(), other_mask.sum()))


def _format_consequent(outcome: Outcome, mean: float, overall_mean: float, support: int) -> str:
    if outcome.is_proportion:
        rows = f"{support:,} rows{' by weight' * bool(np.ptp(outcome.get_weights()))}"
        percent, overall = _format_percent(mean), _format_percent(overall_mean)
        return f"{outcome.name}, {percent} of {rows} (usually {overall})"
    rate, overall = (f"{r:,.0f}" if r >= 100 else f"{r:.3g}" for r in (mean, overall_mean))
    return f"{outcome.name} is {rate} in {support:,} rows (usually {overall})"


def _format_percent(fraction: float) -> str:
    """Use enough digits never to round to 0% or 100%."""
    margin = min(fraction, 1 - fraction)
    digits = 0 if margin >= 0.05 or not margin else max(1, 1 - int(np.log10(100 * margin)))
    return f"{fraction:.{digits}%}"


class _RuleSearch:
    """The best rule of up to three conditions on the uncovered rows. Pairs are searched
    exhaustively, since a pure interaction has no marginal effect."""

    def __init__(
        self, features: list[Bands], target: _RuleTarget, sample: Array, overall_mean: float
    ) -> None:
        weight, values = target.outcome.get_weights()[sample], target.outcome.values[sample]
        if target.outcome.is_proportion:
            weight = weight * weight.sum() / (weight @ weight)  # sums to the effective sample size
        else:
            squares = np.sum((weight * (values - overall_mean)) ** 2)
            dispersion = squares / (overall_mean * weight.sum())
            weight = weight / dispersion
        self.statistics = np.array([np.ones(len(sample)), weight, weight * values])
        self.target, self.overall_mean = target, overall_mean
        self.min_support = min(20, max(len(sample) // 10, 5))
        self.codes = [bands.codes[sample] for bands in features]
        signed = Outcome(target.name, target.sign * values, weight)
        self.masks = [_make_condition_masks(f, f.codes[sample], signed) for f in features]

    def exclude_rows(self, mask: Array) -> None:
        self.statistics[:, mask] = 0

    def find_best_rule(self, columns: Iterable[int]) -> Conditions:
        columns = [j for j in columns if len(self.masks[j])]
        gain, rule = self._find_best_conditions(combinations(columns, 1), self.statistics)
        pair_gain, pair = self._find_best_conditions(combinations(columns, 2), self.statistics)
        if _is_improvement(pair_gain, gain) or gain < MIN_GAIN < pair_gain / 2:
            gain, rule = pair_gain, pair
            covered = np.prod([np.isin(self.codes[j], members) for j, members in pair], axis=0)
            unused = [(j,) for j in columns if j not in dict(pair)]
            triple_gain, third = self._find_best_conditions(unused, self.statistics * covered)
            if _is_improvement(triple_gain, gain):
                rule = pair + third
        return rule if gain > MIN_GAIN else []

    def _find_best_conditions(
        self, subsets: Iterable[tuple[int, ...]], statistics: Array
    ) -> tuple[float, Conditions]:
        best: tuple[float, Conditions] = 0.0, []
        for columns in subsets:
            masks = [self.masks[j] for j in columns]
            shape = [mask.shape[1] for mask in masks]
            cells = np.ravel_multi_index([self.codes[j] for j in columns], shape)
            totals = np.array([np.bincount(cells, s, int(np.prod(shape))) for s in statistics])
            totals = totals.reshape(3, *shape)
            for mask in masks:
                totals = np.tensordot(totals, mask, (1, 1))
            gains = self._compute_gain(*totals)
            if gains.max() > best[0]:
                argmax = zip(columns, np.unravel_index(gains.argmax(), gains.shape), strict=True)
                conditions = [(j, np.flatnonzero(self.masks[j][k]).tolist()) for j, k in argmax]
                best = float(gains.max()), conditions
        return best

    def _compute_gain(self, support: Array, weight: Array, weighted_sum: Array) -> Array:
        """The log-likelihood ratio against `overall_mean`: binomial, or Poisson for a rate."""
        mean = np.maximum(weighted_sum / np.maximum(weight, EPSILON), EPSILON)
        ratio = mean * np.log(mean / self.overall_mean)
        if self.target.outcome.is_proportion:
            ratio += (1 - mean) * np.log(np.maximum(1 - mean, EPSILON) / (1 - self.overall_mean))
        else:
            ratio -= mean - self.overall_mean
        has_expected_sign = self.target.sign * (mean - self.overall_mean) > 0
        return np.where(has_expected_sign & (support >= self.min_support), weight * ratio, 0)


def _is_improvement(new_gain: float, gain: float) -> bool:
    return new_gain > gain + max(MIN_GAIN, MIN_RELATIVE_GAIN * gain)


def _pool_rare_levels(bands: Bands) -> Bands:
    """Merge the levels beyond MAX_LEVELS into one band, which no condition uses."""
    if len(bands.names) <= MAX_LEVELS:
        return bands
    is_missing = bands.codes == len(bands.names)
    codes = np.where(is_missing, MAX_LEVELS + 1, np.minimum(bands.codes, MAX_LEVELS))
    return bands._replace(codes=codes, names=bands.names[: MAX_LEVELS + 1])


def _make_condition_masks(bands: Bands, codes: Array, outcome: Outcome) -> Array:
    """A 0/1 matrix of shape (conditions, bands). A condition is an interval, a level, the few
    levels with the highest `outcome`, or the missing values."""
    count = len(bands.names)
    if bands.cuts is None:
        deviations = compute_shrunk_deviations(codes, outcome)[: min(count, MAX_LEVELS)]
        ranked = np.argsort(-deviations, kind="stable").tolist()
        sets = [[k] for k in ranked] + [ranked[:n] for n in range(2, MAX_CONDITION_LEVELS + 1)]
    else:
        sets = [list(range(*bounds)) for bounds in combinations(range(count + 1), 2)]
        sets.sort(key=lambda s: s[0] > 0 and s[-1] < count - 1)  # one-sided intervals win ties
    sets = [s for s in sets if 0 < len(s) < count or bands.is_single_value == [True]]
    sets += [[count]] * bands.has_missing
    masks = np.zeros((len(sets), bands.code_count))
    for mask, members in zip(masks, sets, strict=True):
        mask[members] = 1
    return masks
