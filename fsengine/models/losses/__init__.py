"""Loss functions: the only interface through which models, tests and scores read a target."""

import numpy as np

from fsengine.models.losses.base import Loss, MultiTarget
from fsengine.models.losses.cox import Cox
from fsengine.models.losses.glm import Logistic, Poisson, Softmax, Squared, Tweedie
from fsengine.preprocessing.table import Table
from fsengine.preprocessing.winsorizing import is_heavy_tailed

__all__ = ["Cox", "Logistic", "Loss", "Poisson", "Softmax", "Squared", "Tweedie", "make_loss"]

MAX_UNCLIPPED_MAGNITUDE = 1e12  # relative to the winsorized target; keeps all moments finite


def make_loss(table: Table, winsorize: bool = True) -> Loss:
    """Every loss of a numeric target is minimized by the conditional mean, so features are
    selected for predicting that mean. Without `winsorize`, the loss has the same kind and units,
    but its target exceeds `table.target_limits`."""
    if table.extra_targets:
        parts = [make_loss(single, winsorize) for single in table.split_by_target()]
        return MultiTarget.from_losses(parts, table.row_count)
    if table.event is not None:
        return Cox.from_times(table.target, table.event, table.weight)
    if table.class_count > 2:
        return Softmax(table.target, table.class_count)
    if table.class_count:
        return Logistic(table.target.astype(float)[:, None])
    limits = table.target_limits
    target = table.target if limits is None else np.clip(table.target, *limits)
    unit = float(np.abs(target).max()) or 1
    target = target / unit
    bound = MAX_UNCLIPPED_MAGNITUDE * unit
    response = (target if winsorize else np.clip(table.target, -bound, bound) / unit)[:, None]
    if table.exposure is not None:
        return Poisson.from_exposure(target, table.exposure)
    if limits and target.min() >= 0 and is_heavy_tailed(target):
        return Tweedie(response / target.mean(), float((target / target.mean()).var()))
    return Squared((response - target.mean()) / (target.std() or 1))
