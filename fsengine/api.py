"""`select`, `rank` and `score`: the engine in the caller's own process, without Prefect."""

import os
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Unpack, overload

import numpy as np
import pandas as pd

from fsengine.errors import DataError, SpecError, format_errors
from fsengine.execution.progress import Progress
from fsengine.execution.threads import limit_threads
from fsengine.fitness import get_fitness
from fsengine.fitness.base import Fitness
from fsengine.inference.multiple_testing import compute_q_values
from fsengine.io.column_names import ColumnResolver
from fsengine.io.exclusions import ExclusionReason
from fsengine.io.sources.sparse import is_sparse
from fsengine.io.storage import Directory
from fsengine.model_selection.user_folds import attach_user_inputs
from fsengine.pipeline.run import (
    ProgressCallback,
    Run,
    get_worker_count,
    prepare_dataset,
    run_locally,
)
from fsengine.pipeline.segments import select_segments
from fsengine.preprocessing.array_inputs import (
    attach_columns,
    check_index_alignment,
    is_array_like_target,
)
from fsengine.preprocessing.ingest import Dataset, ingest
from fsengine.preprocessing.problem import Problem
from fsengine.rankers import rank_columns
from fsengine.result.segments import Segments
from fsengine.result.selection import Selection
from fsengine.spec import Spec
from fsengine.spec.base import Label
from fsengine.spec.keywords import SpecFields
from fsengine.spec.model import merge_sources
from fsengine.spec.source import Source
lazy from fsengine.report.terminal import display_progress

# A subset may name a column that was excluded for these reasons; it cannot change the score.
_UNINFORMATIVE_REASONS = (ExclusionReason.CONSTANT, ExclusionReason.EMPTY)


def parse_call(data: Any, target: Any, fields: Mapping[str, Any]) -> tuple[Any, Spec]:
    """Split a call's arguments into the in-memory table, if any, and a spec with no cell values."""
    fields = dict(fields)
    base_spec = fields.pop("spec", None) or {}
    if isinstance(data, Spec):
        data, base_spec = None, data
    if isinstance(base_spec, str | os.PathLike):
        base_spec = Spec.load(base_spec)
    fields = dict(base_spec) | fields
    is_path_list = isinstance(data, list | tuple) and all(
        isinstance(item, str | os.PathLike) for item in data
    )
    if is_path_list or isinstance(data, str | os.PathLike | dict | Source):
        data, fields["data"] = None, merge_sources(fields.get("data"), data)
    if is_array_like_target(target, data):
        if data is None:
            raise SpecError("Bad spec: target must be a column name when data is a file")
        check_index_alignment(data, target)
        data, labels = attach_columns(data, {"target": target}, fields.get("columns"))
        fields |= labels
    elif is_sparse(data) or isinstance(data, np.ndarray):
        raise SpecError("Bad spec: an array has no column names, so target must be the values")
    elif target is not None:
        fields["target"] = target.tolist() if isinstance(target, pd.Index) else target
    return data, Spec.parse(fields)


@overload
def select(
    data: Any = None,
    target: Any = None,
    *,
    by: None = None,
    progress: bool | Callable[[Progress], None] | None = None,
    **fields: Unpack[SpecFields],
) -> Selection: ...
@overload
def select(
    data: Any = None,
    target: Any = None,
    *,
    by: Label,
    progress: bool | Callable[[Progress], None] | None = None,
    **fields: Unpack[SpecFields],
) -> Segments: ...
def select(
    data: Any = None,
    target: Any = None,
    *,
    by: Label | None = None,
    progress: bool | Callable[[Progress], None] | None = None,
    **fields: Unpack[SpecFields],
) -> Selection | Segments:
    """Select the columns that matter for `target`.

    Parameters
    ----------
    data : frame, array, path or Spec
        A pandas, Arrow or Polars frame; a path, a URL, a list of them or the keys of the spec's
        `data`; or a whole `Spec`. With the target's values in `target`, also a 2-D array or a
        sparse matrix, whose columns are numbered from 0.
    target : label, list of labels, Series or array
        The column to predict, or several that share one feature list. Or the target's values, in
        row order; a frame or a 2-D array holds several targets.
    by : label, optional
        A column; each of its values gets its own selection.
    progress : bool or callable, optional
        Whether to draw a progress bar, by default if stderr is a terminal; or a callback that
        receives each `Progress`.
    **fields
        The fields of `Spec`, which describes each: `task`, `columns`, `expect`, `dependence`,
        `bins`, `screen`, `search`, `fitness`, `estimator`, `scoring`, `cv`, `tolerance`, `goal`,
        `size`, `confirm`, `assess`, `leaks`, `keep_previous`, `gate`, `budget`, `seed`, `runner`
        and `output`. They override those of `spec`, which is a `Spec`, a dict or the path of a
        YAML file.

    Returns
    -------
    Selection or Segments
        The features, the best list of each size, and a verdict for every column. With `by`, a
        mapping from each of its values to such a selection.

    Raises
    ------
    SpecError
        A field is unknown or malformed, or a method does not support a role or target type.
    DataError
        The table cannot be read, lacks a named column, violates `expect` or a limit, or has an
        unusable target; or it contains a leak under `leaks="fail"`.
    Rejected
        The gate detected a collapse; the selection stored in `output` is unchanged.

    Examples
    --------
    >>> from fsengine.demo import surface
    >>> table = surface(rows=2000)
    >>> sorted(select(table, target="z").features)
    ['x', 'y']
    >>> sorted(select(table.drop(columns="z"), table["z"]).features)
    ['x', 'y']
    """
    frame, spec = parse_call(data, target, fields if by is None else {**fields, "by": by})
    if spec.credentials:
        raise SpecError(
            "Bad spec: credentials names a Prefect block, which only a flow can read; use "
            "`fsengine run`, or put the credentials in the environment"
        )
    if callable(progress):
        return _run_spec(frame, spec, progress)
    if not (sys.stderr.isatty() if progress is None else progress):
        return _run_spec(frame, spec, None)
    with display_progress() as on_progress:
        return _run_spec(frame, spec, on_progress)


def _run_spec(frame: Any, spec: Spec, on_progress: ProgressCallback | None) -> Selection | Segments:
    if spec.by is not None:
        return select_segments(frame, spec, on_progress)
    output = Directory(spec.output) if spec.output else None
    return run_locally(Run(prepare_dataset(frame, spec), output), on_progress)


def score(
    data: Any, features: Sequence[Hashable] | str, target: Any, **fields: Unpack[SpecFields]
) -> float:
    """Return one subset's fitness, as a search with the same fields would compute it.

    Parameters
    ----------
    data : frame, array, path or Spec
        As for `select`.
    features : label or list of labels
        The subset. A constant or empty column in it is ignored.
    target : label, list of labels, Series or array
        As for `select`.
    **fields
        As for `select`. `fitness` is `information` by default.

    Returns
    -------
    float
        Higher is better.

    Raises
    ------
    SpecError
        A field is unknown or malformed, or the fitness does not support a role or target type.
    DataError
        As for `select`, or a feature is not in the table, has a role or was set aside.

    Examples
    --------
    >>> from fsengine.demo import surface
    >>> table = surface(rows=2000)
    >>> score(table, ["x", "y"], target="z") > score(table, ["x", "noise_1"], target="z")
    True
    """
    frame, spec = parse_call(data, target, {"search": "forward", **fields})
    spec.check_unsegmented("score")
    with limit_threads(get_worker_count(spec)):
        dataset = attach_user_inputs(ingest(frame, spec))
        subset = [features] if isinstance(features, str) else features
        return score_subsets(dataset, get_fitness(Problem.from_dataset(dataset)), [subset])[0]


def score_subsets(
    dataset: Dataset, fitness: Fitness, subsets: Sequence[Sequence[Hashable]]
) -> list[float]:
    """Score subsets of column names. Raise DataError for names that are unknown or excluded."""
    resolver, column_indices = ColumnResolver(dataset.labels), dataset.table.column_indices
    exclusions = dataset.set_aside | dataset.ignored
    labels = {name: resolver.find_label(name) for subset in subsets for name in subset}
    errors = [resolver.format_not_found(name) for name, label in labels.items() if label is None]
    errors += [
        f"{label!r} is not a candidate feature: {exclusions[label]}"
        for label in labels.values()
        if label in exclusions and exclusions[label] not in _UNINFORMATIVE_REASONS
    ]
    if errors:
        raise DataError(format_errors("Cannot score", errors))
    indices = {
        name: column_indices[label] for name, label in labels.items() if label in column_indices
    }
    with limit_threads(1):
        return fitness(
            [sorted({indices[name] for name in subset if name in indices}) for subset in subsets]
        )


def rank(
    data: Any,
    target: Any,
    by: Any = "information",
    top: int | None = None,
    **fields: Unpack[SpecFields],
) -> pd.DataFrame:
    """Rank the columns by their relevance to `target`.

    Parameters
    ----------
    data : frame, array, path or Spec
        As for `select`.
    target : label, list of labels, Series or array
        As for `select`.
    by : str or dict
        A ranker's name, or its `kind` with its options.
    top : int, optional
        The number of columns to return; by default all usable ones.
    **fields
        As for `select`.

    Returns
    -------
    DataFrame
        One row per column, best first: `feature`, `score`, and the ranker's other outputs, such as
        `correlation`, `coefficient`, `partner`, `p_value` and Benjamini-Hochberg's `p_adjusted`.

    Raises
    ------
    SpecError
        A field or the ranker is unknown, or the ranker does not support a role or target type.
    DataError
        As for `select`, or no column can be used.

    Examples
    --------
    >>> from fsengine.demo import surface
    >>> sorted(rank(surface(rows=2000), target="z", by="jmi", top=2)["feature"])
    ['x', 'y']
    """
    screen = {"by": by, "top": sys.maxsize if top is None else top}
    frame, spec = parse_call(data, target, {**fields, "screen": screen})
    spec.check_unsegmented("rank")
    assert spec.screen
    with limit_threads(get_worker_count(spec)):
        table = attach_user_inputs(ingest(frame, spec)).table
        if not table.column_count:
            raise DataError("Bad data: every column was set aside, so there is nothing to rank")
        ranking = rank_columns(table, spec.screen.by, spec, top)
    details = dict(ranking.details)
    if (log_p := details.pop("log_p", None)) is not None:
        details |= {"p_value": np.exp(log_p), "p_adjusted": compute_q_values(log_p, len(log_p))}
    labels = pd.Series([table.labels[index] for index in ranking.order], dtype=object)
    columns = {"feature": labels.infer_objects(), "score": ranking.scores, **details}
    return pd.DataFrame(columns).iloc[:top]
