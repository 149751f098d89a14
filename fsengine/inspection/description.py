"""The statistics of the features' values that the HTML report displays."""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fsengine.inspection.effects import (
    ROWS_PER_BAND,
    Effect,
    Interaction,
    compute_effect,
    compute_interaction,
    get_displayed_outcomes,
)
from fsengine.inspection.outcomes import Outcome
from fsengine.inspection.rules import find_rules
from fsengine.kernels.arrays import subsample_rows
from fsengine.preprocessing.table import Table

MAX_EFFECTS = 24
MAX_INTERACTIONS = 8
MAX_EFFECT_ROWS = 200_000


class FeatureDescription(NamedTuple):
    """It contains cut points and category names, so it is as sensitive as the data."""

    outcomes: list[Outcome]
    effects: list[Effect]
    interactions: list[Interaction]
    rules: list[dict[Any, Any]]
    axis_values: dict[str, list[float]]  # by outcome name, the values that its axis must span
    sample_row_count: int | None  # None if the effects use all rows
    has_independent_rows: bool


def describe_features(table: Table, target: Any, terms: list[list[Any]]) -> FeatureDescription:
    """Describe each column of `table`, and the first two columns of each interaction term."""
    sample = table.take_rows(subsample_rows(np.arange(table.row_count), MAX_EFFECT_ROWS, 0))
    outcomes = get_displayed_outcomes(sample, target)
    effect_count = min(table.column_count, MAX_EFFECTS)
    effects = [compute_effect(sample, j, outcomes) for j in range(effect_count)]
    term_columns = [sorted(table.column_indices[label] for label in term) for term in terms]
    pairs = list(dict.fromkeys((a, b) for a, b, *_ in term_columns))[:MAX_INTERACTIONS]
    return FeatureDescription(
        outcomes=outcomes,
        effects=effects,
        interactions=[compute_interaction(sample, a, b, outcomes) for a, b in pairs],
        rules=find_rules(table, target).to_dict("records"),
        axis_values=_collect_axis_values(effects, sample),
        sample_row_count=sample.row_count if sample.row_count < table.row_count else None,
        has_independent_rows=all(x is None for x in (table.group, table.time, table.sequence)),
    )


def _collect_axis_values(effects: list[Effect], table: Table) -> dict[str, list[float]]:
    """All effects share one axis per outcome. The intervals of small bands may exceed it."""
    values: dict[str, list[float]] = {}
    for effect in effects:
        is_large = effect.row_counts >= min(ROWS_PER_BAND, table.row_count / 10)
        for means in effect.means:
            values.setdefault(means.outcome.name, [means.overall_mean]).extend(
                [*means.mean[np.isfinite(means.low)], *means.low[is_large], *means.high[is_large]]
            )
    if table.extra_targets:
        return values
    # The classes of a single target share one axis.
    return {name: list(chain(*values.values())) for name in values}
