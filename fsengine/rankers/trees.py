"""Rankers that measure the splits of a tree ensemble on held-out rows.

On the training rows every split has a positive gain, which grows with the number of splits that a
column offers (Strobl et al., 2007). On held-out rows a split on noise gains nothing on average,
whatever the column's cardinality (Zhou and Hooker, 2021).
"""

from collections.abc import Callable
from itertools import groupby
from operator import add, itemgetter
from typing import Any

import numpy as np
lazy from scipy.special import expit, softmax
lazy from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from fsengine.execution.threads import get_thread_limit, parallel_map
from fsengine.kernels.arrays import Array, subsample_rows
from fsengine.model_selection.splitters import make_folds
from fsengine.models.losses import make_loss
from fsengine.preprocessing.design import make_design_matrix
from fsengine.preprocessing.table import Table
from fsengine.rankers.ranking import Ranking
from fsengine.spec import Spec, methods
lazy from fsengine.models import boosting

MAX_FOREST_ROWS = 20_000  # per tree, in the bag and out of it
FOLD_COUNT = 3  # every row is held out once, for twice the cost of one fit on all rows
MIN_LEAF_ROWS = 20  # LightGBM's default, here for the whole table and not for a fold
MAX_LEAF_INDICES = 50_000_000  # held-out rows × trees; 200 MB


def _compute_split_gains(steps: Array, left: Array, right: Array) -> Array:
    """The held-out scatter between two children, with the training rows' `steps` as one factor.

    `steps` is the left child's prediction minus the right one's. `left` and `right` hold each
    child's held-out weight, then its weighted sums of residuals. Each has a row per split.
    """
    weight = left[:, 0] + right[:, 0]
    contrasts = left[:, 1:] * right[:, :1] - right[:, 1:] * left[:, :1]
    return np.asarray((steps * contrasts).sum(axis=1) / np.where(weight > 0, weight, 1))


def _get_weights(table: Table) -> Array:
    return np.ones(table.row_count) if table.weight is None else table.weight


def rank_by_forest(table: Table, settings: methods.Forest, spec: Spec, top: int) -> Ranking:
    """Rank by a random forest's out-of-bag decrease in impurity, in percent."""
    sample_size = min(table.row_count, MAX_FOREST_ROWS)
    model = (RandomForestClassifier if table.class_count else RandomForestRegressor)(
        settings.trees,
        max_features="sqrt" if table.class_count or table.column_count > 100 else 1 / 3,
        min_samples_leaf=max(2, sample_size // 1000),
        max_samples=sample_size,
        random_state=spec.seed % 2**31,
        n_jobs=get_thread_limit(),
    )
    terms, term_columns = make_design_matrix(table)
    terms = np.ascontiguousarray(terms, np.float32)  # as the trees read it
    model.fit(terms, table.target, table.weight)
    responses = np.eye(table.class_count)[table.target] if table.class_count else table.target
    moments = np.column_stack([np.ones(table.row_count), responses]) * _get_weights(table)[:, None]
    bags = model.estimators_samples_

    def measure_tree(index: int) -> Array:
        tree = model.estimators_[index].tree_
        rows = np.flatnonzero(np.bincount(bags[index], minlength=table.row_count) == 0)
        rows = subsample_rows(rows, MAX_FOREST_ROWS, spec.seed + index)
        sums, splits = tree.decision_path(terms[rows]).T @ moments[rows], tree.feature >= 0
        left, right, values = tree.children_left[splits], tree.children_right[splits], tree.value
        gains = _compute_split_gains(values[left, 0] - values[right, 0], sums[left], sums[right])
        return np.bincount(term_columns[tree.feature[splits]], gains, table.column_count)

    return Ranking.from_importances(np.sum(parallel_map(measure_tree, range(len(bags))), axis=0))


def rank_by_lightgbm(
    table: Table, settings: methods.LightgbmRanker, spec: Spec, top: int
) -> Ranking:
    """Rank by LightGBM's cross-validated split gain, in percent.

    Late rounds overfit, which would cancel a weak column's early gain. So each column is scored
    at the round where its cumulative gain peaks.
    """
    columns, records = range(table.column_count), []
    threads = get_thread_limit() if table.row_count * table.column_count > 1_000_000 else 1
    for train, valid in make_folds(table, FOLD_COUNT, spec.seed):
        params = {"min_data_in_leaf": MIN_LEAF_ROWS * len(train) // table.row_count}
        params |= settings.params
        model = boosting.train_lightgbm(table, columns, train, spec.seed, params, threads)
        max_row_count = MAX_LEAF_INDICES // max(model.booster.num_trees(), 1)
        records += _measure_booster(model, subsample_rows(valid, max_row_count, spec.seed), threads)
    totals, peaks = np.zeros((2, table.column_count))
    for _, group in groupby(sorted(records, key=itemgetter(0)), itemgetter(0)):
        for _, split_columns, gains in group:
            np.add.at(totals, split_columns, gains)
        peaks = np.maximum(peaks, totals)
    return Ranking.from_importances(peaks)


def _measure_booster(
    model: boosting.LightgbmModel, rows: Array, thread_count: int
) -> list[tuple[int, Array, Array]]:
    """For each tree: its round, and the columns and the gains on `rows` of its splits."""
    dump = model.booster.dump_model()
    trees, output_count = dump["tree_info"], dump["num_tree_per_iteration"]
    if not trees:
        return []
    inputs = model.table.to_matrix(model.columns, rows).T / model.column_scales
    leaves = model.booster.predict(inputs, pred_leaf=True, num_threads=thread_count)
    compute_residuals = _make_residual_function(model, dump.get("objective", "none"), rows)
    weight, raw, records = _get_weights(model.table)[rows], np.zeros((len(rows), output_count)), []
    for index, tree in enumerate(trees):
        round_index, output = divmod(index, output_count)
        if not output:
            # A random forest averages its trees, where boosting adds them.
            residuals = compute_residuals(
                raw / (round_index or 1) if dump["average_output"] else raw
            )
        leaf, leaf_count = np.asarray(leaves)[:, index], tree["num_leaves"]
        sums = [np.bincount(leaf, w, leaf_count) for w in (weight, weight * residuals[:, output])]
        values, split_columns, gains = _measure_splits(tree["tree_structure"], np.transpose(sums))
        raw[:, output] += values[leaf]
        records.append((round_index, split_columns, gains))
    return records


def _measure_splits(root: dict[str, Any], leaf_sums: Array) -> tuple[Array, Array, Array]:
    """Return a dumped tree's leaf values, and the columns and held-out gains of its splits."""
    values, splits, sums = np.zeros(len(leaf_sums)), [], leaf_sums.tolist()

    def visit_node(node: dict[str, Any]) -> list[float]:
        """Return the training count and sum of values, then the held-out sums."""
        if "split_feature" not in node:
            index, count = node.get("leaf_index", 0), max(node.get("leaf_count", 0), 1)
            values[index] = node["leaf_value"]
            return [count, count * node["leaf_value"], *sums[index]]
        left, right = visit_node(node["left_child"]), visit_node(node["right_child"])
        step = left[1] / left[0] - right[1] / right[0]
        splits.append([node["split_feature"], step, *left[2:], *right[2:]])
        return list(map(add, left, right, strict=True))

    visit_node(root)
    columns, steps, left, right = np.split(np.reshape(splits, (-1, 6)), [1, 2, 4], axis=1)
    return values, columns[:, 0].astype(int), _compute_split_gains(steps, left, right)


def _make_residual_function(
    model: boosting.LightgbmModel, objective: str, rows: Array
) -> Callable[[Array], Array]:
    """The negative gradient of the model's objective on `rows`, as a function of raw scores."""
    table, params = model.table, model.booster.params
    if not table.has_simple_target:
        loss = make_loss(table).take_rows(rows)
        return lambda raw: loss.compute_gradients(raw + model.target_offset)[0]
    target = table.target[rows, None]
    if table.class_count > 2:
        indicators = target == np.arange(table.class_count)
        if objective.startswith("multiclassova"):
            return lambda raw: indicators - expit(raw)
        return lambda raw: indicators - softmax(raw, axis=1)
    is_binary = table.class_count == 2
    target = (target == table.positive_class) * 1.0 if is_binary else target
    target = (target - model.target_offset) / model.target_scale
    match objective.split()[0]:
        case "binary" | "cross_entropy":
            positive_weight = params.get("scale_pos_weight", 1)
            if params.get("is_unbalance"):
                positive_weight = table.row_count / np.sum(table.target == table.positive_class) - 1
            return lambda raw: (target - expit(raw)) * np.where(target == 1, positive_weight, 1)
        case "poisson" | "gamma" | "tweedie":
            return lambda raw: target - np.exp(raw)
        case "quantile":
            return lambda raw: params.get("alpha", 0.9) - (target < raw)
        case "regression_l1" | "mape" | "huber" | "fair":
            return lambda raw: np.sign(target - raw)
    return lambda raw: target - raw
