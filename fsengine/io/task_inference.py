"""Inference of the task from the target's values, shared by sampling and preprocessing."""

from typing import Literal

import numpy as np
import pandas as pd

from fsengine.kernels.arrays import Array

MAX_INFERRED_CLASSES = 10
MIN_ROWS_PER_CLASS = 5  # on average
PREFIX_ROWS = 100_000  # enough to rule out classification without a pass over all rows


def get_max_class_count(values: Array) -> int:
    """Return the most distinct values that a numeric target may have and count as classes."""
    return 2 if (values % 1).any() else MAX_INFERRED_CLASSES


def infer_task(values: Array, is_categorical: bool) -> Literal["classification", "regression"]:
    """Infer the task from finite `values`. Two values, or a few integers, are class labels."""
    if is_categorical:
        return "classification"
    prefix = values[:PREFIX_ROWS]
    limit = max(2, min(get_max_class_count(prefix), len(values) / MIN_ROWS_PER_CLASS))
    if len(np.unique(prefix)) <= limit and len(pd.unique(values)) <= MAX_INFERRED_CLASSES:
        return "classification"
    return "regression"
