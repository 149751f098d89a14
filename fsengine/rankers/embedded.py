"""Rankers that fit one model on all columns and derive importances from its weights."""

import warnings

import numpy as np
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.neural_network import MLPClassifier, MLPRegressor

from fsengine.errors import SpecError
from fsengine.kernels.arrays import Array, subsample_rows
from fsengine.preprocessing.design import (
    TermBlock,
    compute_sparse_gram,
    encode_column,
    is_sparse_faster,
    make_design_matrix,
    standardize_terms,
)
from fsengine.preprocessing.discretize import discretize_target
from fsengine.preprocessing.table import Table
from fsengine.rankers.ranking import Ranking
from fsengine.spec import Spec, methods
lazy from fsengine.fitness.linear import MeanPValue

MAX_NETWORK_ROWS = 20_000


def _compute_column_norms(table: Table, term_columns: Array, squares: Array) -> Array:
    """Return each column's L2 norm, given each term's column index and squared weight."""
    return np.sqrt(np.bincount(term_columns, squares, table.column_count))


def rank_by_coefficients(table: Table, settings: methods.Method, spec: Spec, top: int) -> Ranking:
    """Rank by the L2 norm of each column's standardised linear coefficients."""
    model = MeanPValue(table, methods.Linear(kind="p-value"), spec)
    term_counts = np.array(model.grams.widths)
    if term_counts.sum() >= table.row_count - 1:
        raise SpecError(
            f"The ranker 'linear' needs more rows ({table.row_count:,}) than terms "
            f"({term_counts.sum():,}); use 'projection' for a wide table"
        )
    beta, term_log_p = model.fit_coefficients(range(table.column_count))
    beta, term_log_p = beta[1:], term_log_p[1:]  # drop the intercept
    if table.class_count == 2 and table.positive_class == 0:
        beta = -beta
    term_columns = np.repeat(np.arange(table.column_count), term_counts)
    # A column's p-value is the smallest of its terms', with a Bonferroni correction.
    log_p, coefficient = np.zeros(table.column_count), np.full(table.column_count, np.nan)
    correction = np.log(term_counts[term_columns] * beta.shape[1])
    np.fmin.at(log_p, term_columns, np.fmin.reduce(term_log_p, axis=1) + correction)
    if beta.shape[1] == 1:
        coefficient[term_columns] = np.where(term_counts[term_columns] == 1, beta[:, 0], np.nan)
    norms = _compute_column_norms(table, term_columns, (beta**2).sum(axis=1))
    return Ranking.from_scores(norms, coefficient=coefficient, log_p=log_p)


def rank_by_network(table: Table, settings: methods.Method, spec: Spec, top: int) -> Ranking:
    """Rank by the norm of a column's weights into a small hidden layer, in percent.

    Each weight is scaled by its hidden unit's output weights (Garson 1991).
    """
    table = table.take_rows(subsample_rows(np.arange(table.row_count), MAX_NETWORK_ROWS, spec.seed))
    terms, term_columns = make_design_matrix(table)
    target = table.target
    if not table.class_count:
        target = standardize_terms(table.get_response_matrix().T).terms[0]
    model = (MLPClassifier if table.class_count else MLPRegressor)(
        hidden_layer_sizes=(16,),
        alpha=0.5,  # enough weight decay to shrink irrelevant inputs to zero
        learning_rate_init=0.01,
        max_iter=int(np.clip(400_000 // table.row_count, 20, 300)),
        random_state=spec.seed % 2**31,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(np.clip(terms, -6, 6), target)
    input_weights, output_weights = model.coefs_
    squares = input_weights**2 @ (output_weights**2).sum(axis=1)
    return Ranking.from_importances(_compute_column_norms(table, term_columns, squares))


def rank_by_projection(table: Table, settings: methods.Method, spec: Spec, top: int) -> Ranking:
    """Rank by targeted projection pursuit (Faith, Mintram and Angelova 2006), in percent.

    The target view maps each class, or each bin of the target, to a vertex of a simplex. A column's
    score is its weight in the linear projection that best approximates that view.
    """
    blocks = [encode_column(table, column) for column in range(table.column_count)]
    term_columns = np.repeat(np.arange(table.column_count), [len(block.mean) for block in blocks])
    target, class_count = discretize_target(table, spec.bins)
    view = np.eye(class_count)[target]
    term_count, row_count = len(term_columns), table.row_count
    # The ridge penalty makes the projection unique where terms outnumber rows.
    ridge = max(term_count, row_count / 100) * np.eye(min(term_count, row_count))
    if term_count < row_count and is_sparse_faster(blocks):
        view_block = TermBlock(view.T, np.zeros(class_count), np.ones(class_count))
        gram = compute_sparse_gram([*blocks, view_block], np.arange(row_count))
        gram = gram[1 : term_count + 1, 1:]  # drop the intercept
        weights = np.linalg.solve(gram[:, :term_count] + ridge, gram[:, term_count:])
    else:
        terms = np.vstack([block.terms for block in blocks])
        if term_count < row_count:
            weights = np.linalg.solve(terms @ terms.T + ridge, terms @ view)
        else:  # the dual form
            weights = terms @ np.linalg.solve(terms.T @ terms + ridge, view)
    squares = (weights**2).sum(axis=1)
    return Ranking.from_importances(_compute_column_norms(table, term_columns, squares))
