"""The spec's `data` section: the location of the table and its reading options."""

import codecs
import math
import os
import re
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    ValidatorFunctionWrapHandler,
    field_serializer,
    field_validator,
    model_validator,
)

from fsengine.spec.base import Label, Labels, SpecModel
from fsengine.spec.methods import Count
from fsengine.spec.urls import DatabaseUrl, SourceLocation, validate_location
from fsengine.spec.urls import Location as Location
from fsengine.spec.validation import Span, parse_span

_SQLITE_FILE = re.compile(r"(sqlite[+\w]*:///)(?!:memory:|file:|\$)([^?]+)(.*)")


class Window(SpecModel):
    """The latest rows only, counted back from the column's latest value up to `until`."""

    column: Label = Field(description="A column of dates or numbers, or a partition's key.")
    last: Span = Field(description="A span such as `90 days`, or a number for numbers.")
    until: date | datetime | int | float | None = Field(
        default=None,
        description="The last date, time or number to include. By default, the time of the run.",
    )

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if not isinstance(value, dict | cls):
            raise ValueError("must name a column and a span, as in {column: day, last: 90 days}")
        return value

    @field_validator("until", mode="plain", json_schema_input_type=str | float | None)
    @classmethod
    def _parse_until(cls, value: Any) -> Any:
        """Pydantic would read a number as a Unix time, and a time at midnight as a date."""
        if isinstance(value, str):
            for parse in (date.fromisoformat, datetime.fromisoformat):
                with suppress(ValueError):
                    return parse(value)
        elif isinstance(value, date) or (type(value) in (int, float) and math.isfinite(value)):
            return value
        raise ValueError("must be a date such as 2026-06-30, a time in ISO form, or a number")

    @field_serializer("until")
    def _format_until(self, value: Any) -> str | int | float | None:
        return value.isoformat() if isinstance(value, date) else value

    @model_validator(mode="after")
    def _validate_units(self) -> Self:
        if self.until is not None and isinstance(self.until, date) != bool(self.span):
            raise ValueError("until must be a date if last is a span, and a number if last is one")
        return self

    @property
    def span(self) -> dict[str, int] | None:
        """`last` as keyword arguments for `pandas.DateOffset`, or None if it is a number."""
        return parse_span(self.last)


class Source(SpecModel):
    """Where the table is, which of its rows and columns to use, and how to parse an ambiguous file.

    With neither a path nor a table or query, it holds the options for a frame.
    """

    shorthand = "path"

    path: SourceLocation | list[SourceLocation] | None = Field(
        default=None, description="A file, directory, glob, Delta table or URL, or a list of them."
    )
    database: DatabaseUrl | None = Field(
        default=None, description="A SQLAlchemy URL with no password."
    )
    table: str | None = Field(
        default=None, min_length=1, description="A table or view, or schema.table."
    )
    query: str | None = Field(
        default=None, min_length=1, description="One SELECT, in place of a table."
    )
    columns: Labels | None = Field(
        default=None, description="Read only these, besides those that the spec names."
    )
    window: Window | None = Field(default=None, description="Use only the latest rows.")
    sample: Count | Literal["all"] | None = Field(
        default=None, description="The most rows to use; by default, as many as 110 million cells."
    )
    sheet: str | int | None = Field(
        default=None, description="A sheet's name, or its number from 0."
    )
    encoding: str | None = Field(default=None, description="A text file's, such as cp1251.")
    separator: str | None = Field(
        default=None, min_length=1, max_length=1, description="The character between cells, or tab."
    )
    decimal: Literal[".", ","] | None = Field(default=None, description="The decimal mark.")
    dayfirst: bool | None = Field(default=None, description="Whether 01/02/2024 is in February.")
    header: Literal[False] | Count | None = Field(
        default=None, description="The header's line, counted from 1, or false for none."
    )
    missing: Labels = Field(
        default=[], description="More spellings of a missing value, such as -200."
    )

    @classmethod
    def from_stored(cls, stored: dict[str, Any], path: Any) -> Self:
        """Return a source for `path` with only the parsing options of the `stored` source."""
        excluded = ("database", "table", "query", "columns", "window", "sample")
        return cls(**{k: v for k, v in stored.items() if k not in excluded} | {"path": path})

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path or []

    @property
    def is_database(self) -> bool:
        return bool(self.table or self.query)

    @model_validator(mode="after")
    def _validate_location(self) -> Self:
        if self.path and (self.database or self.is_database):
            raise ValueError("give a path, or a database with a table or query, but not both")
        if (self.table and self.query) or (self.database and not self.is_database):
            raise ValueError("a database needs either a table or a query")
        return self

    @field_validator("path", "sample", mode="wrap")
    @classmethod
    def _validate_union(cls, value: Any, handler: ValidatorFunctionWrapHandler, info: Any) -> Any:
        """Raise one error, where pydantic would report one for each member of the union."""
        if info.field_name == "sample":
            if value != "all" and (isinstance(value, bool) or not str(value).isdigit()):
                raise ValueError("must be a number of rows, or all")
            if not value:
                raise ValueError("must be above 0")
            return handler(value)
        paths = value if isinstance(value, list | tuple) else [value]
        if not paths or not all(path and isinstance(path, str | os.PathLike) for path in paths):
            raise ValueError("must be a path or URL, or a list of them")
        for path in paths:
            validate_location(os.fspath(path))
        return handler(value)

    @field_validator("separator", mode="before")
    @classmethod
    def _expand_tab(cls, value: Any) -> Any:
        return "\t" if value in ("\\t", "tab") else value

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, value: str) -> str:
        try:
            return codecs.lookup(value).name
        except LookupError:
            raise ValueError(f"unknown encoding {value!r}") from None


def make_absolute(location: str, base: Path = Path()) -> str:
    if "://" in location:
        return location
    return os.path.abspath(base / os.path.expanduser(location))


def resolve_source_paths(data: Any, base: Path = Path()) -> Any:
    """Make the paths in an unvalidated `data` section absolute, relative to `base`."""
    if isinstance(data, dict):
        if match := _SQLITE_FILE.fullmatch(str(data.get("database"))):
            return data | {"database": match[1] + make_absolute(match[2], base) + match[3]}
        return data | {"path": resolve_source_paths(data["path"], base)} if "path" in data else data
    if isinstance(data, list):
        return [resolve_source_paths(item, base) for item in data]
    return make_absolute(data, base) if isinstance(data, str) else data
