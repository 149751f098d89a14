"""Target statistics for the columns whose bins hide their effect: categories with many levels,
whole numbers that are codes, and dates with a calendar effect.

The default's tests and models read each such column as the estimated effect of its levels.
Models get it cross-fitted. That would double the null variance of a test, since two rows
would each enter the other's statistic, so tests get it from earlier blocks of rows only: a
martingale, like CatBoost's ordered statistics (Prokhorenkova et al., 2018).
"""

import math
from dataclasses import replace

import numpy as np
from scipy.special import ndtri
lazy from scipy.cluster.vq import kmeans, vq

from fsengine.execution.threads import locked_cached_property, parallel_map
from fsengine.kernels.arrays import Array, make_rng, subsample_rows
from fsengine.model_selection.encoding_folds import (
    MIN_CLUSTERS,
    iter_covering_folds,
    list_clusterings,
    make_ordered_folds,
)
from fsengine.model_selection.splitters import Fold
from fsengine.models.level_effects import analyze_variance, predict_effects, remove_effects
from fsengine.models.losses import make_loss
from fsengine.models.trees import compute_level_effects
from fsengine.preprocessing.binned_features import FINE_BINS
from fsengine.preprocessing.discretize import compute_explained_variance
from fsengine.preprocessing.factors import (
    Factor,
    Part,
    extract_part,
    list_calendar_parts,
    make_factor,
    make_periods,
    make_trend,
)
from fsengine.preprocessing.problem import Problem
from fsengine.preprocessing.table import ColumnKind, Table
from fsengine.spec.defaults import (
    ENCODING_ALPHA,
    MAX_DISTINCT_FRACTION,
    MIN_CODE_TREND_RATIO,
    MIN_CODE_VARIANCE,
)

MAX_SCREENED_ROWS = 100_000  # enough to show an effect of 2% of the variance over as many levels
# Covariates remove noise from the levels' means. Only the strongest columns matter for that.
MAX_COVARIATES, MIN_COVARIATE_R2 = 10, 0.02
SAMPLE_ROWS = 2000  # to choose covariates and centroids


class TargetEncoding:
    """One instance per problem: use `problem.get_cached(TargetEncoding)`."""

    def __init__(self, problem: Problem) -> None:
        self._table = problem.table
        self.parts = _find_parts(problem.table.training_table)  # of each encoded column

    @locked_cached_property
    def ordered_table(self) -> Table:
        """The training rows, for tests."""
        table = self._table.training_table
        if not self.parts:
            return table
        encoder = _Encoder(table)
        return _replace_columns(
            table, {j: encoder.encode_ordered(j, p) for j, p in self.parts.items()}
        )

    @locked_cached_property
    def cross_fitted_table(self) -> Table:
        """All rows, for models. A key is always encoded: it has no effect on other groups."""
        table = self._table
        keys = [table.column_indices[label] for label in table.key_labels]
        parts = {j: [part] for j in keys for part in _list_parts(table, j)[:1]}
        if not (parts := parts | self.parts):
            return table
        encoder, folds = _Encoder(table), list(iter_covering_folds(table))
        return _replace_columns(
            table, {j: encoder.encode_cross_fitted(j, p, folds) for j, p in parts.items()}
        )


def _replace_columns(table: Table, effects: dict[int, Array]) -> Table:
    """Several outputs' effects, such as those on classes, become a category of their clusters."""
    values, kinds = list(table.values), list(table.kinds)
    for j, matrix in effects.items():
        if matrix.shape[1] == 1:
            values[j], kinds[j] = matrix[:, 0], ColumnKind.STATISTIC
        else:
            values[j], kinds[j] = _quantize_vectors(matrix), ColumnKind.CATEGORY
    return replace(table, values=values, kinds=kinds)


def _quantize_vectors(vectors: Array) -> Array:
    """The k-means cluster of each row, as category codes by descending frequency."""
    sample = vectors[subsample_rows(np.arange(len(vectors)), SAMPLE_ROWS, 0)]
    distinct = np.unique(sample, axis=0)
    count = min(FINE_BINS, len(distinct), math.isqrt(len(vectors)))
    initial = make_rng(0, "centroids").choice(distinct, count, replace=False)
    clusters = vq(vectors, kmeans(sample, initial, thresh=1e-3)[0])[0]
    ranks = np.argsort(np.argsort(-np.bincount(clusters), kind="stable"))
    return np.asarray(ranks[clusters], np.float32)


def _find_parts(table: Table) -> dict[int, list[Part]]:
    """The parts of each column that have a significant effect which its bins would miss."""
    if table.row_count > MAX_SCREENED_ROWS:
        table = table.take_rows(subsample_rows(np.arange(table.row_count), MAX_SCREENED_ROWS, 0))
    candidates = {j: parts for j in range(table.column_count) if (parts := _list_parts(table, j))}
    if not candidates:
        return {}
    encoder = _Encoder(table)
    min_z_score = -ndtri(ENCODING_ALPHA / sum(map(len, candidates.values())))
    found = parallel_map(lambda j: encoder.test_parts(j, candidates[j], min_z_score), [*candidates])
    return {j: parts for j, parts in zip(candidates, found, strict=True) if parts}


def _list_parts(table: Table, j: int) -> list[Part]:
    values, kind = table.values[j], table.kinds[j]
    if kind == ColumnKind.DATE:
        return list_calendar_parts(values)
    if kind == ColumnKind.CATEGORY:
        return [Part.LEVELS] if np.fmax.reduce(values) >= FINE_BINS else []
    is_number = kind == ColumnKind.NUMBER and table.labels[j] not in table.level_names
    if not is_number or (values.dtype.kind == "f" and (values[:20] % 1 > 0).any()):
        return []  # the prefix rejects most measurements cheaply
    if float(np.fmax.reduce(values)) - float(np.fmin.reduce(values)) < FINE_BINS:
        return []
    distinct = np.unique(values)
    is_repeated = FINE_BINS < len(distinct) <= MAX_DISTINCT_FRACTION * len(values)
    return [Part.CODES] if is_repeated and not (distinct % 1 > 0).any() else []


class _Encoder:
    """Estimates effects on the null model's working responses, so it serves every loss."""

    def __init__(self, table: Table) -> None:
        self.table, loss = table, make_loss(table)
        weight = np.ones(table.row_count) if table.weight is None else table.weight
        residuals, curvature = loss.compute_gradients(loss.predict_baseline(weight, len(weight)))
        # Damped, since the earliest events of a Cox model have a curvature near zero.
        curvature = curvature.mean(axis=1) + curvature.mean() + 1e-12
        self.weight = weight * curvature / np.mean(weight * curvature)
        responses = residuals / curvature[:, None]
        self.responses = responses / np.sqrt(self.weight @ responses**2 / len(weight) + 1e-300)
        self.covariates = self._choose_covariates()
        self.ordered_folds, self.clusterings = make_ordered_folds(table), list_clusterings(table)

    def test_parts(self, j: int, parts: list[Part], min_z_score: float) -> list[Part]:
        """Test each part given the covariates, the column's trend and the accepted parts."""
        values, weight, accepted = self.table.values[j], self.weight, list[Part]()
        residuals, trend = self._adjusted_responses, None
        for part in parts:
            factor = extract_part(values, part)
            # The F test is cheap and liberal, and rejects most candidates.
            if analyze_variance(factor, residuals, weight).z_score < min_z_score:
                continue
            if trend is None and part != Part.LEVELS:
                residuals = remove_effects(trend := [make_trend(values)], residuals, weight)
            if trend and part == Part.CODES:
                curve = self.responses - remove_effects(trend, self.responses, weight)
                min_variance = max(MIN_CODE_TREND_RATIO * np.mean(curve**2), MIN_CODE_VARIANCE)
                if analyze_variance(factor, residuals, weight).between.mean() < min_variance:
                    continue
            effects = predict_effects([factor], residuals, weight, self.ordered_folds)
            scores = (effects * residuals).sum(axis=1) * weight
            if scores.sum() > min_z_score * self._estimate_error(scores, factor):
                accepted.append(part)
                residuals = remove_effects([factor], residuals, weight)
        return accepted

    def _estimate_error(self, scores: Array, factor: Factor) -> float:
        """The largest cluster-robust standard error of the sum of `scores`. Too few clusters are
        divided by the levels of `factor`."""
        sums = []
        for clusters in self.clusterings:
            is_coarse = clusters.max() + 1 < MIN_CLUSTERS
            cells = clusters * factor.level_count + factor.codes if is_coarse else clusters
            sums.append(np.bincount(cells, scores))
        return float(max(map(np.linalg.norm, sums or [scores])))

    def encode_ordered(self, j: int, parts: list[Part]) -> Array:
        """The trend is a line: a curve fitted to earlier rows would be the lagged target."""
        trend, factors = self._make_factors(j, parts)
        responses = self._adjust_responses(j, trend + factors)
        line = [each._replace(terms=each.terms[:, :3]) for each in trend if each.terms is not None]
        residuals = remove_effects(line, responses, self.weight)
        effects = predict_effects(factors, residuals, self.weight, self.ordered_folds)
        return np.asarray(responses - residuals + effects)

    def encode_cross_fitted(self, j: int, parts: list[Part], folds: list[Fold]) -> Array:
        trend, factors = self._make_factors(j, parts)
        if self.table.kinds[j] == ColumnKind.DATE:
            factors.append(make_periods(self.table.values[j]))
        responses = self._adjust_responses(j, trend + factors)
        return predict_effects(trend + factors, responses, self.weight, folds)

    def _make_factors(self, j: int, parts: list[Part]) -> tuple[list[Factor], list[Factor]]:
        """The column's trend, unless it is a category, and its parts."""
        values = self.table.values[j]
        trend = [] if self.table.categorical[j] else [make_trend(values)]
        return trend, [extract_part(values, part) for part in parts]

    @locked_cached_property
    def _adjusted_responses(self) -> Array:
        return self._adjust_responses(None, [])

    def _adjust_responses(self, j: int | None, factors: list[Factor]) -> Array:
        """Subtract the covariates' effects, with slopes from within the levels of `factors`
        (Robinson, 1988). An attribute of the levels gets no slope, so it takes none of theirs."""
        if not (columns := [values for k, values in self.covariates.items() if k != j]):
            return self.responses
        covariates, table = np.column_stack(columns), self.table
        x, y = (remove_effects(factors, each, self.weight) for each in (covariates, self.responses))
        weighted = x.T * self.weight * (1 if table.train_mask is None else table.train_mask)
        gram = weighted @ x + 1e-2 * table.row_count * np.eye(len(columns))
        return np.asarray(self.responses - covariates @ np.linalg.solve(gram, weighted @ y))

    def _choose_covariates(self) -> dict[int, Array]:
        """The strongest numbers and small categories, standardized and clipped."""
        table, covariates = self.table, dict[int, Array]()
        is_training = np.ones(table.row_count) if table.train_mask is None else table.train_mask
        rows = subsample_rows(np.flatnonzero(is_training), SAMPLE_ROWS, 0)
        r2 = compute_explained_variance(table.take_rows(rows))
        for j in np.argsort(-r2, kind="stable").tolist():
            if len(covariates) == MAX_COVARIATES or r2[j] < max(MIN_COVARIATE_R2, 30 / len(rows)):
                break
            values = table.values[j].astype(float)
            if table.categorical[j]:
                codes, count, _ = make_factor(values)
                if count > FINE_BINS:
                    continue
                weight = self.weight * is_training
                values = compute_level_effects(codes, count, self.responses, weight)[codes]
            elif np.isnan(values[rows]).all():
                continue
            values = values.clip(*np.nanquantile(values[rows], [0.002, 0.998]))
            covariates[j] = np.nan_to_num((values - np.nanmean(values)) / (np.nanstd(values) or 1))
        return covariates
