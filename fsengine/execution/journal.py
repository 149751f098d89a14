"""The log of results from which a run resumes: immutable Arrow segments, with no pickle."""

import json
import logging
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, Protocol

import pyarrow as pa
import xxhash

from fsengine.execution.steps import Item, Step

logger = logging.getLogger("fsengine")
SUFFIX = ".arrow"


class Store(Protocol):
    """A directory whose files are written atomically."""

    def list_names(self) -> list[str]: ...
    def read_bytes(self, name: str, /) -> bytes: ...
    def write_bytes(self, name: str, content: bytes, /) -> None: ...
    def remove_entry(self, name: str, /) -> None: ...


class Journal:
    """Segments are named `SEQUENCE-HASH.arrow`. Without a `directory`, nothing is recorded."""

    def __init__(self, directory: Store | None = None) -> None:
        self.directory = directory
        names = directory.list_names() if directory else []
        self._unread_segments = deque(name for name in names if name.endswith(SUFFIX))
        self._sequence_number = max(
            (int(name[:8]) for name in self._unread_segments if name[:8].isdigit()), default=0
        )
        self._loaded_results: dict[Any, Any] = {}
        self.unsaved: dict[Item, Any] = {}

    def append_results(self, items: Sequence[Item], results: Sequence[Any]) -> None:
        if self.directory:
            self.unsaved.update(zip(items, results, strict=True))

    def pop_result(self, item: Item) -> Any:
        """Return the result that an earlier attempt recorded for `item`, or None.

        A replay requests results in write order, so segments are loaded on demand.
        """
        key = item.key if isinstance(item, Step) else item
        while key not in self._loaded_results and self._unread_segments:
            self._load_segment(self._unread_segments.popleft())
        result = self._loaded_results.pop(key, None)
        if isinstance(item, Step) and result is not None:
            return item.deserialize_result(result)
        return result

    def write_segment(self) -> int:
        """Write the unsaved results as one segment, and return their number."""
        if not self.directory or not self.unsaved:
            return 0
        content = _encode_segment(self.unsaved)
        # The hash keeps concurrent runs from overwriting each other, and detects corruption.
        name = f"{self._sequence_number + 1:08}-{xxhash.xxh3_128_hexdigest(content)}{SUFFIX}"
        self.directory.write_bytes(name, content)
        self._sequence_number += 1
        saved_count, self.unsaved = len(self.unsaved), {}
        return saved_count

    def _load_segment(self, name: str) -> None:
        assert self.directory
        try:
            content = self.directory.read_bytes(name)
        except FileNotFoundError:  # another run has pruned it
            return
        if name[9:] == xxhash.xxh3_128_hexdigest(content) + SUFFIX:
            self._loaded_results.update(_decode_segment(content))
        else:
            logger.warning("Dropped the damaged checkpoint %s; its scores are computed again", name)
            self.directory.remove_entry(name)


def _encode_segment(results: dict[Item, Any]) -> bytes:
    """Store subsets and scores as Arrow columns, and steps as JSON in the schema's metadata."""
    subsets = [item for item in results if not isinstance(item, Step)]
    steps = [
        [*item.key, item.serialize_result(result)]
        for item, result in results.items()
        if isinstance(item, Step)
    ]
    offsets = pa.array(accumulate(map(len, subsets), initial=0), pa.int32())
    members = pa.array(chain.from_iterable(subsets), pa.int32())
    table = pa.table(
        {
            "subset": pa.ListArray.from_arrays(offsets, members),
            "score": pa.array([results[subset] for subset in subsets], pa.float64()),
        },
        metadata={"jobs": json.dumps(steps)},
    )
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _decode_segment(content: bytes) -> dict[Any, Any]:
    table = pa.ipc.open_file(content).read_all()
    lists = table["subset"].combine_chunks()
    members = tuple(lists.values.to_numpy().tolist())
    subsets = (members[start:stop] for start, stop in pairwise(lists.offsets.to_numpy().tolist()))
    results: dict[Any, Any] = dict(zip(subsets, table["score"].to_numpy().tolist(), strict=True))
    for tag, arguments, result in json.loads(table.schema.metadata[b"jobs"]):
        results[tag, arguments] = result
    return results
