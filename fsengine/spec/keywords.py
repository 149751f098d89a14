"""The spec's fields as typed keyword arguments, for editors and type checkers."""

import os
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from fsengine.spec.gate import Gate
from fsengine.spec.model import Spec
from fsengine.spec.sections import Assess, Bins, Budget, Columns, Confirm, Runner, Screen, Size

type FieldMapping = Mapping[str, Any]


class SpecFields(TypedDict, total=False):
    """`Spec` documents each field. None selects the default."""

    spec: Spec | FieldMapping | str | os.PathLike[str] | None
    task: Literal["classification", "regression"] | None
    columns: Columns | FieldMapping | None
    expect: Any
    dependence: Literal["auto", "none"] | None
    bins: Bins | FieldMapping | int | str | None
    screen: Screen | FieldMapping | None
    search: Any
    fitness: Any
    estimator: Any
    scoring: Any
    cv: Any
    tolerance: float | None
    goal: Literal["minimal", "proven", "all-relevant"] | None
    size: Size | FieldMapping | int | None
    confirm: Confirm | FieldMapping | bool | None
    assess: Assess | FieldMapping | bool | int | None
    leaks: Literal["auto", "warn", "exclude", "fail"] | None
    keep_previous: bool | None
    gate: Gate | FieldMapping | bool | None
    budget: Budget | FieldMapping | None
    seed: int | None
    runner: Runner | FieldMapping | str | None
    output: str | os.PathLike[str] | None
