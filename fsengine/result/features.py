"""Rebuild the table of a stored selection's features and target from new or original data."""

import os
from typing import Any

from fsengine.errors import DataError
from fsengine.io.column_names import ColumnResolver
from fsengine.io.frames import get_index_columns
from fsengine.io.sources.opening import collect_frame
from fsengine.model_selection.dependence import infer_dependence
from fsengine.preprocessing.ingest import ingest
from fsengine.preprocessing.table import Table
from fsengine.result.applying import read_scoring_file
from fsengine.spec import Spec

TEXT_TYPES = ("text", "category")
REQUIRED_ROLES = ("exposure", "event")  # these define the target
# New data may lack these columns. A role is dropped below this number of distinct values.
OPTIONAL_ROLES = frozendict(weight=1, frequency=1, group=3, time=3)


def load_feature_table(data: Any, features: list[Any], task: str, spec: dict[str, Any]) -> Table:
    """If `data` is None, read the source in `spec`. Column roles are preserved."""
    if data is None and "data" not in spec:
        raise DataError("A stored selection holds no data; pass the table, as in rules(frame)")
    if data is None and "by" in spec:
        raise DataError(
            "A stored selection of one segment needs that segment's rows, as in rules(frame)"
        )
    declared = spec.get("columns", {})
    roles = {k: v for k, v in declared.items() if k in REQUIRED_ROLES or k in OPTIONAL_ROLES}
    if data is not None:
        is_path = isinstance(data, str | os.PathLike)
        data = read_scoring_file(data, spec) if is_path else collect_frame(data)
        columns = dict(data.items()) | get_index_columns(data)
        for role in roles.keys() & OPTIONAL_ROLES:
            labels = [*map(ColumnResolver(columns).find_label, _as_list(roles[role]))]
            if None in labels or max(columns[k].nunique() for k in labels) < OPTIONAL_ROLES[role]:
                del roles[role]
    if "time" not in roles and any(name in features for name in _as_list(roles.get("group"))):
        del roles["group"]  # only the id of a series can also be a feature
    fields = {key: spec.get(key) for key in ("data", "target", "task", "dependence", "seed")}
    used = ColumnResolver([*features, *Spec.parse({"target": spec["target"]}).targets])
    fields["expect"] = {
        name: "category"
        for name, schema in spec["expect"].items()
        if isinstance(schema, dict) and schema.get("type") in TEXT_TYPES
        if used.find_label(name) is not None
    }
    if task in ("classification", "regression"):
        fields["task"] = task
    dataset = ingest(data, Spec.parse(fields | {"columns": {"force": features, **roles}}))
    table = infer_dependence(dataset).table
    labels = [*map(ColumnResolver(table.labels).find_label, features)]
    return table.select_columns([table.column_indices[label] for label in labels])


def _as_list(names: Any) -> list[Any]:
    return names if isinstance(names, list) else [names]
