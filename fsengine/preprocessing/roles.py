"""Resolve the column names in a spec to the labels of a frame."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from itertools import chain

from fsengine.errors import SpecError
from fsengine.io.column_names import ColumnResolver
from fsengine.io.exclusions import ExclusionReason
from fsengine.spec import Spec


@dataclass(frozen=True)
class ResolvedColumns:
    """Frame labels by purpose. None replaces a name that the frame lacks."""

    targets: list[Hashable]
    roles: dict[str, Hashable]  # keyed by the field of `columns`, such as "group"
    group: list[Hashable]  # all columns of `columns.group`
    ignored: dict[Hashable, ExclusionReason]  # includes the role columns, except a series' id
    forced: list[Hashable]
    together: list[list[Hashable]]
    declared_text: set[Hashable]


def resolve_columns(
    spec: Spec, labels: Collection[Hashable], index_labels: Collection[Hashable], errors: list[str]
) -> ResolvedColumns:
    """Append a message to `errors` for each unknown name. Raise SpecError if roles conflict."""
    resolver = ColumnResolver(labels)

    def find_label(name: Hashable, key: str) -> Hashable:
        if (label := resolver.find_label(name)) is None:
            errors.append(f"{key}: {resolver.format_not_found(name)}")
        return label

    columns = spec.columns
    targets = [find_label(name, "target") for name in spec.targets]
    group = list(dict.fromkeys(find_label(name, "columns.group") for name in columns.group_columns))
    roles = {
        role: group[0] if role == "group" else find_label(name, f"columns.{role}")
        for role, name in columns.roles.items()
    }
    ignored = {
        find_label(name, "columns.ignore"): ExclusionReason.IGNORED for name in columns.ignore
    }
    # With a time column, the group identifies a series that continues, so it is a candidate.
    excluded = [k for k in group if "time" not in roles or k in ignored or k in targets]
    ignored |= dict.fromkeys(excluded, ExclusionReason.GROUP)
    ignored |= {k: ExclusionReason[role.upper()] for role, k in roles.items() if role != "group"}
    forced = list(dict.fromkeys(find_label(name, "columns.force") for name in columns.force))
    together = [
        [find_label(name, "columns.together") for name in members]
        for members in columns.together.values()
    ]
    bundled = list(chain.from_iterable(together))
    _check_conflicts(targets, ignored, forced, bundled)
    named = {*targets, *group, *ignored, *forced, *bundled}
    ignored |= {label: ExclusionReason.INDEX for label in index_labels if label not in named}
    window = spec.data and spec.data.window
    if window and (label := resolver.find_label(window.column)) not in {None, *named}:
        ignored[label] = ExclusionReason.WINDOW
    declared_text = {resolver.find_label(name) for name in spec.declared_text_columns}
    return ResolvedColumns(targets, roles, group, ignored, forced, together, declared_text)


def _check_conflicts(
    targets: list[Hashable],
    ignored: dict[Hashable, ExclusionReason],
    forced: list[Hashable],
    bundled: list[Hashable],
) -> None:
    if None not in targets and len(set(targets)) < len(targets):
        raise SpecError("Bad spec: target names one column twice")
    for label in {*ignored, *forced, *bundled} - {None}:
        if label in targets:
            raise SpecError(f"Bad spec: the target {label!r} also has a role under columns")
        if label in ignored and (label in forced or label in bundled):
            raise SpecError(f"Bad spec: {label!r} is {ignored[label]}, so it cannot be a feature")
        if bundled.count(label) > 1:
            raise SpecError(f"Bad spec: {label!r} appears twice in columns.together")
