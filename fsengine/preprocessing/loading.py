"""Load a table and validate the contract on every row, including those outside the sample."""

from functools import partial
from typing import Any

import pandas as pd

from fsengine.io.frames import convert_to_frame
from fsengine.io.load import LoadedTable, load_table
from fsengine.io.sampling.scan import Scanner
from fsengine.io.sources.stream import ColumnRequest
from fsengine.io.violations import Violation
from fsengine.preprocessing.parsing import parse_frame
from fsengine.spec import Spec
lazy from fsengine.preprocessing.contract import find_violations


def load_validated(
    data: Any, spec: Spec, options: dict[str, Any] | None = None, scanner: Scanner | None = None
) -> LoadedTable:
    """A table that is not sampled is validated by `ingest`, which lists all errors together."""
    check = partial(_find_batch_violations, spec) if spec.expect != {} else None
    return load_table(data, spec, options, check, scanner)


def _find_batch_violations(spec: Spec, batch: Any) -> list[Violation]:
    frame = batch if isinstance(batch, pd.DataFrame) else convert_to_frame(batch)
    if isinstance(spec.expect, dict):
        labels = ColumnRequest(tuple(spec.expect)).select_labels(frame.columns)
        frame = pd.DataFrame(
            parse_frame(frame.loc[:, frame.columns.isin(labels)], spec), copy=False
        )
    return find_violations(frame, spec.expect)
