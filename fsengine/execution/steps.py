"""The items that a plan may yield to the loop: a subset to score, or a typed step."""

import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, ClassVar, get_args

from pydantic import TypeAdapter

type Subset = tuple[int, ...]  # sorted column indices; forced columns are added outside the search
type Terms = tuple[Subset, ...]  # sets of columns that interact
type Item = Subset | Step[Any]
# Yields batches of items with one tag, is sent their results, and returns an R.
type Plan[R] = Generator[Sequence[Item], list[Any], R]


@dataclass(frozen=True)
class Step[R]:
    """A unit of work other than scoring a subset: a pure function of its fields and the problem.

    The fields must be hashable, and both they and the result must be JSON-serialisable.
    """

    tag: ClassVar[str]  # its name in journals and in Prefect, independent of the class name

    def run(self, problem: Any) -> R:
        raise NotImplementedError

    @property
    def key(self) -> tuple[str, str]:
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        return self.tag, json.dumps(arguments, sort_keys=True)

    def serialize_result(self, result: R) -> Any:
        return _get_result_adapter(type(self)).dump_python(result)  # type: ignore[arg-type]

    def deserialize_result(self, stored: Any) -> R:
        result: R = _get_result_adapter(type(self)).validate_python(stored)  # type: ignore[arg-type]
        return result


@cache
def _get_result_adapter(step_class: Any) -> TypeAdapter[Any]:
    """Return the adapter for the R of a direct subclass of `Step[R]`."""
    return TypeAdapter(get_args(step_class.__orig_bases__[0])[0])


def run_step[R](step: Step[R]) -> Plan[R]:
    return (yield from run_steps([step]))[0]


def run_steps[R](steps: Sequence[Step[R]]) -> Plan[list[R]]:
    """Yield independent steps as one batch, so that they may run in parallel."""
    results: list[R] = yield steps
    return results


def get_item_tag(item: Item) -> str:
    return item.tag if isinstance(item, Step) else "score-subsets"
