"""The conditions under which a new selection replaces the stored one."""

from pydantic import Field

from fsengine.spec.base import SpecModel


class Gate(SpecModel):
    """A limit replaces the default check of its kind. `gate: false` is `enabled: false`."""

    shorthand = "enabled"

    enabled: bool = Field(default=True, description="Whether a collapsed answer is rejected.")
    min_rows: int | None = Field(
        default=None,
        ge=0,
        description="The fewest rows in the source; by default half the recent answers'.",
    )
    min_score: float | None = Field(
        default=None, description="The lowest score; by default about half the recent answers'."
    )
    max_dropped: int | None = Field(
        default=None, ge=0, description="The most features that one run may drop, for any reason."
    )
