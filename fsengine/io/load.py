"""Loading of a source or a frame as the pandas frame that a run works on."""

import math
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fsengine.errors import DataError, SpecError, format_errors
from fsengine.io.column_names import ColumnResolver
from fsengine.io.formats.cells import CellParser, trim_cells
from fsengine.io.frames import convert_to_frame, get_index_columns
from fsengine.io.limits import REDUCE_MEMORY_HINT, check_memory, check_shape, release_memory
from fsengine.io.loaded import LoadedTable as LoadedTable
from fsengine.io.missing_values import MISSING_MARKERS
from fsengine.io.sampling.reservoir import ContractCheck, SamplingPlan
from fsengine.io.sampling.scan import Scanner, ScanResult, scan_stream
from fsengine.io.sampling.stratification import Stratifier, StratifyBy
from fsengine.io.sources.evolution import describe_schema_changes
from fsengine.io.sources.opening import open_lazy_frame, open_source
from fsengine.io.sources.scans import open_frame, select_frame_columns, to_arrow_column
from fsengine.io.sources.schemas import MixedTypesError
from fsengine.io.sources.sparse import SparseTable, screen_sparse_table
from fsengine.io.sources.stream import BATCH_CELLS, ColumnRequest, Stream
from fsengine.io.sources.window import WindowFilter, find_window_column
from fsengine.io.violations import raise_violations
from fsengine.spec import Spec
from fsengine.spec.source import Source

MAX_SMALL_FILE_BYTES = 256_000_000  # read in less time than a server or a cluster takes to start
MIN_CODE_FRACTION = 0.9  # of a text column's values must contain a digit for it to count as codes


def load_table(
    data: Any,
    spec: Spec,
    options: dict[str, Any] | None = None,
    check: ContractCheck | None = None,
    scanner: Scanner | None = None,
) -> LoadedTable:
    """Load the frame `data`, or `spec.data` if `data` is None.

    If the result is a sample, `check` has been applied to every row and found no violation.
    """
    if isinstance(data, LoadedTable):
        return data
    if isinstance(data, SparseTable):
        return screen_sparse_table(data, spec)
    if data is None and spec.data is None:
        raise SpecError("Bad spec: data: is required")
    source, plan = spec.data or Source(), _make_sampling_plan(spec, check)
    try:
        stream = (
            open_source(source, options) if data is None else open_lazy_frame(data, source.window)
        )
        if stream is None:
            return _load_frame(convert_to_frame(data), source, plan)
        return _load_stream(stream, spec, plan, scanner or Scanner(), options)
    except MemoryError:
        message = f"There is too little memory to read the table; {REDUCE_MEMORY_HINT}"
        raise DataError(message) from None


def _load_stream(
    stream: Stream, spec: Spec, plan: SamplingPlan, scanner: Scanner, options: dict[str, Any] | None
) -> LoadedTable:
    source, required = spec.data or Source(), [*plan.targets, *spec.columns.roles.values()]
    if stream.byte_count > MAX_SMALL_FILE_BYTES:  # fail before the pass
        _check_columns_exist("Bad data", required, _find_labels(stream, spec, required))
    result = _scan_with_uniform_types(stream, source, plan, scanner)
    labels = result.table.column_names
    _check_columns_exist("Bad data: data.columns", source.columns or (), labels)
    if result.plan:  # the sample has no rows without the target
        _check_columns_exist("Bad data", required, labels)
    frame, result = convert_to_frame(result.table), result._replace(table=None)
    if frame.size > BATCH_CELLS:
        release_memory()
    # An ignored column may exist only in files before the window, or only in a table's schema.
    find_label = ColumnResolver(frame.columns).find_label
    unseen = [name for name in spec.columns.ignore if find_label(name) is None]
    labels = stream.columns or []
    if unseen and source.window and source.paths:
        whole = open_source(source.model_copy(update={"window": None}), options)
        labels = _find_labels(whole, spec, unseen)
    for label in filter(None, map(ColumnResolver(labels).find_label, unseen)):
        frame[label] = math.nan
    loaded = _make_loaded_table(frame, result, source, stream.metadata, stream.window_filter)
    warnings = describe_schema_changes(stream, plan.request, result.absent_files)
    return replace(loaded, warnings=loaded.warnings + warnings, absent_rows=result.absent_rows)


def is_small_source(spec: Spec) -> bool:
    """Return whether the source is one local file below MAX_SMALL_FILE_BYTES."""
    if not isinstance(path := spec.data and spec.data.path, str):
        return False
    return os.path.isfile(path) and os.path.getsize(path) < MAX_SMALL_FILE_BYTES


def read_column_names(spec: Spec, options: dict[str, Any] | None = None) -> list[str]:
    """Return the source's column names, reading at most one batch."""
    stream = open_source((spec.data or Source()).model_copy(update={"window": None}), options)
    return _find_labels(stream, spec, ())


def _find_labels(stream: Stream, spec: Spec, names: Collection[Any]) -> list[str]:
    """Collect column names from the last partition backwards, until they include `names`."""
    request = ColumnRequest(as_text=(*spec.declared_text_columns, *spec.columns.ignore))
    labels = dict.fromkeys(stream.columns or ())
    for partition in reversed(stream.partitions):
        if labels and None not in map(ColumnResolver(labels).find_label, names):
            break
        schema = stream.schemas.get(partition.name) or next(partition.iter_batches(request)).schema
        labels |= dict.fromkeys(schema.names)
    return list(labels)


def _make_stratifiers(spec: Spec) -> tuple[Stratifier, ...]:
    roles = spec.columns.roles
    stratifiers = [Stratifier(roles["event"], StratifyBy.CLASS)] if "event" in roles else []
    for name in () if stratifiers else spec.targets:
        stratifiers.append(Stratifier(name, StratifyBy.NONZERO))
        if spec.task != "regression" and "exposure" not in roles:
            stratifiers.append(Stratifier(name, StratifyBy.CLASS, spec.task == "classification"))
    if "time" in roles and "group" not in roles:  # a sampled group includes all of its periods
        stratifiers.append(Stratifier(roles["time"], StratifyBy.PERIOD))
    if spec.by is not None:  # a small segment keeps its rows
        stratifiers.append(Stratifier(spec.by, StratifyBy.CLASS, is_declared=True))
    return tuple(stratifiers)


def _make_sampling_plan(spec: Spec, check: ContractCheck | None) -> SamplingPlan:
    source, roles, ignore = spec.data or Source(), spec.columns.roles, spec.columns.ignore
    is_pandera = not isinstance(spec.expect, dict)
    contract: dict[Any, Any] = getattr(spec.expect, "columns", {}) if is_pandera else spec.expect
    unique_columns = tuple(
        name
        for name, column in contract.items()
        if column.unique and not (is_pandera and (column.regex or not column.required))
    )
    grouped = [name for names in spec.columns.together.values() for name in names]
    grouped += [*spec.columns.group_columns, *([] if spec.by is None else [spec.by])]
    targets = tuple(spec.targets)
    required = ColumnResolver([*targets, *roles.values(), *spec.columns.force, *grouped, *contract])
    request = ColumnRequest(
        only=None if source.columns is None else (*source.columns, *required.labels, *ignore),
        # A pandera schema may check any column, including an ignored one.
        ignore=() if is_pandera else tuple(k for k in ignore if required.find_label(k) is None),
        as_text=(*spec.declared_text_columns, *ignore),
    )
    # With frequency weights a few rows may represent most cases, so sampling is opt-in.
    sample = source.sample or ("all" if "frequency" in roles else None)
    size, group = math.inf if sample == "all" else sample, roles.get("group")
    return SamplingPlan(
        request,
        size,
        targets,
        _make_stratifiers(spec),
        group,
        spec.seed,
        check,
        unique_columns,
        missing_values=tuple(source.missing),
        missing_labels=tuple(sorted(MISSING_MARKERS)),
        weights=tuple(roles[k] for k in ("weight", "exposure", "frequency") if k in roles),
    )


def _scan_with_uniform_types(
    stream: Stream, source: Source, plan: SamplingPlan, scanner: Scanner
) -> ScanResult:
    """Scan `stream`. Columns whose inferred types conflict are rescanned as text and parsed."""
    try:
        return scan_stream(stream, plan, scanner)
    except MixedTypesError as error:
        if not stream.infers_types:
            raise
        conflict = error.with_traceback(None)  # the traceback would keep the sample in memory
    request = replace(plan.request, mixed=tuple(conflict.columns))
    result = scan_stream(stream, replace(plan, request=request), scanner)
    table = result.table
    texts = {label: trim_cells(table[label].cast(pa.string())) for label in conflict.columns}
    parsed = {} if stream.has_typed_cells else CellParser(source, typed=False).parse_columns(texts)
    for label in texts if stream.has_typed_cells else ():
        with suppress(DataError):  # words among numbers stay text, as they do within one batch
            parsed |= CellParser(source, typed=False).parse_columns({label: texts[label]})
    for label, column in (texts | parsed).items():
        # Codes may be all digits in one file. Words in one and numbers in another are an error.
        spans_files = column is texts[label] and len(stream.partitions) > 1
        if (
            spans_files
            and pc.mean(pc.match_substring_regex(column, r"\d")).as_py() < MIN_CODE_FRACTION
        ):
            raise conflict
        table = table.set_column(table.column_names.index(label), label, column)
    return result._replace(table=table)


def _load_frame(frame: pd.DataFrame, source: Source, plan: SamplingPlan) -> LoadedTable:
    """Select rows by position, which preserves the frame's labels and dtypes."""
    window_filter = None
    if window := source.window:
        columns = get_index_columns(frame) | dict(frame.items())
        label = find_window_column(window, columns)
        values = pa.table({str(label): to_arrow_column(columns[label])})
        window_filter = WindowFilter.from_batches(window, [values])
        frame = frame.loc[np.asarray(window_filter.get_mask(values))]
    if source.columns is not None:
        _check_columns_exist("Bad data: data.columns", source.columns, frame.columns)
        frame = select_frame_columns(frame, ColumnRequest(plan.request.only))
    if len(frame) <= plan.get_row_budget(len(plan.request.select_labels(frame.columns))):
        check_shape(*frame.shape)
        check_memory(2 * frame.size)  # bytes, for the binned columns and their working copies
        return _make_loaded_table(
            frame, ScanResult(None, len(frame), {}, {}), source, {}, window_filter
        )
    _check_columns_exist("Bad data", (*plan.targets, *filter(None, [plan.group])), frame.columns)
    raise_violations(plan.check(frame) if plan.check else [])
    result = scan_stream(open_frame(frame), replace(plan, check=None, unique_columns=()), Scanner())
    return _make_loaded_table(frame.iloc[result.row_ids], result, source, {}, window_filter)


def _check_columns_exist(title: str, names: Collection[Any], labels: Any) -> None:
    resolver = ColumnResolver(labels)
    if missing := [name for name in names if resolver.find_label(name) is None]:
        errors = [resolver.format_not_found(name) for name in missing]
        raise DataError(format_errors(title, errors))


def _make_loaded_table(
    frame: pd.DataFrame,
    result: ScanResult,
    source: Source,
    metadata: dict[str, Any],
    window_filter: WindowFilter | None,
) -> LoadedTable:
    metadata = metadata | {"notes": (notes := list(metadata.get("notes", [])))}
    warnings = []
    if window := source.window:
        span = window.last if isinstance(window.last, str) else f"{window.last:g}"
        until = "" if window.until is None else f" up to {window.until}"
        notes.append(f"Only the last {span} of {window.column!r}{until} were read.")
        if window_filter and window_filter.has_future_rows:
            warnings.append(
                f"Rows whose {window.column!r} is in the future were left out of the window. "
                "To include them, set data.window.until."
            )
    if result.plan:
        metadata["sampled"] = len(frame)
        unit = "" if result.plan.group is None else ", as whole groups"
        notes.append(f"Of {result.rows_read:,} rows, a sample of {len(frame):,} was kept{unit}.")
        if result.weight is not None:
            notes.append("It holds more than their share of rare rows, which are weighed back.")
    metadata = metadata if any(metadata.values()) else {}
    return LoadedTable(frame, result.rows_read, result.weight, metadata=metadata, warnings=warnings)
