"""The score on new entities, for a table whose folds validate on known ones."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fsengine.auto.steps import Score, ScoreColumns
from fsengine.errors import DataError
from fsengine.execution.steps import Plan, Step, Subset, Terms, run_step
from fsengine.preprocessing.problem import Problem


@dataclass(frozen=True)
class ScoreNewEntities(Step[float | None]):
    """The skill of `columns` when whole groups are held out; None if there are too few."""

    tag = "score-new-entities"
    columns: Subset
    terms: Terms

    def run(self, problem: Problem) -> float | None:
        table = problem.table
        columns = tuple(j for j in self.columns if table.labels[j] not in table.key_labels)
        with suppress(DataError):
            held_out = replace(problem, table=replace(table, key_labels=()))
            return ScoreColumns(columns, self.terms).run(held_out).skill
        return None


def compare_entity_scores(
    problem: Problem, columns: Subset, terms: Terms, score: Score | None
) -> Plan[tuple[dict[str, Any], list[str]]]:
    """Return the fields to add to `Selection.dependence`, and the warnings.

    `score` is that of `columns` on known entities, if it is already measured.
    """
    table = problem.table
    if not columns or not table.key_labels or table.train_mask is not None:
        return {}, []
    score = score or (yield from run_step(ScoreColumns(columns, terms)))
    if (new_skill := (yield from run_step(ScoreNewEntities(columns, terms)))) is None:
        return {}, []
    names, is_declared = " and ".join(map(repr, table.key_labels)), "group" in table.role_labels
    note = (
        f"The held-out skill is {score.skill:.2f} on known values of {names}, and {new_skill:.2f} "
        "on new ones. To select for new ones, "
        + ("also list the group in columns.ignore." if is_declared else "set columns.group.")
    )
    is_ambiguous = not is_declared and any(table.labels[j] in table.key_labels for j in columns)
    fields = {"score_new_entities": new_skill, "notes": [note]}
    return fields, [note] * is_ambiguous
