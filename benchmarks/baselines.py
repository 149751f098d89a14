"""The selectors that are compared. Each takes `inputs`, `target` and `size`.

Only those without a stopping rule use `size`. A selector returns None if it does not apply.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LassoCV, LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.multiclass import OneVsRestClassifier
lazy from catboost import CatBoostClassifier, CatBoostRegressor
lazy from ipss import ipss

import fsengine
from real import (
    encode_target,
    fit_lightgbm,
    is_classification,
    predict_target,
    standardize_features,
)

FOLD_COUNT, TREE_COUNT = 3, 50
RFE_RETAINED_FRACTION = 0.7  # per step
CATBOOST_MAX_COLUMNS = 120  # it is too slow on more


class SelectorResult(NamedTuple):
    features: list[str]
    at: Callable[[int], list[str]]  # the best subset of a given size


def make_ranked_result(order: list[str], size: int) -> SelectorResult:
    return SelectorResult(order[:size], lambda k: order[:k])


def sort_descending(scores: pd.Series) -> list[str]:
    return list(scores.sort_values(ascending=False, kind="stable").index)


def make_splitter(target: pd.Series) -> KFold | StratifiedKFold:
    splitter_class = StratifiedKFold if is_classification(target) else KFold
    return splitter_class(FOLD_COUNT, shuffle=True, random_state=0)


def select_fsengine(inputs: pd.DataFrame, target: pd.Series, size: int) -> SelectorResult:
    result = fsengine.select(inputs, target, progress=False)
    return SelectorResult(result.features, result.at)


def select_top_k(inputs: pd.DataFrame, target: pd.Series, size: int) -> SelectorResult:
    gains = fit_lightgbm(inputs, target, 2 * TREE_COUNT).feature_importances_
    return make_ranked_result(sort_descending(pd.Series(gains, inputs.columns)), size)


def select_rfe(inputs: pd.DataFrame, target: pd.Series, size: int) -> SelectorResult:
    """Like scikit-learn's RFECV, but with geometric steps, which are finest for small subsets."""

    def iter_rfe_steps(rows: np.ndarray) -> Iterator[tuple]:
        remaining = list(inputs.columns)
        while remaining:
            model = fit_lightgbm(inputs[remaining].iloc[rows], target.iloc[rows], TREE_COUNT)
            order = sort_descending(pd.Series(model.feature_importances_, remaining))
            yield remaining, model, order
            remaining = order[: int(RFE_RETAINED_FRACTION * len(remaining))]

    y_true, losses = encode_target(target), []
    for train, test in make_splitter(target).split(inputs, target):
        predictions = (
            predict_target(model, inputs[remaining].iloc[test])
            for remaining, model, _ in iter_rfe_steps(train)
        )
        losses.append([((y_true[test] - prediction) ** 2).sum() for prediction in predictions])
    orders = [order for *_, order in iter_rfe_steps(np.arange(len(inputs)))]
    ranking = list(dict.fromkeys(name for order in reversed(orders) for name in order))
    return make_ranked_result(ranking, len(orders[np.sum(losses, axis=0).argmin()]))


def select_lasso(inputs: pd.DataFrame, target: pd.Series, size: int) -> SelectorResult:
    values, sources = standardize_features(inputs, inputs)
    if is_classification(target):
        model = LogisticRegression(l1_ratio=1, solver="liblinear", tol=1e-3, random_state=0)
        grid = {"estimator__C": np.logspace(-2.5, 0.5, 10)}
        search = GridSearchCV(
            OneVsRestClassifier(model), grid, scoring="neg_log_loss", cv=make_splitter(target)
        ).fit(values, target.cat.codes)
        weights = sum(np.abs(each.coef_[0]) for each in search.best_estimator_.estimators_)
    else:
        weights = np.abs(LassoCV(cv=make_splitter(target), tol=1e-3).fit(values, target).coef_)
    weights = pd.Series(weights).groupby(sources).sum()
    order = sort_descending(weights[weights > 0])
    return make_ranked_result(order, len(order))


def select_catboost(inputs: pd.DataFrame, target: pd.Series, size: int) -> SelectorResult | None:
    if inputs.shape[1] > CATBOOST_MAX_COLUMNS:
        return None
    categorical = list(inputs.select_dtypes("category"))
    model = (CatBoostClassifier if is_classification(target) else CatBoostRegressor)(
        iterations=2 * TREE_COUNT, learning_rate=0.1, depth=5, border_count=63,
        cat_features=categorical, thread_count=1, random_seed=0, allow_writing_files=False,
    )  # fmt: skip
    result = model.select_features(
        inputs.assign(**{name: inputs[name].cat.codes for name in categorical}),
        target.cat.codes if is_classification(target) else target,
        features_for_select=list(inputs.columns), num_features_to_select=max(1, min(size, 5)),
        steps=5, train_final_model=False, logging_level="Silent",
    )  # fmt: skip
    order = result["selected_features_names"] + result["eliminated_features_names"][::-1]
    return make_ranked_result(order, size)


def select_ipss(inputs: pd.DataFrame, target: pd.Series, size: int) -> SelectorResult | None:
    """ipss requires numeric inputs without missing values, and at most two classes."""
    if encode_target(target).shape[1] > 2:
        return None
    encoded = inputs.apply(lambda c: c.cat.codes if c.dtype == "category" else c).astype(float)
    np.random.seed(0)  # noqa: NPY002  (it draws from the global generator)
    values = encoded.fillna(encoded.median()).to_numpy()
    result = ipss(values, encode_target(target)[:, -1], target_fp=1)
    order = list(inputs.columns[sort_descending(-pd.Series(result["efp_scores"]))])
    return SelectorResult(list(inputs.columns[result["selected_features"]]), lambda k: order[:k])


FSENGINE = "fsengine"
METHODS = {
    FSENGINE: select_fsengine,
    "LightGBM's top k": select_top_k,
    "elimination": select_rfe,
    "lasso": select_lasso,
    "CatBoost": select_catboost,
    "ipss": select_ipss,
}
