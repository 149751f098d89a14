"""Serialization of a Reservoir as .npz without pickle, so that an interrupted pass can resume."""

import io
import json
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from fsengine.io.sampling.reservoir import Chunk, Reservoir, SamplingPlan
from fsengine.io.sampling.stratification import RowCounts


def serialize_reservoir(reservoir: Reservoir) -> bytes:
    arrays: dict[str, Any] = {}

    def store_array(value: Any) -> str:
        """Store an array or an Arrow table, and return its name for the JSON manifest."""
        if isinstance(value, pa.Table):
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), value.schema) as writer:
                writer.write_table(value)
            value = np.frombuffer(sink.getvalue(), np.uint8)
        arrays[name := str(len(arrays))] = value
        return name

    counts = reservoir.counts
    manifest = {
        "chunks": reservoir.chunks,
        "counts": [counts.row_count, counts.labeled_row_count, counts.max_strata],
        "histogram": counts.hash_histogram,
        "sizes": {key: list(sizes.items()) for key, sizes in counts.stratum_sizes.items()},
        "state": [float(reservoir.cutoff), reservoir.is_sampling, reservoir.column_count],
        "types": [[k, pa.schema(types).empty_table()] for k, types in reservoir.partition_types],
        "digests": list(reservoir.digests.items()),
        "violations": reservoir.violations,
        "value_ids": list(reservoir.value_ids.items()),
    }
    text = json.dumps(manifest, default=store_array)
    np.savez(buffer := io.BytesIO(), manifest=text, **arrays)
    return buffer.getvalue()


def deserialize_reservoir(content: bytes, plan: SamplingPlan) -> Reservoir:
    """Raises ValueError, EOFError or BadZipFile if `content` is corrupt or in another format."""
    arrays = np.load(io.BytesIO(content))
    if "manifest" not in arrays:
        raise ValueError("The checkpoint has no manifest")
    manifest = json.loads(arrays["manifest"].item())

    def read_table(name: str) -> pa.Table:
        return pa.ipc.open_stream(pa.py_buffer(arrays[name])).read_all()

    row_count, labeled_row_count, max_strata = manifest["counts"]
    sizes = {key: Counter(dict(pairs)) for key, pairs in manifest["sizes"].items()}
    cutoff, is_sampling, column_count = manifest["state"]
    return Reservoir(
        plan,
        [
            Chunk(read_table(t), arrays[ids], keys and arrays[keys])
            for t, ids, keys in manifest["chunks"]
        ],
        RowCounts(row_count, labeled_row_count, sizes, max_strata, arrays[manifest["histogram"]]),
        cutoff,
        is_sampling,
        column_count,
        [(k, {f.name: f.type for f in read_table(name).schema}) for k, name in manifest["types"]],
        {index: tuple(digest) for index, digest in manifest["digests"]},
        Counter(manifest["violations"]),
        {column: [arrays[name] for name in names] for column, names in manifest["value_ids"]},
    )
