"""The quality gate: checks that a new selection must pass to replace the stored one.

The rows and the skill are compared with each selection of a rolling baseline, and the results are
counted as votes. So gradual decay is caught, and one inflated selection blocks nothing.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fsengine.publishing.edits import SpecEdits
from fsengine.publishing.history import compute_digest
from fsengine.publishing.skill import SkillComparison, compare_skill, get_selected_rows
from fsengine.report.wording import format_names
from fsengine.result.selection import Selection
from fsengine.result.verdicts import Verdict
from fsengine.spec.gate import Gate

MAX_BASELINE_SIZE = 26  # half a year of weekly runs
MIN_RETAINED_FRACTION = 0.5  # of a baseline selection's row count, and of its skill
MIN_COLLAPSE_Z_SCORE = 2.0  # below that fraction; an unchanged skill is many more above it
MIN_DROP_Z_SCORE = 3.0  # below the whole skill: a one-sided false alarm rate of about 1 in 700
MIN_VOTES = 2  # one selection may be inflated
MIN_VOTE_FRACTION = 0.25  # of the baseline: its oldest quarter is what reveals a steady decay
# Seven standard errors: a similar sample almost never misses a feature this significant.
STRONG_P_VALUE = 1e-12
REPLICATION_ALPHA = 0.01  # for a column that is named in advance, so with no multiple testing


class _Vote(NamedTuple):
    """The result of one check against one baseline selection."""

    is_collapse: bool
    reason: str


def get_rejection_reasons(new: Selection, accepted: Iterable[Selection]) -> list[str]:
    """One sentence per failed check. A limit in `spec.gate` replaces that check's default.

    `accepted` yields the published selections, newest first.
    """
    gate = Gate.model_validate(new.spec["gate"])
    if not gate.enabled:
        return []
    row_votes, skill_votes, reasons = [], [], []
    for index, old in enumerate(_iter_baseline(new, accepted)):
        comparison = _Comparison(new, old)
        row_votes.append(comparison.vote_on_rows())
        skill_votes.append(comparison.vote_on_skill())
        if index == 0:
            reasons = [comparison.check_features(gate.max_dropped), comparison.check_leaks()]
    reasons = [
        _count_votes(row_votes) if gate.min_rows is None else _check_rows(new, gate.min_rows),
        _count_votes(skill_votes) if gate.min_score is None else _check_score(new, gate.min_score),
        *reasons,
    ]
    return [reason for reason in reasons if reason]


def _iter_baseline(new: Selection, accepted: Iterable[Selection]) -> Iterator[Selection]:
    """The recent selections for the target, back to one that a user accepted without the gate."""
    # In-memory frames without an `output` share a default directory only for its checkpoints.
    if "data" not in new.spec and "output" not in new.spec:
        return
    digests = set()
    for old in accepted:
        if old.target != new.target:
            continue
        if (digest := compute_digest(old)) not in digests:
            yield old
        digests.add(digest)
        was_gated = old.spec.get("gate", {}).get("enabled", True)
        if len(digests) == MAX_BASELINE_SIZE or "promoted" in (old.changes or {}) or not was_gated:
            return


def _count_votes(votes: list[_Vote | None]) -> str | None:
    """The reason of the latest vote for a collapse, if those carry. None is an abstention."""
    cast = [vote for vote in votes if vote]
    reasons = [vote.reason for vote in cast if vote.is_collapse]
    has_quorum = len(reasons) >= max(MIN_VOTES, MIN_VOTE_FRACTION * len(cast))
    do_latest_agree = all(vote.is_collapse for vote in cast[:MIN_VOTES])
    return reasons[0] if reasons and (has_quorum or do_latest_agree) else None


def _check_rows(new: Selection, min_rows: int) -> str | None:
    row_count = new.rows.get("cases", new.rows["used"])
    if sample_size := new.source.get("sampled"):  # extrapolate from the sample to the source
        row_count = round(row_count * new.rows["read"] / sample_size)
    if row_count >= min_rows:
        return None
    return f"it has {row_count:,} rows, and gate.min_rows is {min_rows:,}"


def _check_score(new: Selection, min_score: float) -> str | None:
    if new.score is not None and new.score >= min_score:
        return None
    return f"its score is {_format_score(new.score)}, and gate.min_score is {min_score:g}"


class _Comparison:
    """The checks of `new` against one baseline selection, allowing for the edits of the spec."""

    def __init__(self, new: Selection, old: Selection) -> None:
        self.new, self.old, self.edits = new, old, SpecEdits(new, old)
        self.date, self.selected = old.created[:10], get_selected_rows(new)
        self.excluded = self.edits.find_excluded_features() | self._find_repaired_leaks()

    def _find_repaired_leaks(self) -> set[Any]:
        """The old features that were likely leaks, if the new skill comes from other columns."""
        leaks = set(self.old.leaks).intersection(self.old.features)
        if all(row["column"] in leaks for row in self.selected):
            return set()
        return leaks - set(self.new.leaks).intersection(self.new.features)

    def _compare_skill(self) -> SkillComparison | None:
        if self.edits.redefines_skill or self.edits.changes_task:
            return None
        is_fitness_edited = any(map(self.edits.is_edited, ("fitness", "bins")))
        return compare_skill(self.new, self.old, self.excluded, not is_fitness_edited)

    def vote_on_rows(self) -> _Vote | None:
        new, old = self.new.rows, self.old.rows
        if not (fraction := MIN_RETAINED_FRACTION * self.edits.row_fraction):
            return None
        # The default sample has a fixed number of cells, so more columns leave fewer rows.
        is_wider = MIN_RETAINED_FRACTION * len(self.new.verdicts) >= len(self.old.verdicts)
        is_resampled = is_wider or self.edits.is_edited("data", "sample")
        omits_rows = self.edits.redefines_skill or (is_resampled and "sampled" in self.new.source)
        for key in ("read",) if omits_rows else ("cases", "used", "read"):
            if new.get(key, math.inf) < fraction * old.get(key, 0):
                reason = f"it has {new[key]:,} rows, and the answer of {self.date} had {old[key]:,}"
                return _Vote(True, reason)
        return _Vote(False, "")

    def vote_on_skill(self) -> _Vote | None:
        """Abstain unless the old selection would reveal the loss of all skill."""
        skill, limit = self._compare_skill(), (MIN_RETAINED_FRACTION, MIN_COLLAPSE_Z_SCORE)
        if skill and skill.without_skill().is_below(*limit):
            before, after = _format_score(self.old.score), _format_score(self.new.score)
            reason = f"its score fell from {before} on {self.date} to {after}"
            return _Vote(skill.is_below(*limit), reason)
        if self.selected or self.edits.redefines_skill or not (lost := self._find_lost_features()):
            return None
        names = format_names(lost)
        return _Vote(True, f"no column shows a link to the target, and on {self.date} {names} did")

    def _find_lost_features(self) -> list[Any]:
        """The old features that had strong evidence, and now fail even an uncorrected test."""
        # A log p-value is about proportional to the row count.
        max_p_value = STRONG_P_VALUE ** max(1, self.old.rows["used"] / self.new.rows["used"])
        replicated = {
            row["column"] for row in self.new.verdicts if row.get("p_value", 1) < REPLICATION_ALPHA
        }
        return [
            row["column"]
            for row in get_selected_rows(self.old)
            if row.get("p_value", 1) <= max_p_value
            if row["column"] not in self.excluded and row["column"] not in replicated
        ]

    def check_features(self, max_dropped: int | None) -> str | None:
        new, old = self.new, self.old
        dropped = [k for k in old.features if k not in new.features and k not in self.excluded]
        if max_dropped is not None:
            if len(dropped) <= max_dropped:
                return None
            return f"it drops {format_names(dropped)}; gate.max_dropped is {max_dropped}"
        usable = {row["column"] for row in new.verdicts if row["verdict"] != Verdict.SET_ASIDE}
        usable.update(new.leaks)  # `check_leaks` reports these
        had_evidence = {row["column"] for row in get_selected_rows(old)}
        missing = [label for label in dropped if label in had_evidence and label not in usable]
        if not missing:
            return None
        has_replacement = any(row["column"] not in old.features for row in self.selected)
        skill = self._compare_skill()
        if has_replacement and not (skill and skill.is_below(1.0, MIN_DROP_Z_SCORE)):
            return None
        names = format_names(missing)
        return f"the table has no usable {names} any more, and nothing makes up for that"

    def check_leaks(self) -> str | None:
        known = {*map(str, self.old.leaks), *map(str, self.edits.after["columns"]["force"])}
        added = [label for label in self.new.leaks if str(label) not in known]
        return f"it has a new likely leak: {format_names(added)}" if added else None


def _format_score(score: float | None) -> str:
    return "none" if score is None else f"{score:.3g}"
