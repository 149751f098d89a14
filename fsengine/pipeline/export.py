"""Stream a source to a file, keeping only a selection's features."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from fsengine.errors import SpecError
from fsengine.io.formats.write import write_frames
from fsengine.io.frames import convert_arrow_to_pandas
from fsengine.io.sources.opening import iter_uniform_batches, open_source
from fsengine.io.sources.stream import ColumnRequest
from fsengine.result.applying import get_text_columns
from fsengine.result.selection import Selection
from fsengine.spec.source import Source


def export_features(
    selection: Selection, source: str, output: str, keep: Sequence[str]
) -> tuple[int, int]:
    """Write the features and the `keep` columns; return the row count and the column count."""
    stream = open_source(Source.from_stored(selection.spec.get("data", {}), source))
    inputs = [source, *(partition.name for partition in stream.partitions)]
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise SpecError("--output is the input file itself, whose other columns would be lost")
    text_columns = get_text_columns(selection.features, selection.kinds, selection.spec)
    request = ColumnRequest((*selection.features, *keep), (), tuple(text_columns), verbatim=True)
    row_counts, column_count = Counter[str](), 0

    def iter_frames() -> Iterator[pd.DataFrame]:
        nonlocal column_count
        for partition, batch in iter_uniform_batches(stream, request):
            frame = convert_arrow_to_pandas(batch, exact=True)
            for index in (batch.schema.pandas_metadata or {}).get("index_columns", []):
                # pandas stores a RangeIndex as its bounds, which cover the whole partition.
                if isinstance(index, dict) and index["name"]:
                    full_index = pd.RangeIndex(index["start"], index["stop"], index["step"])
                    batch_index = full_index[row_counts[partition] :][: len(frame)]
                    if len(batch_index) == len(frame):
                        frame.index = batch_index.rename(index["name"])
            projected = selection.apply(frame, keep)
            row_counts[partition] += len(frame)
            column_count = projected.shape[1]
            yield projected

    write_frames(iter_frames(), output)
    return row_counts.total(), column_count
