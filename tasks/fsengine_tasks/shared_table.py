"""Passes the table to worker processes as one file, which each process loads once."""

import io
import json
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pandas as pd

from fsengine.errors import SpecError
from fsengine.io.storage import Directory
from fsengine.preprocessing.problem import Problem
from fsengine.preprocessing.table import ROW_FIELDS, ColumnKind, Table, Target
from fsengine.spec import Spec
from fsengine_tasks.storage import get_storage_options

_problem_cache: dict[str, Problem] = {}
_cache_lock = threading.Lock()


class ProblemReference:
    """The location of a serialized `Problem`, which is sent with each task instead of the data."""

    __slots__ = ("checkpoints_url", "file_name", "spec", "url")

    def __init__(self, url: str, file_name: str, spec: Spec, checkpoints_url: str | None) -> None:
        self.url, self.file_name = url, file_name
        self.spec, self.checkpoints_url = spec, checkpoints_url

    def load(self) -> Problem:
        with _cache_lock:
            if self.file_name not in _problem_cache:
                for evicted in list(_problem_cache)[:-1]:  # a cluster's workers outlive the runs
                    del _problem_cache[evicted]
                _problem_cache[self.file_name] = self._read_problem()
            return _problem_cache[self.file_name]

    def _read_problem(self) -> Problem:
        options = get_storage_options(self.spec)
        try:
            arrays = np.load(io.BytesIO(Directory(self.url, options).read_bytes(self.file_name)))
        except FileNotFoundError:
            raise SpecError(
                f"A worker cannot access {self.url}; `output` must be shared with it"
            ) from None
        header = json.loads(arrays["header"].item())
        labels, input_labels = (
            [tuple(label) if isinstance(label, list) else label for label in header[key]]
            for key in ("labels", "input_labels")
        )
        first_target, *extra_targets = (
            Target(arrays[f"target{index}"], class_count, class_names, limits and tuple(limits))
            for index, (class_count, class_names, limits) in enumerate(header["targets"])
        )
        table = Table(
            labels=labels,
            values=[arrays[f"column{index}"] for index in range(len(labels))],
            kinds=list(map(ColumnKind, header["kinds"])),
            key_labels=tuple(labels[index] for index in header["key_indices"]),
            input_labels=tuple(input_labels),
            screened_out_count=header["screened_out_count"],
            level_names={
                labels[index]: pd.Index(names, dtype="category" if is_categorical else None)
                for index, names, is_categorical in header["level_names"]
            },
            extra_targets=tuple(extra_targets),
            **first_target._asdict(),
            **{name: arrays[name] for name in ROW_FIELDS if name in arrays},
        )
        checkpoints = Directory(self.checkpoints_url, options) if self.checkpoints_url else None
        return Problem(table, self.spec, header["forced"], header["items"], checkpoints)


def _serialize_problem(problem: Problem) -> bytes:
    table, targets = problem.table, list(problem.table.split_by_target())
    header = {
        "labels": table.labels,
        "input_labels": table.input_labels,
        "kinds": table.kinds,
        "key_indices": [j for j, label in enumerate(table.labels) if label in table.key_labels],
        "screened_out_count": table.screened_out_count,
        "level_names": [
            [index, list(names), isinstance(names, pd.CategoricalIndex)]
            for index, label in enumerate(table.labels)
            if (names := table.level_names.get(label)) is not None
        ],
        "targets": [
            [t.class_count, list(t.class_names) if t.class_count else None, t.target_limits]
            for t in targets
        ],
        "forced": problem.forced,
        "items": problem.items,
    }
    arrays: dict[str, Any] = {f"column{index}": array for index, array in enumerate(table.values)}
    arrays |= {name: array for name in ROW_FIELDS if (array := getattr(table, name)) is not None}
    del arrays["target"]
    arrays |= {f"target{index}": view.target for index, view in enumerate(targets)}
    buffer = io.BytesIO()
    np.savez(buffer, header=json.dumps(header, default=str), **arrays)
    return buffer.getvalue()


@contextmanager
def share_problem(problem: Problem, output: Directory) -> Iterator[ProblemReference]:
    """Write a file for the duration of the block: under `output` only for a remote cluster."""
    file_name = f"table-{uuid.uuid4().hex}.npz"
    with ExitStack() as stack:
        if problem.spec.runner.address:
            directory = problem.checkpoints or output
            stack.callback(directory.remove_entry, file_name)
        else:
            path = stack.enter_context(tempfile.TemporaryDirectory(prefix="fsengine-"))
            directory = Directory(path)
        directory.write_bytes(file_name, _serialize_problem(problem))
        checkpoints_url = problem.checkpoints.url if problem.checkpoints else None
        yield ProblemReference(directory.url, file_name, problem.spec, checkpoints_url)
