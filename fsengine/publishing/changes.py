"""The difference between a new selection and the stored one."""

from dataclasses import replace
from typing import Any

from fsengine.publishing.history import compute_digest
from fsengine.result.selection import Selection


def compute_changes(
    previous: Selection, features: list[Any], kept_previous: bool
) -> dict[str, Any]:
    """The keys that `Selection.changes` always has."""
    return {
        "since": previous.created,
        "added": [label for label in features if label not in previous.features],
        "dropped": [label for label in previous.features if label not in features],
        "kept_previous": kept_previous,
    }


def align_with_stored(
    new: Selection, stored: Selection | None, shifts: list[dict[str, Any]]
) -> Selection:
    """`new` with its features in the stored order, and its `changes` relative to `stored`."""
    if not stored:
        return replace(new, changes=None)
    if set(new.features) == set(stored.features) or new.target == stored.target:
        new = _reorder_features(new, stored.features)
    if stored.changes and compute_digest(stored) == compute_digest(new):
        return replace(new, changes=stored.changes)  # a retry must not erase the recorded changes
    kept_previous = bool(new.changes and new.changes["kept_previous"])
    return replace(new, changes=diff_selections(stored, new, kept_previous, shifts))


def diff_selections(
    stored: Selection, new: Selection, kept_previous: bool, shifts: list[dict[str, Any]]
) -> dict[str, Any]:
    """The value of `new.changes`. `shifts` are the rows of its `health`."""
    changes = compute_changes(stored, new.features, kept_previous)
    columns = {row["column"] for row in new.verdicts}
    if missing := [label for label in changes["dropped"] if label not in columns]:
        changes["missing"] = missing
    if stored.target != new.target:
        changes["previous_target"] = stored.target
    if shifts:
        changes["health"] = shifts
    return changes


def _reorder_features(selection: Selection, stored_features: list[Any]) -> Selection:
    """Keep the relative order of `stored_features`: a downstream model may read by position."""
    indices = {label: index for index, label in enumerate(selection.features)}
    retained = (indices[label] for label in stored_features if label in indices)
    was_stored = set(stored_features)
    order = [next(retained) if label in was_stored else index for label, index in indices.items()]
    features = [selection.features[index] for index in order]
    if features == selection.features:
        return selection
    return replace(
        selection,
        features=features,
        ranking=list(dict.fromkeys([*features, *selection.ranking])),
        kinds=[selection.kinds[index] for index in order],
        verdicts=[selection.verdicts[index] for index in order] + selection.verdicts[len(order) :],
        sizes=[
            row | {"features": features} if set(row["features"]) == indices.keys() else row
            for row in selection.sizes
        ],
        values=selection.values and selection.values.select_columns(order),
    )
