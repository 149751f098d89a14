"""The user's own estimator, scorer and cross-validation."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, Field, PlainSerializer, WithJsonSchema, model_validator
lazy from sklearn.base import clone

from fsengine.spec.base import SpecModel
from fsengine.spec.python_objects import check_lightgbm_params, describe_object, get_estimator_class

MAX_FOLDS = 100
SPAN_PATTERN = re.compile(r"([1-9]\d*) ?(second|minute|hour|day|week|month|year)s?")


def parse_span(value: str | float) -> dict[str, int] | None:
    """`90 days` as keyword arguments for `pandas.DateOffset`; None if `value` is no span."""
    match = SPAN_PATTERN.fullmatch(str(value).lower())
    return {f"{match[2]}s": int(match[1])} if match else None


def _validate_span(value: str | float) -> str | float:
    if not (parse_span(value) if isinstance(value, str) else value > 0):
        raise ValueError("must be a span such as 12 hours, 90 days or 6 months, or a number")
    return value


def _validate_scoring(value: Any) -> Any:
    if not isinstance(value, str) and not callable(value):
        raise ValueError("must be a scorer's name, or in Python a scorer or a callable")
    return value


def _validate_folds(value: Any) -> Any:
    if isinstance(value, str) and value.isdecimal():  # from a form or an environment variable
        value = int(value)
    if isinstance(value, Integral):
        if not 2 <= int(value) <= MAX_FOLDS:
            raise ValueError(f"should be from 2 to {MAX_FOLDS}")
        return int(value)
    if not isinstance(value, str | dict) and hasattr(value, "split"):
        return value
    if not isinstance(value, str | dict) and isinstance(value, Iterable):
        pairs = list(value)  # a generator can be read only once
        if pairs and all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            return [(np.asarray(train), np.asarray(valid)) for train, valid in pairs]
    raise ValueError("must be a number, or in Python a splitter or (train, validation) index pairs")


def _serialize_object(value: Any) -> Any:
    return value if isinstance(value, str | int) else describe_object(value)


_AS_DESCRIPTION = PlainSerializer(_serialize_object, when_used="json")
Span = Annotated[str | float, AfterValidator(_validate_span)]
EstimatorSource = Annotated[Any, _AS_DESCRIPTION, WithJsonSchema({"type": "string"})]
Scoring = Annotated[EstimatorSource, AfterValidator(_validate_scoring)]
Folds = Annotated[
    Any,
    AfterValidator(_validate_folds),
    _AS_DESCRIPTION,
    WithJsonSchema({"type": "integer", "minimum": 2, "maximum": MAX_FOLDS}),
]


def make_estimator(source: Any, params: dict[str, Any]) -> Any:
    """A new, unfitted estimator from a class name or an instance."""
    try:
        if isinstance(source, str):
            model = get_estimator_class(source)(**params)
        else:
            model = clone(source)
            model.set_params(**params)
    except TypeError as error:
        raise ValueError(f"cannot construct the estimator: {error}") from None
    for component in (model, *model.get_params().values()):
        if type(component).__module__.startswith("lightgbm"):  # it accepts any keyword
            wrapper_params = ("class_weight", "importance_type")
            check_lightgbm_params(component.get_params(), wrapper_params=wrapper_params)
    return model


class Model(SpecModel):
    """The estimator that the features are selected for."""

    shorthand = "name"

    name: EstimatorSource = Field(
        description="A model of scikit-learn, LightGBM, XGBoost or CatBoost; in Python any "
        "estimator or pipeline."
    )
    params: dict[str, Any] = Field(default={}, description="The estimator's parameters.")

    @model_validator(mode="after")
    def _check_constructible(self) -> Self:
        make_estimator(self.name, self.params)
        return self


class CrossValidation(SpecModel):
    """How rows are held out."""

    shorthand = "folds"

    folds: Folds = Field(
        default=5, description="A number; in Python also a splitter or a list of index pairs."
    )
    gap: Span | None = Field(
        default=None,
        description="The span of `columns.time` between training and validation, such as `7 days`.",
    )
