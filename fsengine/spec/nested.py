"""Set a key inside a field of the spec, as scikit-learn's `size__max=2` does."""

from collections.abc import Sequence
from typing import Any

lazy from sklearn.base import clone

from fsengine.spec.base import SpecModel
from fsengine.spec.model import Spec


def expand_field(name: str, value: Any) -> Any:
    """Convert a scalar shorthand, such as `size=3` or `search="genetic"`, to its section."""
    if not isinstance(value, str | int):
        return value
    return getattr(Spec.parse({"target": "target", name: value}), name)


def set_nested_value(parent: Any, path: Sequence[str], value: Any) -> Any:
    """Return a copy of a dict, section or estimator with `value` at `path`. None is empty."""
    if not path:
        return value
    if hasattr(parent, "set_params"):
        return clone(parent).set_params(**{"__".join(path): value})
    if isinstance(parent, SpecModel):
        parent = {key: item for key, item in parent if key in {"kind", *parent.model_fields_set}}
    elif isinstance(parent, str):  # a method inside a section, such as `screen.by`
        parent = {"kind": parent}
    elif not isinstance(parent, dict | None):
        raise ValueError(f"Cannot set {path[0]!r} inside a value of type {type(parent).__name__}")
    fields = dict(parent or {})
    return fields | {path[0]: set_nested_value(fields.get(path[0]), path[1:], value)}
