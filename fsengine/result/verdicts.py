"""The outcome of a run for one column. A `Selection` stores the members' values, as plain `str`."""

from enum import StrEnum
from typing import Any

type VerdictRow = dict[str, Any]  # an element of `Selection.verdicts`


class Verdict(StrEnum):
    """The members are in the order in which the unselected columns are listed."""

    SELECTED = "selected"
    SELECTED_WITHOUT_EVIDENCE = "selected, no evidence"  # only pads the features to `size.min`
    REDUNDANT = "redundant"
    NOT_CHOSEN = "not chosen"
    NO_EVIDENCE = "no evidence"
    NOT_TESTED = "not tested"
    SET_ASIDE = "set aside"
    IGNORED = "ignored"


class EvidenceLevel(StrEnum):
    """The error rate that is controlled for a selected column."""

    PROVEN = "proven"  # the family-wise error rate
    LIKELY = "likely"  # the false discovery rate
    UNCONFIRMED = "unconfirmed"  # none

    @classmethod
    def from_row(cls, row: VerdictRow, alpha: float) -> EvidenceLevel:
        if row.get("proven"):
            return cls.PROVEN
        q_value = row.get("q_value")
        return cls.LIKELY if q_value is not None and q_value <= alpha else cls.UNCONFIRMED
