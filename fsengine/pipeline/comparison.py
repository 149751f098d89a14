"""The holdout split and the reference model on which several specs are compared."""

from dataclasses import replace
from typing import Any

import numpy as np

from fsengine.errors import SpecError
from fsengine.io.load import LoadedTable
from fsengine.model_selection.dependence import infer_dependence
from fsengine.model_selection.splitters import make_folds
from fsengine.pipeline.assessment import make_reference_model
from fsengine.preprocessing.ingest import ingest
from fsengine.preprocessing.loading import load_validated
from fsengine.spec import Spec

HOLDOUT_FRACTION = 0.25
TARGET_ROLES = ("exposure", "event", "frequency")  # the roles that define the target


class Comparison:
    """Every spec selects on `training`. None sees the holdout rows, not even for validation."""

    def __init__(
        self, frame: Any, specs: list[Spec], options: dict[str, Any] | None = None
    ) -> None:
        first = specs[0].anchored()
        for spec in map(Spec.anchored, specs):
            if spec.target != first.target or (frame is None and spec.data != first.data):
                raise SpecError("Specs to compare must name the same data and the same target")
            if any(getattr(spec.columns, k) != getattr(first.columns, k) for k in TARGET_ROLES):
                names = ", ".join(TARGET_ROLES)
                raise SpecError(f"Specs to compare must agree on the columns {names}")
        # The reference model must see every column that any spec can select.
        ignored = [k for k in first.columns.ignore if all(k in s.columns.ignore for s in specs)]
        forced = [label for spec in specs for label in spec.columns.force]
        roles = {k: getattr(first.columns, k) for k in first.columns.roles if k != "split"}
        splits = [spec.columns.split for spec in specs if spec.columns.split is not None]
        columns = {"ignore": ignored + splits, "force": forced, **roles}
        shared_fields = first.model_dump(
            include={"data", "target", "task", "dependence", "seed"}, exclude_none=True
        )
        reference = Spec.parse(shared_fields | {"columns": columns, "expect": first.expect})
        # The specs need their split columns loaded; only the reference model ignores them.
        with_splits = reference.columns.model_copy(update={"ignore": ignored})
        loaded = load_validated(
            frame, reference.model_copy(update={"columns": with_splits}), options
        )
        dataset = infer_dependence(ingest(loaded, reference))
        self.table = dataset.table
        (self.fold,) = make_folds(self.table, 4, first.seed + 2, HOLDOUT_FRACTION)
        self._model = make_reference_model(self.table, dataset.spec)
        self.metric = self._model.name
        rows, case_counts = np.unique(dataset.source_rows[self.fold.train], return_counts=True)
        training = loaded.frame.iloc[rows]
        if (frequency_label := self.table.role_labels.get("frequency")) is not None:
            training = training.copy()
            training[frequency_label] = case_counts  # a row's other cases are in the holdout
        self.training = replace(loaded.take_rows(rows), frame=training, rows_read=len(rows))

    def get_run_inputs(self, spec: Spec) -> tuple[LoadedTable, Spec]:
        """The output is redirected: a result on part of the rows must not replace the spec's."""
        output = spec.output and f"{spec.output}/compared"
        return self.training, spec.model_copy(update={"output": output, "keep_previous": False})

    def score_features(self, features: list[Any] | None) -> float:
        """The reference model's holdout score with `features`, or with all columns for None."""
        indices = self.table.column_indices
        labels = self.table.labels if features is None else features
        columns = sorted(indices[label] for label in labels if label in indices)
        return self._model.score_fold(columns, self.fold)
