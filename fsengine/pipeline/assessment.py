"""Nested cross-validation: an unbiased score, from repeating the selection in outer folds."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fsengine.errors import DataError
from fsengine.execution.evaluator import Evaluator
from fsengine.execution.journal import Journal
from fsengine.execution.loop import Loop
from fsengine.execution.steps import Plan, Step, run_steps
from fsengine.execution.threads import get_thread_limit
from fsengine.fitness.models import LightgbmLossFitness
from fsengine.model_selection.splitters import Fold, make_folds
from fsengine.models.losses import make_loss
from fsengine.models.metrics import Metric
from fsengine.pipeline.confirm import confirm_features
from fsengine.pipeline.methods import compute_batch, make_method
from fsengine.preprocessing.problem import Problem
from fsengine.preprocessing.table import Table
from fsengine.spec import Spec, methods


@dataclass(frozen=True)
class FoldAssessment:
    features: list[int]
    selected: float  # the reference model's test score with `features`
    all_columns: float  # and with all columns


@dataclass(frozen=True)
class AssessFold(Step[FoldAssessment]):
    """Select on an outer fold's training rows, and score the result on its test rows."""

    tag = "assess-fold"
    fold: int
    budget: str  # part of the journal key: a larger budget must not reuse a truncated result

    def run(self, problem: Problem) -> FoldAssessment:
        fold, spec = _make_outer_folds(problem)[self.fold], problem.spec
        table = replace(problem.table.take_rows(fold.train), train_mask=None)
        inner = replace(problem, table=table, checkpoints=None)
        checkpoints = problem.checkpoints and problem.checkpoints / f"fold-{self.fold}"
        loop = Loop(Journal(checkpoints), inner.sizes)
        try:
            with Evaluator(partial(compute_batch, inner), get_thread_limit()) as evaluator:
                result = evaluator.run_plan(loop, make_method(inner).search(loop), spec.budget)
                features = evaluator.run_plan(loop, confirm_features(inner, result)).features
        except DataError as error:
            raise DataError(f"In fold {self.fold + 1} of assess: {error}") from None
        model = make_reference_model(problem.table, spec)
        return FoldAssessment(
            features,
            selected=model.score_fold(sorted(features), fold),
            all_columns=model.score_fold(range(table.column_count), fold),
        )


def _make_outer_folds(problem: Problem) -> list[Fold]:
    assert problem.spec.assess
    return make_folds(problem.table, problem.spec.assess.folds, problem.spec.seed + 1)


def assess_selection(problem: Problem) -> Plan[dict[str, Any]]:
    """Compute `Selection.assessment`."""
    budget, fold_count = problem.spec.budget.model_dump_json(), len(_make_outer_folds(problem))
    folds = yield from run_steps([AssessFold(k, budget) for k in range(fold_count)])
    metric = make_loss(problem.table).metric
    summary: dict[str, Any] = {"folds": fold_count, "metric": f"held-out {metric}"}
    for name in ("selected", "all_columns"):
        scores = [getattr(fold, name) for fold in folds]
        summary[name] = float(np.mean(scores))
        summary[f"{name}_error"] = float(np.std(scores) / math.sqrt(max(fold_count - 1, 1)))
    counts = Counter(j for fold in folds for j in fold.features)
    frequency = [[problem.table.labels[j], count / fold_count] for j, count in counts.most_common()]
    return summary | {"chance": metric.chance, "frequency": frequency}


def make_reference_model(table: Table, spec: Spec) -> LightgbmLossFitness:
    """LightGBM with fixed parameters, so that the scores of different selections are comparable."""
    params = {
        "learning_rate": 0.06,
        "num_leaves": 15,
        "max_bin": 63,
        "n_estimators": 150,
        "min_data_in_leaf": int(np.clip(table.row_count // 30, 2, 20)),
        # With the default of 100, a small table would never be split on a category.
        "min_data_per_group": min(100, table.row_count // 30 + 1),
    }
    metric = make_loss(table).metric
    if metric not in (Metric.R2, Metric.AUC):
        # With a log link, a leaf without events would diverge.
        params["lambda_l2"] = 20
    return LightgbmLossFitness(table, methods.Lightgbm(metric=metric, params=params), spec)
