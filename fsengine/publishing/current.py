"""Writes of `selection.json` and `report.html`, which always describe the same run."""

from fsengine.publishing.history import (
    HELD,
    PUBLISHED,
    REJECTED,
    ResultArchive,
    compute_digest,
    get_effective_time,
)
from fsengine.publishing.outputs import CurrentState, OutputStore
from fsengine.result.formats import SELECTION_FILE
from fsengine.result.selection import Selection
lazy from fsengine.inspection import description
lazy from fsengine.report import page, wording

REPORT_FILE = "report.html"


def build_report(selection: Selection, private: bool) -> bytes:
    """The report shows the features' values only if the output is `private` to the user."""
    statistics = None
    if not private:  # the stored form has no cell values in its warnings
        selection = Selection.from_json(selection.to_json())
    elif selection.features:
        table = selection.table()
        statistics = description.describe_features(table, selection.target, selection.interactions)
    return page.render_report(selection, statistics).encode()


def load_report(archive: ResultArchive, selection: Selection) -> bytes:
    name = archive.find_entry(selection)
    return (name and archive.read_sidecar(name, ".html")) or build_report(selection, private=False)


def replace_current(
    store: OutputStore, state: CurrentState, selection: Selection, report: bytes, is_retry: bool
) -> bool:
    """Write `selection` and `report`; return False if the directory is no longer in `state`."""
    archive = ResultArchive(store.directory, PUBLISHED)
    is_archived = is_retry and archive.find_entry(selection)
    name = None if is_archived else archive.add_entry(selection, report)
    try:
        is_swapped = _swap_files(store, state, selection, report, selection.to_json().encode())
    except OSError:
        if name:
            archive.remove_entry(name)
        raise
    if not is_swapped:
        if name:
            archive.remove_entry(name)
        return False
    # An object store has no lock, so the report may have overwritten that of a concurrent run.
    current = store.read_selection()
    if current and compute_digest(current) != compute_digest(selection):
        refresh_current(store)
    return True


def refresh_current(store: OutputStore) -> None:
    """Rewrite the current report with its notices, and restore a damaged `selection.json`."""
    archive, written_revision = ResultArchive(store.directory, PUBLISHED), None
    while (state := store.read_current()).selection and state.revision != written_revision:
        selection = state.selection
        content = selection.to_json().encode() if state.is_damaged else None
        if _swap_files(store, state, selection, load_report(archive, selection), content):
            written_revision = state.revision


def _swap_files(
    store: OutputStore,
    state: CurrentState,
    selection: Selection,
    report: bytes,
    content: bytes | None,
) -> bool:
    sidecars = {REPORT_FILE: page.insert_notices(report, _get_notices(store, selection))}
    return store.directory.compare_and_swap(SELECTION_FILE, state.revision, content, sidecars)


def _get_notices(store: OutputStore, current: Selection) -> list[str]:
    """The sentences that say why `current` is not the result of the latest run."""
    since, notices = get_effective_time(current), []
    for kind, outcome in ((REJECTED, "was rejected"), (HELD, "was not published")):
        archive = ResultArchive(store.directory, kind)
        entries = (
            (name, entry)
            for name, entry in archive.iter_entries(since)
            if get_effective_time(entry) > since
        )
        if latest := next(entries, None):
            name, entry = latest
            reason = (archive.read_sidecar(name, ".txt") or b"").decode()
            notices.append(
                f"A later run, of {entry.created[:16].replace('T', ' ')} UTC, {outcome}: {reason}. "
                f"Its report is {kind}/{name}.html."
            )
            if health := wording.describe_health(entry):
                notices[-1] += f" {health}"
    if "promoted" in (current.changes or {}):
        pin = " It is pinned: no run replaces it until fsengine unpin." if current.pinned else ""
        notices.append(f"This answer was promoted on {since:%Y-%m-%d}.{pin}")
    return notices
