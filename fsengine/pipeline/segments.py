"""A run with `by`: read the table once, split it, and run each segment as an ordinary selection."""

import logging
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd

from fsengine.errors import DataError, SpecError, format_message
from fsengine.execution.progress import Progress
from fsengine.execution.threads import limit_threads
from fsengine.io.column_names import ColumnResolver
from fsengine.io.frames import get_index_columns
from fsengine.io.loaded import LoadedTable
from fsengine.io.sampling.scan import Scanner
from fsengine.io.storage import Directory
from fsengine.kernels.arrays import Array
from fsengine.pipeline.run import (
    ProgressCallback,
    Run,
    get_worker_count,
    prepare_dataset,
    run_locally,
)
from fsengine.pipeline.segment_index import register_segments
from fsengine.preprocessing.ingest import Dataset
from fsengine.preprocessing.loading import load_validated
from fsengine.result.segments import Segments
from fsengine.result.selection import Selection
from fsengine.spec import Spec
from fsengine.spec.source import Source

logger = logging.getLogger("fsengine")

MAX_SEGMENTS = 10_000  # beyond this, `by` most likely names an id or a measurement


@dataclass(frozen=True, repr=False)
class Segment:
    """The inputs of one segment's run. `spec.output` is the segment's own directory, if any."""

    loaded: LoadedTable
    spec: Spec
    started: datetime

    def prepare_dataset(self) -> Dataset:
        return replace(prepare_dataset(self._sample_rows(), self.spec), started=self.started)

    def _sample_rows(self) -> LoadedTable:
        """Apply `data.sample`, as a run on only these rows would."""
        loaded, size = self.loaded, self.spec.data and self.spec.data.sample
        if not isinstance(size, int) or len(loaded.frame) <= size:
            return loaded
        assert self.spec.data
        source = self.spec.data.model_copy(update={"window": None, "columns": None})
        numbered = loaded.frame.set_index(pd.RangeIndex(len(loaded.frame)), append=True)
        sample = load_validated(numbered, self.spec.model_copy(update={"data": source, "by": None}))
        rows, weight = sample.frame.index.get_level_values(-1).to_numpy(), sample.weight
        if loaded.weight is not None:
            weight = loaded.weight[rows] * (1 if weight is None else weight)
        notes = [*loaded.metadata.get("notes", []), *sample.metadata["notes"]]
        metadata = loaded.metadata | sample.metadata | {"notes": notes}
        return replace(loaded.take_rows(rows), weight=weight, metadata=metadata)


class SegmentedTable:
    """A loaded table, with the rows, the number and the output directory of each segment."""

    def __init__(
        self,
        data: Any,
        spec: Spec,
        output: Directory | None,
        options: dict[str, Any] | None = None,
        scanner: Scanner | None = None,
    ) -> None:
        self.spec, self.output, self.started = spec, output, datetime.now(UTC)
        source = spec.data or Source()
        if isinstance(source.sample, int):  # it limits each segment, not the whole table
            source = source.model_copy(update={"sample": None})
        with limit_threads(get_worker_count(spec)):
            whole_spec = spec.model_copy(update={"data": spec.data and source})
            self.loaded = load_validated(data, whole_spec, options, scanner)
        self.label, self.rows = _group_rows(self.loaded.frame, spec.by)
        self.numbers: dict[Any, int] = {}
        self.outputs: dict[Any, Directory] = {}
        entries = register_segments(output, self.label, list(self.rows))
        for value, (number, name) in zip(self.rows, entries, strict=True):
            self.numbers[value] = number
            if output:
                self.outputs[value] = output / name

    def get_segment(self, value: Any) -> Segment:
        """Copy the rows of one segment."""
        loaded, rows, output = self.loaded, self.rows[value], self.outputs.get(value)
        weight, metadata = None, loaded.metadata
        fraction = len(rows) / len(loaded.frame)
        if loaded.weight is not None:
            fraction = loaded.weight[rows].sum() / loaded.weight.sum()
            weight = loaded.weight[rows] if np.ptp(loaded.weight[rows]) else None
        if "sampled" in metadata:
            metadata = metadata | {"sampled": len(rows)}
        subset = replace(
            loaded.take_rows(rows),
            rows_read=max(len(rows), round(fraction * loaded.rows_read)),  # estimated, if sampled
            weight=weight,
            metadata=metadata,
        )
        spec = self.spec.model_copy(update={"output": output and output.url})
        return Segment(subset, spec, self.started)

    def make_result(self, outcomes: Mapping[Any, Selection | Exception]) -> Segments:
        """Raise the first segment's error if no segment has a selection."""
        result = Segments(self.label, outcomes, self.numbers)
        if result:
            return result
        value, error = next(iter(result.errors.items()))
        if not isinstance(error, DataError | SpecError):
            raise error
        raise type(error)(
            format_message(
                t"None of the {len(outcomes):,} segments of {self.label!r} has a selection. "
                t"Segment {self.numbers[value]} ({value!r:private}): {error}"
            )
        )


def _group_rows(frame: pd.DataFrame, name: Any) -> tuple[Any, dict[Any, Array]]:
    """Return the label of the column `name`, and the row indices of each of its values."""
    if frame.empty:
        raise DataError("The table is empty")
    index_columns = get_index_columns(frame)
    resolver = ColumnResolver([*frame.columns, *index_columns])
    if (label := resolver.find_label(name)) is None:
        raise DataError(f"Bad data: by: {resolver.format_not_found(name)}")
    try:
        codes, values = pd.factorize(index_columns.get(label, frame.get(label)), sort=True)
    except TypeError, NotImplementedError:
        raise DataError(f"Bad data: by: {label!r} holds nested or incomparable values") from None
    if len(values) > MAX_SEGMENTS:
        raise DataError(
            f"Bad data: by: {label!r} has {len(values):,} values; the limit is {MAX_SEGMENTS:,}"
        )
    # A missing value has the code -1, which selects the final None.
    keys = [*map(_normalize_value, values.tolist()), None]
    groups = pd.Series(codes).groupby(codes % len(keys)).indices
    return label, {keys[code]: rows for code, rows in sorted(groups.items())}


def _normalize_value(value: Any) -> Any:
    """A missing value turns a column of integers into floats, which must not rename a segment."""
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def select_segments(data: Any, spec: Spec, on_progress: ProgressCallback | None) -> Segments:
    """Run the segments in turn, each on all threads. One segment's error does not stop the rest."""
    table = SegmentedTable(data, spec, Directory(spec.output) if spec.output else None)
    outcomes: dict[Any, Selection | Exception] = {}

    def report_progress(progress: Progress) -> None:
        if on_progress:
            stage = f"segment {len(outcomes) + 1} of {len(table.rows)}, {progress.stage}"
            fraction = (len(outcomes) + progress.fraction) / len(table.rows)
            on_progress(replace(progress, stage=stage, fraction=fraction, seconds_left=None))

    for value in table.rows:
        try:
            run = Run(table.get_segment(value).prepare_dataset(), table.outputs.get(value))
            outcomes[value] = run_locally(run, on_progress and report_progress)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # the frames hold the segment's table
            outcomes[value] = error
    result = table.make_result(outcomes)
    if result.errors:
        logger.warning("%d of %d segments have no selection", len(result.errors), len(table.rows))
    return result
