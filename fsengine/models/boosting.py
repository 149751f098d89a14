"""Silent, deterministic training of LightGBM models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np

from fsengine.errors import SpecError
from fsengine.kernels.arrays import Array
from fsengine.models.column_params import ColumnMapping
from fsengine.models.losses import Loss, Squared, make_loss
from fsengine.preprocessing.table import Table
from fsengine.spec.python_objects import get_lightgbm_aliases

# With these objectives the target may be centered.
_SHIFT_EQUIVARIANT_OBJECTIVES = frozenset({
    "l2", "regression", "regression_l2", "mse", "mean_squared_error", "rmse", "l2_root",
    "root_mean_squared_error", "l1", "regression_l1", "mae", "mean_absolute_error", "huber", "fair",
    "quantile",
})  # fmt: skip
# Only built-in objectives read these.
_OBJECTIVE_PARAMS = frozenset({
    "objective", "num_class", "is_unbalance", "scale_pos_weight", "sigmoid", "boost_from_average",
    "reg_sqrt", "alpha", "fair_c", "poisson_max_delta_step", "tweedie_variance_power",
})  # fmt: skip
_BAGGING_PARAMS = ("bagging_fraction", "pos_bagging_fraction", "neg_bagging_fraction")
# LightGBM rounds tiny values and gains to zero, and huge labels overflow. Values between these
# magnitudes are not rescaled, since some params are in the target's units.
MIN_MAGNITUDE, MAX_MAGNITUDE = 1e-5, 1e15
MAX_DELTA_STEP = 2.0  # on a log scale, the Newton step overshoots in a leaf with few events


def _resolve_params(class_count: int, seed: int, params: dict[str, Any]) -> dict[str, Any]:
    """Merge `params` with the defaults, under LightGBM's canonical names."""
    resolved: dict[str, Any] = {"objective": "binary" if class_count else "l2", "metric": "none"}
    if class_count > 2:
        resolved |= {"objective": "multiclass", "num_class": class_count}
    resolved["seed"] = seed % 2**31
    resolved |= {get_lightgbm_aliases()[k]: v for k, v in params.items() if v is not None}
    if any(name in resolved for name in _BAGGING_PARAMS):
        resolved.setdefault("bagging_freq", 1)  # with the default of 0, the fractions are ignored
    resolved |= {"verbosity": -1, "deterministic": True}
    return resolved | {"force_col_wise": True, "force_row_wise": False}


@dataclass(frozen=True, eq=False)
class LightgbmModel:
    booster: lightgbm.Booster
    table: Table
    columns: Sequence[int]
    column_scales: Array
    target_offset: Array | float
    target_scale: float

    def predict(self, rows: Array) -> Array:
        """Values, class probabilities or a `Loss`'s raw predictions, of shape (rows, outputs)."""
        inputs = self.table.to_matrix(self.columns, rows).T / self.column_scales
        outputs = np.asarray(self.booster.predict(inputs, num_threads=1)).reshape(len(rows), -1)
        outputs = outputs * self.target_scale + self.target_offset
        if self.booster.params["objective"] == "none" or self.table.class_count != 2:
            return np.asarray(outputs)
        negative = 1 - outputs
        return np.hstack([negative, outputs] if self.table.positive_class else [outputs, negative])


def train_lightgbm(
    table: Table,
    columns: Sequence[int],
    rows: Array,
    seed: int,
    params: dict[str, Any],
    thread_count: int = 1,
    loss: Loss | None = None,
) -> LightgbmModel:
    """Use a built-in objective if the target is one number or class and `loss` is None."""
    loss = loss or (None if table.has_simple_target else make_loss(table))
    resolved = _resolve_params(0 if loss else table.class_count, seed, params)
    resolved["num_threads"] = thread_count  # with `deterministic`, this changes no result
    names, is_number = [table.labels[j] for j in columns], ~table.categorical[list(columns)]
    mapping = ColumnMapping(table.input_labels or table.labels, names, is_number.tolist())
    resolved |= mapping.map_params(resolved)
    tree_count = int(resolved.pop("num_iterations", 100))
    weight = None if table.weight is None else table.weight[rows]
    labels, objective, target_scale = table.target[rows], None, 1.0
    target_offset: Any = 0.0
    if loss:
        if keys := [key for key in params if get_lightgbm_aliases()[key] in _OBJECTIVE_PARAMS]:
            raise SpecError(
                f"Bad spec: a {table.task} task has its own objective; remove {keys} from params"
            )
        if not isinstance(loss, Squared):
            resolved.setdefault("max_delta_step", MAX_DELTA_STEP)
        resolved |= {"objective": "none", "num_class": loss.output_count}
        loss_weight = np.ones(len(rows)) if weight is None else weight
        objective = _Objective(loss.take_rows(rows), loss_weight)
        labels, target_offset = np.zeros(len(rows)), objective.intercept
    elif table.class_count == 2:
        labels = labels == table.positive_class
    elif not table.class_count:  # center and scale, since LightGBM stores labels as float32
        if resolved["objective"] in _SHIFT_EQUIVARIANT_OBJECTIVES:
            target_offset = labels.mean()
        target_scale = float(_compute_scales((labels - target_offset)[None])[0])
        labels = (labels - target_offset) / target_scale

    inputs = table.to_matrix(columns, rows)
    column_scales = _compute_scales(inputs)
    inputs /= column_scales[:, None]
    categorical = np.flatnonzero(table.categorical[list(columns)]).tolist()
    dataset = lightgbm.Dataset(
        inputs.T, labels, weight=weight, categorical_feature=categorical, params=resolved
    )
    try:
        booster = lightgbm.Booster(resolved, dataset)
    except lightgbm.basic.LightGBMError as error:
        raise SpecError(f"LightGBM rejects its params: {str(error).strip()}") from None
    # With a custom objective, `update` fails if no column can be split.
    if objective is None or any(map(dataset.feature_num_bin, range(len(columns)))):
        for _ in range(tree_count):
            booster.update(fobj=objective)
    return LightgbmModel(booster, table, columns, column_scales, target_offset, target_scale)


def _compute_scales(matrix: Array) -> Array:
    """For each row of `matrix`, its largest magnitude if that is out of range, otherwise 1."""
    magnitudes = np.fmax(np.fmax.reduce(matrix, axis=1), -np.fmin.reduce(matrix, axis=1))
    is_extreme = (magnitudes > 0) & (magnitudes < MIN_MAGNITUDE) | (magnitudes > MAX_MAGNITUDE)
    return np.where(is_extreme, magnitudes, 1.0)


class _Objective:
    """Adapts a `Loss` to LightGBM's custom objective interface."""

    def __init__(self, loss: Loss, weight: Array) -> None:
        self.loss, self.weight, self.intercept = loss, weight[:, None], loss.fit_intercept(weight)

    def __call__(self, predicted: Array, dataset: lightgbm.Dataset) -> tuple[Array, Array]:
        raw = predicted.reshape(len(self.weight), -1) + self.intercept
        residuals, curvature = self.loss.compute_gradients(raw)
        shape = predicted.shape
        return (-residuals * self.weight).reshape(shape), (curvature * self.weight).reshape(shape)
