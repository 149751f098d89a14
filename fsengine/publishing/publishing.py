"""The publish stage: compare a Selection with the stored one, and replace that if allowed."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

from fsengine.errors import DataError, Rejected, format_errors, format_suggestion
from fsengine.preprocessing.table import Table
from fsengine.publishing.changes import align_with_stored, diff_selections
from fsengine.publishing.current import build_report, load_report, refresh_current, replace_current
from fsengine.publishing.gate import get_rejection_reasons
from fsengine.publishing.health import find_shifts, summarize_columns
from fsengine.publishing.history import (
    HELD,
    MAX_ARCHIVE_ENTRIES,
    PUBLISHED,
    REJECTED,
    ResultArchive,
    compute_digest,
    get_effective_time,
)
from fsengine.publishing.outputs import OutputStore
from fsengine.report import wording
from fsengine.result.selection import Selection


def publish_selection(
    store: OutputStore, selection: Selection, private: bool, table: Table | None = None
) -> Selection:
    """Store `selection`, and return it as it was stored.

    The report shows the features' values only if the output is `private` to the user. Data health
    needs the run's `table`. If the stored selection is pinned, or its run started later,
    `selection` is archived and returned with a warning.

    Raises:
        Rejected: `selection` failed the gate. It is archived in `rejected/`.
    """
    key = store.load_summary_key()
    if table:
        selection = replace(selection, summaries=summarize_columns(table, selection.features, key))
    while True:  # repeats only if a concurrent run wins the compare-and-swap
        stored = (state := store.read_current()).selection
        shifts = find_shifts(stored, table, key) if stored and table else []
        new = align_with_stored(selection, stored, shifts)
        is_retry = stored is not None and compute_digest(stored) == compute_digest(new)
        # A stored time in the future comes from a wrong clock, and must not block later runs.
        if stored and get_effective_time(new) < get_effective_time(stored) <= datetime.now(UTC):
            reason = "a run on newer data finished first"
            return new if is_retry else _withhold_selection(store, REJECTED, new, private, reason)
        if reasons := get_rejection_reasons(new, _iter_accepted(store, stored)):
            name = _archive_unpublished(store, REJECTED, new, private, "; ".join(reasons))
            command = f"fsengine promote {store.directory.url} {name}"
            lines = [
                format_errors("The new answer was rejected", reasons),
                wording.describe_health(new),
                f"Nothing was replaced. To accept it: {command}",
                "The spec's `gate` sets the limits.",
            ]
            raise Rejected("\n".join(filter(None, lines)))
        if stored and stored.pinned:
            return _withhold_selection(store, HELD, new, private, "the current answer is pinned")
        if replace_current(store, state, new, build_report(new, private), is_retry):
            store.finish_run(new.key)
            return new


def promote_selection(store: OutputStore, name: str, pin: bool = False) -> Selection:
    """Make the archived selection `name` the current one, and the start of the gate's baseline.

    With `pin`, or if the current selection is pinned, no run replaces it until `unpin_selection`.

    Raises:
        DataError: No archive has an entry `name`.
    """
    name = name.rpartition("/")[2].removesuffix(".json")
    archives = [ResultArchive(store.directory, kind) for kind in MAX_ARCHIVE_ENTRIES]
    archive_by_name = {entry: archive for archive in archives for entry in archive.list_names()}
    if name not in archive_by_name:
        raise DataError(
            f"{store.directory.url} has no answer named {name!r}"
            + (format_suggestion(name, archive_by_name) or "; `fsengine history` lists them")
        )
    archive = archive_by_name[name]
    selection = archive.load_selection(name)
    report = archive.read_sidecar(name, ".html") or build_report(selection, private=False)
    while True:
        stored = (state := store.read_current()).selection
        # Its recorded shifts still apply if they were measured against the stored selection.
        is_successor = stored and (selection.changes or {}).get("since") == stored.created
        shifts = wording.get_shifts(selection) if is_successor else []
        changes = diff_selections(stored or selection, selection, False, shifts)
        changes["promoted"] = datetime.now(UTC).isoformat(timespec="milliseconds")
        is_pinned = pin or bool(stored and stored.pinned)
        promoted = replace(selection, changes=changes, pinned=is_pinned)
        if replace_current(store, state, promoted, report, is_retry=False):
            if archive.kind != PUBLISHED:
                archive.remove_entry(name)
            return promoted


def unpin_selection(store: OutputStore) -> bool:
    """Let later runs replace the current selection, and return whether it was pinned.

    Raises:
        DataError: The directory has no selection.
    """
    archive = ResultArchive(store.directory, PUBLISHED)
    while stored := (state := store.read_current()).selection:
        if not stored.pinned:
            return False
        # A damaged `selection.json` is restored from its history entry, so that is replaced too.
        pinned_name, report = archive.find_entry(stored), load_report(archive, stored)
        if replace_current(store, state, replace(stored, pinned=False), report, is_retry=False):
            if pinned_name:
                archive.remove_entry(pinned_name)
            return True
    raise DataError(f"There is no selection at {store.directory.url}")


def _iter_accepted(store: OutputStore, stored: Selection | None) -> Iterator[Selection]:
    """The published selections, newest first. The history outlives a lost `selection.json`."""
    if stored:
        yield stored
    for _, selection in ResultArchive(store.directory, PUBLISHED).iter_entries():
        yield selection


def _withhold_selection(
    store: OutputStore, kind: str, selection: Selection, private: bool, reason: str
) -> Selection:
    name = _archive_unpublished(store, kind, selection, private, reason)
    warning = f"This answer was not published, as {reason}. It is kept as {kind}/{name}.json."
    return replace(selection, changes=None, warnings=[*selection.warnings, warning])


def _archive_unpublished(
    store: OutputStore, kind: str, selection: Selection, private: bool, reason: str
) -> str:
    """Archive `selection`, replacing an earlier attempt's entry, and return its name."""
    archive = ResultArchive(store.directory, kind)
    duplicate = archive.find_entry(selection)
    name = archive.add_entry(selection, build_report(selection, private), reason)
    if duplicate and duplicate != name:
        archive.remove_entry(duplicate)
    refresh_current(store)
    store.finish_run(selection.key)
    return name
