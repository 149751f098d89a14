"""Infer which rows depend on each other, where the spec does not declare it.

Dependence makes noise significant only if both the target and some column have it, so each search
tests for both. The result sets `Table.group` or `Table.sequence`, which decide how columns are
tested and how rows are held out. No row or column is removed.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fsengine.io.limits import MIN_ROWS
from fsengine.kernels.arrays import Array
from fsengine.model_selection.dependence.entities import find_entities
from fsengine.model_selection.dependence.neighbors import (
    NeighborSearch,
    find_copies,
    is_target_clustered,
)
from fsengine.model_selection.dependence.order import Order, find_order
from fsengine.model_selection.dependence.probe import Probe, encode_ranks
from fsengine.model_selection.dependence.spatial import Cells, find_spatial_cells
from fsengine.preprocessing.canonical import compute_row_keys
from fsengine.preprocessing.encode import EncodedColumn
from fsengine.preprocessing.ingest import Dataset, is_target_fixed
from fsengine.preprocessing.table import Table

COORDINATE_ROLES = ("x", "y")  # in `Table.role_labels`, for coordinates that are candidates
OVERRIDE_HINT = "Set columns.group, or dependence: none, to override this."


@dataclass(frozen=True)
class Finding:
    """One kind of dependence between the rows."""

    note: str
    fields: dict[str, Any]  # for `Selection.dependence`
    arrays: dict[str, Array]  # the row arrays of `Table` that it sets
    keys: tuple[int, ...] = ()  # the columns that identify a row's entity or location
    is_warning: bool = False  # it results from how the table was prepared


def infer_dependence(dataset: Dataset) -> Dataset:
    """Return `dataset` with the inferred structure in its table, and a note on each finding."""
    table, spec, identifiers = dataset.table, dataset.spec, dataset.identifiers
    dataset = replace(dataset, identifiers={})
    if spec.dependence == "none" or spec.columns.frequency is not None or not table.column_count:
        return dataset
    probe, findings = _run_searches(table, identifiers)
    notes, warnings = [each.note for each in findings], [f.note for f in findings if f.is_warning]
    fields = {name: value for each in findings for name, value in each.fields.items()}
    arrays: dict[str, Any] = {name: v for each in findings for name, v in each.arrays.items()}
    table, source_rows = replace(table, **arrays), dataset.source_rows
    if keys := [table.labels[j] for each in findings for j in each.keys if j < probe.feature_count]:
        if table.location is not None:
            table = replace(
                table,
                role_labels=table.role_labels | dict(zip(COORDINATE_ROLES, keys, strict=False)),
            )
        elif is_target_fixed(table):
            warnings.append(
                f"{keys[0]!r} is not a feature: the target is fixed for each of its values, so it "
                "could only memorize it. Set columns.group to confirm that, or columns.force."
            )
        else:
            table = replace(table, key_labels=tuple(keys))
    is_ordered = table.role_labels.keys() & {"group", "time"} or fields.keys() & {
        "entities",
        "serial",
    }
    if findings and not is_ordered:  # sort by content, so that the input's order has no effect
        rows = np.argsort(compute_row_keys(table))
        table, source_rows = table.take_rows(rows), source_rows[rows]
        table = replace(table, group=None if table.group is None else pd.factorize(table.group)[0])
    return replace(
        dataset,
        table=table,
        source_rows=source_rows,
        dependence={"notes": notes, **fields},
        warnings=[*dataset.warnings, *warnings],
    )


def _run_searches(
    table: Table, identifiers: dict[Hashable, EncodedColumn]
) -> tuple[Probe, list[Finding]]:
    probe, ids = Probe(table, identifiers), find_copies(table)
    # Copies are counted once and need no cluster-robust test, so a few distinct rows are enough.
    if ids is None or not is_target_clustered(probe, ids, MIN_ROWS):
        return probe, list(_iter_findings(probe, None))
    if not is_target_fixed(replace(table, group=ids)):  # only the features are repeated
        return probe, list(_iter_findings(probe, ids))

    # Search the distinct rows, and give each copy the results of its original.
    rows = np.unique(ids, return_index=True)[1]
    identifiers = {k: each._replace(values=each.values[rows]) for k, each in identifiers.items()}
    findings = [
        replace(each, arrays={name: array[ids] for name, array in each.arrays.items()})
        for each in _iter_findings(Probe(table.take_rows(rows), identifiers), None)
    ]
    arrays = {"is_original": rows[ids] == np.arange(len(ids))}
    arrays["is_original"] &= findings[0].arrays.get("is_original", True) if findings else True
    if not findings and table.group is None and table.time is None:
        arrays["group"] = ids  # otherwise the copies already share a group or a period
    count = len(ids) - len(rows)
    note = (
        f"{count:,} rows are copies of other rows, as after a join or oversampling. The tests "
        "count them once, and they stay in one fold. dependence: none overrides this."
    )
    return probe, [*findings, Finding(note, {"copies": count}, arrays, is_warning=True)]


def _iter_findings(probe: Probe, equal_row_ids: Array | None) -> Iterator[Finding]:
    table, clusters = probe.table, None
    if table.group is None:
        clusters = _find_entities(probe) or _find_neighbors(probe, equal_row_ids)
    if clusters:
        yield clusters
    group = clusters.arrays["group"] if clusters else table.group
    if table.time is not None:
        return
    order = find_order(probe, group)
    if group is None and (cells := find_spatial_cells(probe, order.ranks if order else None)):
        yield _describe_locations(probe, cells)
    elif order:
        yield _describe_series(probe, order)


def _find_entities(probe: Probe) -> Finding | None:
    if not (entities := find_entities(probe)):
        return None
    count, j = int(entities.ids.max()) + 1, entities.column
    label = None if j is None else probe.table.labels[j]
    source = "runs of equal values" if j is None else repr(label)
    return Finding(
        f"The rows repeat {count:,} entities, identified by {source}. Each column was tested at "
        f"the level at which it varies. {OVERRIDE_HINT}",
        {"entities": count, "entity_column": label},
        {"group": entities.ids},
        keys=(j,) if j is not None and entities.is_key else (),
    )


def _find_neighbors(probe: Probe, equal_row_ids: Array | None) -> Finding | None:
    search, table = NeighborSearch(probe), probe.table
    if (originals := search.find_interpolated()) is not None:
        is_original = originals == np.arange(len(originals))
        count = int(np.count_nonzero(~is_original))
        return Finding(
            f"{count:,} rows are interpolated between other rows, as by SMOTE. The tests skip "
            "them, and each stays in the fold of its nearest original row. The score is still "
            "optimistic, so select before oversampling. dependence: none overrides this.",
            {"interpolated": count},
            {"group": encode_ranks(originals), "is_original": is_original},
            is_warning=True,
        )
    ids = search.find_replicates() if equal_row_ids is None else equal_row_ids
    if ids is None or not is_target_clustered(probe, ids):
        return None
    categories = probe.columns[table.categorical[probe.columns]].tolist()
    return Finding(
        f"The rows form {ids.max() + 1:,} clusters of near copies, like replicates of a specimen. "
        f"The tests and the folds count each cluster as one unit. {OVERRIDE_HINT}",
        {"clusters": int(ids.max()) + 1},
        {"group": ids},
        keys=tuple(j for j in categories if np.nanmax(table.values[j]) == ids.max())[:1],
        is_warning=True,
    )


def _describe_locations(probe: Probe, cells: Cells) -> Finding:
    first, second = sorted((probe.table.labels[j] for j in cells.columns), key=str)
    return Finding(
        f"The target and other columns are smooth fields over {first!r} and {second!r}. The tests "
        "allow for that, and the folds hold out spatial blocks. dependence: none overrides this.",
        {"coordinates": [first, second]},
        {"sequence": cells.ranks, "location": cells.location},
        keys=cells.columns,
    )


def _describe_series(probe: Probe, order: Order) -> Finding:
    label = None if order.column is None else probe.table.labels[order.column]
    source = "their own order" if order.column is None else f"the order of {label!r}"
    return Finding(
        f"The rows are a series in {source}: the target and other columns are autocorrelated, "
        "which the tests allow for. If the order is time, set columns.time to validate on later "
        "periods; dependence: none overrides this.",
        {"serial": True, "order_column": label},
        {"sequence": order.ranks},
    )
