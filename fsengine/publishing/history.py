"""The archives of an output directory: the published, rejected and held selections."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import xxhash

from fsengine.errors import DataError
from fsengine.io.storage import Directory
from fsengine.result.formats import SELECTION_FILE
from fsengine.result.selection import Selection

PUBLISHED, REJECTED = "history", "rejected"
HELD = "held"  # passed the gate while the current selection was pinned
# Two years of weekly selections; unpublished ones are reviewed soon or never.
MAX_ARCHIVE_ENTRIES = frozendict({PUBLISHED: 100, REJECTED: 20, HELD: 20})


def compute_digest(selection: Selection) -> str:
    """A hash of the table, the spec and the set of features, which identifies a retried run."""
    inputs = selection.key or [selection.fingerprint, selection.spec]
    labels = sorted(map(str, selection.features))
    return xxhash.xxh3_64_hexdigest(repr([inputs, labels]).encode())[:8]


def get_effective_time(selection: Selection) -> datetime:
    """The time that orders concurrent runs: of the promotion, or else of reading the data."""
    return datetime.fromisoformat((selection.changes or {}).get("promoted", selection.started))


def _format_time(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H%M%S.%f}"[:-3] + "Z"


@dataclass(frozen=True)
class ResultArchive:
    """A subdirectory of NAME.json, each with its report NAME.html and any reasons NAME.txt."""

    output: Directory
    kind: str

    @property
    def directory(self) -> Directory:
        return self.output / self.kind

    def list_names(self) -> list[str]:
        """Oldest first: a name starts with the time at which the entry was added."""
        files = self.directory.list_names()
        return [f.removesuffix(".json") for f in files if f.endswith(".json") and f[0].isdigit()]

    def find_entry(self, selection: Selection) -> str | None:
        digest = compute_digest(selection)
        return next((name for name in reversed(self.list_names()) if name.endswith(digest)), None)

    def add_entry(self, selection: Selection, report: bytes, reasons: str = "") -> str:
        name = f"{_format_time(datetime.now(UTC))}-{compute_digest(selection)}"
        # The JSON file is last, because it makes the entry visible.
        files = {".html": report, ".txt": reasons.encode(), ".json": selection.to_json().encode()}
        try:
            for suffix, content in files.items():
                if content:
                    self.directory.write_bytes(name + suffix, content)
        except OSError:
            self.remove_entry(name)
            raise
        return name

    def iter_entries(self, since: datetime | None = None) -> Iterator[tuple[str, Selection]]:
        """The readable entries that were added after `since`, newest first."""
        for name in reversed(self.list_names()):
            if since and name < _format_time(since):
                return
            with suppress(FileNotFoundError, DataError):  # pruned concurrently, or corrupt
                yield name, self.load_selection(name)

    def load_selection(self, name: str) -> Selection:
        return Selection.from_json(self.directory.read_bytes(f"{name}.json"))

    def read_sidecar(self, name: str, suffix: str) -> bytes | None:
        try:
            return self.directory.read_bytes(name + suffix)
        except FileNotFoundError:
            return None

    def remove_entry(self, name: str) -> None:
        for suffix in (".json", ".txt", ".html"):
            self.directory.remove_entry(name + suffix)

    def prune_entries(self) -> None:
        for name in self.list_names()[: -MAX_ARCHIVE_ENTRIES[self.kind]]:
            self.remove_entry(name)


def list_history(output: Directory) -> list[dict[str, object]]:
    """One row per archived selection, oldest first."""
    try:
        current = Selection.from_json(output.read_bytes(SELECTION_FILE))
        current_digest, is_pinned = compute_digest(current), current.pinned
    except FileNotFoundError, DataError:
        current_digest, is_pinned = "", False
    rows: list[dict[str, object]] = []
    for kind in MAX_ARCHIVE_ENTRIES:
        archive = ResultArchive(output, kind)
        for name, selection in archive.iter_entries():
            status = "replaced" if kind == PUBLISHED else kind
            if kind == PUBLISHED and compute_digest(selection) == current_digest:
                status, current_digest = "pinned" if is_pinned else "current", ""
            reasons = None if kind == PUBLISHED else archive.read_sidecar(name, ".txt")
            rows.append(
                {
                    "name": name,
                    "status": status,
                    "rows": selection.rows["used"],
                    "score": selection.score,
                    "features": selection.features,
                    "reason": (reasons or b"").decode(),
                }
            )
    if not rows:
        raise DataError(f"There are no answers in {output.url}")
    return sorted(rows, key=lambda row: str(row["name"]))
