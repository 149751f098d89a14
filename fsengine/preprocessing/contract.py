"""Validation of the user's `expect` contract with pandera."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pandera.pandas as pandera
from pandera.config import ValidationDepth, config_context

from fsengine.errors import DataError, format_errors
from fsengine.io.column_names import ColumnResolver
from fsengine.io.exclusions import ExclusionReason
from fsengine.io.load import LoadedTable
from fsengine.io.violations import Violation
from fsengine.kernels.arrays import Array
from fsengine.preprocessing.encode import NUMERIC_DTYPES
from fsengine.spec.sections import Expectation

# The results of `pandas.api.types.infer_dtype` that each `expect.COLUMN.type` accepts.
_DTYPES_BY_TYPE = frozendict(
    number=NUMERIC_DTYPES,
    integer=NUMERIC_DTYPES,
    text={"string", "categorical"},
    boolean={"boolean"},
    date={"datetime64", "datetime", "date", "period"},
    duration={"timedelta64", "timedelta", "time"},
)
_COLUMN_PRESENCE_REASONS = {
    pandera.errors.SchemaErrorReason.COLUMN_NOT_IN_DATAFRAME,
    pandera.errors.SchemaErrorReason.COLUMN_NOT_IN_SCHEMA,
    pandera.errors.SchemaErrorReason.COLUMN_NOT_ORDERED,
}


def find_violations(frame: pd.DataFrame, expect: Any) -> list[Violation]:
    """`expect` is a dict of Expectation by column name, or a pandera schema."""
    if not isinstance(expect, dict):
        return _run_validation(frame, expect)[1]
    resolver, violations, expectations = ColumnResolver(frame.columns.tolist()), [], {}
    for name, expectation in expect.items():
        if (label := resolver.find_label(name)) is None:
            violations.append(Violation(f"expect: {resolver.format_not_found(name)}"))
        else:
            expectations[label] = expectation
    schema = pandera.DataFrameSchema(
        {label: _make_column_schema(frame[label], each) for label, each in expectations.items()}
    )
    return violations + _run_validation(frame[list(expectations)], schema)[1]


def apply_schema(loaded: LoadedTable, schema: Any) -> tuple[LoadedTable, Array | None]:
    """Return the output of a pandera schema, and the indices of its rows if it dropped any.

    Raise DataError if the frame violates the schema.
    """
    frame, weight = loaded.frame, loaded.weight
    schema = schema.to_schema() if hasattr(schema, "to_schema") else schema
    # pandera drops rows by index label, so one invalid row would remove all that share its label.
    reset_index = not frame.index.is_unique and getattr(schema, "index", None) is None
    indexed = frame.reset_index(drop=True) if reset_index else frame
    validated, violations = _run_validation(indexed, schema)
    if violations:
        raise DataError(format_errors("Bad data", list(map(str, violations))))
    if validated.empty:
        raise DataError("Bad data: the schema under expect drops every row or every column")
    rows = None
    if len(validated) < len(frame):
        rows = np.flatnonzero(indexed.index.isin(validated.index))
        weight = None if weight is None else weight[rows]
    if reset_index:
        validated = validated.set_axis(frame.index if rows is None else frame.index[rows])
    dropped = {k: ExclusionReason.DROPPED_BY_SCHEMA for k in frame.columns if k not in validated}
    excluded = {**loaded.excluded_columns, **dropped}
    return replace(loaded, frame=validated, weight=weight, excluded_columns=excluded), rows


def _run_validation(frame: pd.DataFrame, schema: Any) -> tuple[pd.DataFrame, list[Violation]]:
    """pandera's exception contains cell values, so only columns, checks and counts are returned."""
    resolver, row_counts = ColumnResolver(frame.columns.tolist()), Counter[str]()
    try:
        # Otherwise PANDERA_VALIDATION_ENABLED and PANDERA_VALIDATION_DEPTH could skip checks.
        with config_context(True, ValidationDepth.SCHEMA_AND_DATA):
            return schema.validate(frame, lazy=True), []
    except pandera.errors.SchemaErrors as errors:
        for error in errors.schema_errors:
            cases = error.failure_cases
            column = getattr(error.schema, "name", None)
            subject = "the table" if column is None else f"column {column!r}"
            if error.reason_code in _COLUMN_PRESENCE_REASONS:  # `cases` is the column's name
                subject = f"column {resolver.format_label(cases)}"
            row_count = len(cases) if isinstance(cases, pd.DataFrame) else 0
            row_counts[f"{subject} fails {_get_check_name(error)}"] += row_count
    return frame, [Violation(description, count) for description, count in row_counts.items()]


def _get_check_name(error: Any) -> str:
    """Return the failed check's name, spelled as in the spec."""
    return (
        str(getattr(error.check, "name", None) or error.check)
        .replace("not_nullable", "nullable: false")
        .replace("field_uniqueness", "unique")
    )


def _make_column_schema(values: pd.Series, expected: Expectation) -> pandera.Column:
    dtype = pd.api.types.infer_dtype(values.dropna())
    checks = []

    def add_check(name: str, predicate: Any) -> None:
        checks.append(pandera.Check(predicate, name=name))

    if expected.type in _DTYPES_BY_TYPE and dtype != "empty":
        add_check(f"type: {expected.type}", lambda _: dtype in _DTYPES_BY_TYPE[str(expected.type)])
    if expected.type == "integer" and dtype in NUMERIC_DTYPES:
        add_check("type: integer", lambda column: column % 1 == 0)
    if (minimum := expected.min) is not None:
        add_check(f"min: {minimum:g}", lambda column: pd.to_numeric(column, "coerce") >= minimum)
    if (maximum := expected.max) is not None:
        add_check(f"max: {maximum:g}", lambda column: pd.to_numeric(column, "coerce") <= maximum)
    if (allowed := expected.values) is not None:
        add_check("values", lambda column: _is_allowed(column, allowed))
    if expected.unique:  # as in SQL, nulls are distinct; pandera's `unique` counts them as equal
        add_check("unique", lambda column: ~column.duplicated(keep=False) | column.isna())
    return pandera.Column(checks=checks, nullable=expected.nullable)


def _is_allowed(column: pd.Series, allowed: list[Any]) -> pd.Series:
    """Also compare as numbers: YAML parses 01 as 1, while the column may hold the string "01"."""
    matches = column.isin([*allowed, *map(str, allowed)])
    if not matches.all() and pd.api.types.infer_dtype(column) == "string":
        numbers = [value for value in allowed if type(value) in (int, float)]
        matches |= pd.to_numeric(column, "coerce").isin(numbers)
    return matches
