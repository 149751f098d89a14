"""Generate a starter spec. It holds no cell values, because specs are stored on a server."""

import os
import re
from pathlib import Path

import pandas as pd
import yaml

from fsengine.errors import SpecError
from fsengine.io.load import load_table
from fsengine.preprocessing.encode import encode_column
from fsengine.preprocessing.ingest import ingest
from fsengine.preprocessing.parsing import parse_frame
from fsengine.preprocessing.table import ColumnKind
from fsengine.spec import Spec

OPTIONAL_FIELDS_TEMPLATE = """
# columns:
#   ignore: [notes]         # never features
#   force: [age]            # always features
#   group: customer_id      # rows of one group never straddle a split
#   time: week              # train on the past, validate on the future
# size: {max: 20}
# assess: {folds: 5}        # an honest score, from repeating the selection in outer folds
# leaks: exclude            # for unattended runs; or fail

# The contract: a run stops before any search if the table breaks it.
"""


def write_starter_spec(data: str, target: str, file: Path | None) -> Path:
    """Write the spec to `file`, by default named after `data`, and return its path."""
    stem = re.split(r"[*?\[.]", Path(data).name)[0].rstrip("-_")
    stem = stem or Path(data).absolute().parent.name
    file = file or Path(f"{stem}.yaml")
    if file.exists():
        raise SpecError(f"{file} exists already; name another file with --output")
    spec = Spec.parse({"data": data, "target": target})
    loaded = load_table(None, spec)
    dataset = ingest(loaded, spec)
    contract = {}
    for label, column in parse_frame(loaded.frame, spec).items():
        column_type = _infer_contract_type(column)
        # The contract is checked on every row, and rows outside a sample may have missing values.
        nullable = "sampled" in loaded.metadata or bool(column.isna().any())
        contract[str(label)] = ({"type": column_type} if column_type else {}) | {
            "nullable": nullable
        }
    fields = {
        "data": data if "://" in data else os.path.relpath(data, file.parent),
        "target": dataset.target,
        "task": "classification" if dataset.table.class_count else "regression",
        "output": f"runs/{stem}",
    }
    text = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True) + OPTIONAL_FIELDS_TEMPLATE
    text += yaml.safe_dump(
        {"expect": contract}, sort_keys=False, allow_unicode=True, default_flow_style=None
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    return file


def _infer_contract_type(column: pd.Series) -> str | None:
    """The value for `expect.COLUMN.type`, or None if no type describes the column."""
    if column.isna().all():
        return None
    if column.dtype.kind == "b":
        return "boolean"
    kind = encode_column(column).kind
    if kind == ColumnKind.NUMBER:
        if column.dtype == "category":  # ordered levels, encoded by their rank
            return None
        if column.dtype.kind == "O" and column.dropna().map(type).eq(bool).all():
            return "boolean"
    return None if kind == ColumnKind.NESTED else str(kind)
