"""The base of every spec model: it rejects unknown keys and expands shorthand values."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from fsengine.errors import format_suggestion

Label = str | int | float
Labels = Annotated[
    list[Label], BeforeValidator(lambda value: [value] if isinstance(value, Label) else value)
]


class SpecModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    shorthand: ClassVar[str | None] = None  # the field that a scalar value is assigned to

    @model_validator(mode="before")
    @classmethod
    def _normalize_input(cls, value: Any) -> Any:
        if not isinstance(value, dict | cls):
            value = cls.expand_shorthand(value)
        if not isinstance(value, dict):
            return value
        known_keys = cls.model_fields
        errors = [
            f"unknown key {key!r}"
            + (format_suggestion(key, known_keys) or f"; the keys are {', '.join(known_keys)}")
            for key in value
            if key not in known_keys
        ]
        if errors:
            raise ValueError("\n".join(errors))
        # Both an empty YAML key (`budget:`) and Prefect's forms send null for an unset field.
        return {key: item for key, item in value.items() if item is not None}

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        """Convert a value that is neither a dict nor a model to the fields that it abbreviates."""
        return {cls.shorthand: value} if cls.shorthand else value
