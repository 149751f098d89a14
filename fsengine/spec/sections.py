"""The sections of the spec, other than the methods."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fsengine.spec.base import Label, Labels, SpecModel
from fsengine.spec.methods import Count, Fraction, Ranker
from fsengine.spec.source import Location


class Columns(SpecModel):
    """What some columns are for."""

    ignore: Labels = Field(default=[], description="Never features.")
    force: Labels = Field(default=[], description="Always in the subset.")
    together: dict[str, Labels] = Field(
        default={}, description="Columns that enter and leave as one."
    )
    group: Label | Annotated[list[Label], Field(min_length=1)] | None = Field(
        default=None,
        description="The column or columns that identify an entity, or with `time` a series.",
    )
    time: Label | None = Field(
        default=None, description="Train on the past, validate on the future."
    )
    weight: Label | None = Field(
        default=None, description="Weighs losses and tests. Zero leaves the row out."
    )
    split: Label | None = Field(
        default=None, description="Two values; the one that says so trains, or else the lower."
    )
    exposure: Label | None = Field(
        default=None, description="The target is a count or an amount over this exposure."
    )
    event: Label | None = Field(
        default=None, description="The target is a time, censored where this is false."
    )
    frequency: Label | None = Field(default=None, description="A row stands for this many cases.")

    @property
    def group_columns(self) -> list[Label]:
        return (
            []
            if self.group is None
            else self.group
            if isinstance(self.group, list)
            else [self.group]
        )

    @property
    def roles(self) -> dict[str, Label]:
        """The column of each role that is set; for a composite `group`, its first column."""
        names = ("time", "weight", "split", "exposure", "event", "frequency")
        roles = {role: label for role in names if (label := getattr(self, role)) is not None}
        return {"group": self.group_columns[0], **roles} if self.group_columns else roles


class Expectation(SpecModel):
    """What one column must hold."""

    shorthand = "type"

    type: Literal["number", "integer", "text", "category", "boolean", "date", "duration"] | None = (
        Field(
            default=None,
            description="text and category also keep digits from being read as numbers.",
        )
    )
    min: float | None = Field(default=None, description="The lowest value allowed.")
    max: float | None = Field(default=None, description="The highest value allowed.")
    values: list[str | bool | int | float] | None = Field(
        default=None, description="The only values allowed."
    )
    nullable: bool = Field(default=True, description="Whether values may be missing.")
    unique: bool = Field(default=False, description="Whether all values must differ.")


class Bins(SpecModel):
    """How numbers are cut into bins."""

    method: Literal["equal-frequency", "equal-width"] = Field(
        default="equal-frequency", description="Where the cuts fall."
    )
    count: int | None = Field(
        default=None, ge=2, le=250, description="By default 5, and fewer under 500 rows."
    )

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return {"method" if isinstance(value, str) else "count": value}


class Size(SpecModel):
    """Forced columns count, and columns that go together count as one."""

    min: int = Field(default=0, ge=0, description="The fewest columns.")
    max: Count | None = Field(default=None, description="The most columns.")

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return {"min": value, "max": value}

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is greater than max ({self.max})")
        return self


class Screen(SpecModel):
    """Only a ranker's best columns go on to the search."""

    by: Ranker = Field(description="The ranker.")
    top: Count = Field(description="How many columns pass.")


class Confirm(SpecModel):
    """`confirm: false` is stored as `enabled: false`."""

    shorthand = "enabled"

    enabled: bool = Field(default=True, description="Whether a named search's winner is tested.")
    alpha: Fraction = Field(default=0.05, description="The error rate that the tests allow.")


class Budget(SpecModel):
    """A search that reaches either limit returns the best that it has."""

    seconds: float | None = Field(default=None, gt=0, description="For each attempt, replay aside.")
    evaluations: Count | None = Field(default=None, description="For the whole run.")


class Assess(SpecModel):
    """The whole selection, repeated in outer folds."""

    shorthand = "folds"

    folds: int = Field(default=5, ge=2, le=100, description="The number of outer folds.")


class Runner(SpecModel):
    """Where the work is computed. It changes no result."""

    shorthand = "kind"

    kind: Literal["threads", "processes", "dask"] = Field(
        default="threads",
        description="What a flow spreads its work over; select always uses threads.",
    )
    workers: int | None = Field(
        default=None, ge=1, le=4096, description="By default, one for each core."
    )
    address: Location | None = Field(
        default=None, description="A Dask scheduler; by default a local one."
    )

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        if self.address and self.kind != "dask":
            raise ValueError(f"address requires kind: dask, not {self.kind}")
        return self
