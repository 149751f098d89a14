"""The flow that compares several specs on one table."""

import time
from pathlib import Path
from typing import Any

import pandas as pd
from prefect.artifacts import create_table_artifact

from fsengine.pipeline.comparison import Comparison
from fsengine.spec.gate import Gate
from fsengine_flows.request import Request, read_request, redact_parameter
from fsengine_flows.selection import run_selection
from fsengine_tasks.artifacts import create_artifact, escape_table_cell
from fsengine_tasks.internals import RedactingFlow, quote_argument
from fsengine_tasks.redaction import define_task, redact_errors
from fsengine_tasks.storage import get_source_options


@define_task("hold-out", retry=True)
def _split_holdout(requests: list[Request]) -> Comparison:
    specs = [request.spec for request in requests]
    return Comparison(requests[0].frame, specs, get_source_options(specs[0]))


@define_task("judge")
def _score_holdout(comparison: Comparison, features: list[Any] | None) -> float:
    return comparison.score_features(features)


def _compare_methods(specs: list[Any] | dict[str, Any], data: Any = None) -> pd.DataFrame:
    """Run each spec on the same training rows, and score its features on the same held-out rows.

    Args:
        specs: Specs or their files; as a mapping, the keys name them.
        data: A frame or a path that overrides the specs' `data`.

    Returns:
        A row for each spec and one for all columns: `spec`, `searched`, `features`, `score`,
        `score_name`, `seconds`, `reused`, and the `held_out` value of `metric`.

    Raises:
        SpecError: A spec is malformed, or the specs cannot be compared.
        DataError: The table cannot be used.
    """
    if not isinstance(specs, dict):
        stems = [Path(spec).stem if isinstance(spec, str | Path) else "spec" for spec in specs]
        names = [
            f"{stem} {n}" if stems.count(stem) > 1 else stem for n, stem in enumerate(stems, 1)
        ]
        specs = dict(zip(names, specs, strict=True))
    parse_spec = redact_errors(read_request)
    requests = [parse_spec(spec) for spec in specs.values()]
    if data is not None:
        requests = [parse_spec(dict(request.spec) | {"data": data}) for request in requests]
    for request in requests:
        request.spec.check_unsegmented("compare")
    comparison = _split_holdout(quote_argument(requests))

    rows = []
    for name, request in zip(specs, requests, strict=True):
        started = time.perf_counter()
        frame, spec = comparison.get_run_inputs(request.spec)
        # A comparison has no downstream consumers, so it needs neither the gate nor events.
        spec = spec.model_copy(update={"gate": Gate(enabled=False)})
        selection = run_selection(Request(frame, spec), notify=False)
        rows.append(
            {
                "spec": name,
                "searched": selection.searched,
                "features": selection.features,
                "score": selection.score,
                "score_name": selection.score_name,
                "seconds": time.perf_counter() - started,
                "reused": selection.evaluations["reused"],
                "held_out": _score_holdout(comparison, selection.features),
            }
        )
    rows.append({"spec": "all columns", "held_out": _score_holdout(comparison, None)})
    escaped_rows = [{key: escape_table_cell(value) for key, value in row.items()} for row in rows]
    create_artifact(create_table_artifact, escaped_rows, "fsengine-comparison")
    return pd.DataFrame(rows).assign(metric=comparison.metric)


compare_methods = RedactingFlow.from_function(
    _compare_methods, redact_parameter, name="compare-methods"
)
