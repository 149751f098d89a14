"""Rankers that test each column by itself. All but `information` sort by p-value."""

from collections.abc import Callable

import numpy as np
lazy from scipy.stats import rankdata

from fsengine.execution.threads import make_slices, parallel_map
from fsengine.kernels import counting
from fsengine.kernels.arrays import Array
from fsengine.kernels.p_values import compute_chi2_log_p, compute_f_log_p
from fsengine.preprocessing.discretize import discretize, discretize_target, pool_rare_levels
from fsengine.preprocessing.table import Table
from fsengine.rankers.ranking import Ranking
from fsengine.spec import Spec
from fsengine.spec.methods import Method

type Transform = Callable[[Array], Array]


def rank_by_pearson(table: Table, settings: Method, spec: Spec, top: int) -> Ranking:
    return _rank_by_correlation(table, lambda values: values)


def rank_by_spearman(table: Table, settings: Method, spec: Spec, top: int) -> Ranking:
    return _rank_by_correlation(table, lambda values: rankdata(values, axis=-1, nan_policy="omit"))


def rank_by_anova(table: Table, settings: Method, spec: Spec, top: int) -> Ranking:
    """Score by the F statistic, which for two groups is the square of Student's t."""
    r2, model_df, residual_df, _ = _compute_explained_variance(table, lambda values: values)
    statistic, log_p = _run_f_test(r2, model_df, residual_df)
    return Ranking.from_scores(statistic, -log_p, log_p=log_p)


def rank_by_chi_square(table: Table, settings: Method, spec: Spec, top: int) -> Ranking:
    binned = discretize(table, spec.bins)
    target, class_count = discretize_target(table, spec.bins)
    contingency_tables = (
        counting.make_contingency_table(codes, level_count, target, class_count)
        for codes, level_count in zip(binned.codes, binned.level_counts, strict=True)
    )
    statistic, df = np.array([*map(counting.compute_pearson_statistic, contingency_tables)]).T
    log_p = compute_chi2_log_p(statistic, df)
    return Ranking.from_scores(statistic, -log_p, log_p=log_p)


def rank_by_information(table: Table, settings: Method, spec: Spec, top: int) -> Ranking:
    """Sort by mutual information in nats, and report the G-test's p-value."""
    binned = discretize(table, spec.bins)
    target, class_count = discretize_target(table, spec.bins)
    information = counting.compute_mutual_information(
        binned.codes, binned.level_counts, target, class_count
    )
    df = (np.count_nonzero(binned.counts, axis=1) - 1) * (class_count - 1)
    log_p = compute_chi2_log_p(2 * table.row_count * information, df)
    return Ranking.from_scores(information, information.round(12), log_p=log_p)


def _rank_by_correlation(table: Table, transform: Transform) -> Ranking:
    """Score by |r|, or by the correlation ratio for a categorical column or multiclass target."""
    r2, model_df, residual_df, sign = _compute_explained_variance(table, transform)
    _, log_p = _run_f_test(r2, model_df, residual_df)
    magnitude = np.sqrt(r2)
    return Ranking.from_scores(magnitude, -log_p, correlation=magnitude * sign, log_p=log_p)


def _run_f_test(r2: Array, model_df: Array, residual_df: Array) -> tuple[Array, Array]:
    """Return the F statistics and their log p-values."""
    statistic = r2 / np.maximum(model_df, 1) / np.maximum(1 - r2, 1e-16) * residual_df
    return statistic, compute_f_log_p(statistic, model_df, residual_df)


def _compute_explained_variance(table: Table, transform: Transform) -> Array:
    """Return four rows: each column's R², model and residual degrees of freedom, and sign.

    A numeric column is tested on the rows where it is not missing.
    """
    if table.class_count > 2:
        responses = table.get_response_matrix()
    else:
        is_binary = table.class_count == 2
        target = table.target == table.positive_class if is_binary else transform(table.target)
        responses = (target - target.mean())[:, None]
    moments = np.column_stack([responses, responses[:, 0] ** 2])
    moment_totals = moments.sum(axis=0)
    results = np.zeros((4, table.column_count))

    def test_numeric_columns(chunk: slice) -> None:
        values = transform(table.to_matrix(range(chunk.start, chunk.stop)))
        missing = np.isnan(values)
        counts = np.maximum(table.row_count - np.count_nonzero(missing, axis=1), 1)
        values[missing] = 0
        values -= (values.sum(axis=1) / counts)[:, None]
        values[missing] = 0
        x_scatter = np.maximum(np.einsum("ij,ij->i", values, values), 1e-300)
        observed = ~missing @ moments if missing.any() else np.tile(moment_totals, (len(values), 1))
        products, y_sums, y_squares = values @ responses, observed[:, :-1], observed[:, -1]
        if table.class_count > 2:  # `y_sums` are the class sizes
            r2 = (products**2 / np.maximum(y_sums, 1)).sum(axis=1) / x_scatter
            model_df, sign = np.count_nonzero(y_sums, axis=1) - 1, np.full(len(values), np.nan)
        else:
            y_scatter = y_squares - y_sums[:, 0] ** 2 / counts
            explained = products[:, 0] ** 2 / x_scatter
            r2 = np.where(y_scatter > 0, explained / np.maximum(y_scatter, 1e-300), 0)
            model_df, sign = np.ones(len(values), int), np.sign(products[:, 0])
        results[:, chunk] = np.minimum(r2, 1), model_df, counts - model_df - 1, sign

    parallel_map(test_numeric_columns, make_slices(table.column_count, table.row_count, 250_000))
    centred = responses - responses.mean(axis=0)
    for column in np.flatnonzero(table.categorical):  # overwrite with a one-way ANOVA
        codes = pool_rare_levels(table.values[column])[0]
        level_sizes = np.bincount(codes)
        between_scatter = sum(
            (np.bincount(codes, response) ** 2 / np.maximum(level_sizes, 1)).sum()
            for response in centred.T
        )
        r2 = min(between_scatter / (centred**2).sum(), 1)
        model_df = np.count_nonzero(level_sizes) - 1
        results[:, column] = r2, model_df, table.row_count - model_df - 1, np.nan
    return results
