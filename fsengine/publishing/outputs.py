"""A run's output directory, and the key under which it may reuse checkpoints."""

import json
import logging
import secrets
import time
from typing import NamedTuple
lazy from importlib.metadata import version

import xxhash

from fsengine.errors import DataError
from fsengine.io.storage import Directory
from fsengine.preprocessing.table import Table
from fsengine.publishing.history import MAX_ARCHIVE_ENTRIES, PUBLISHED, ResultArchive
from fsengine.result.formats import SELECTION_FILE, NewerFormatError
from fsengine.result.selection import Selection
from fsengine.spec import Spec
from fsengine.spec.python_objects import get_fingerprint

logger = logging.getLogger("fsengine")

REVISION = 5  # increment whenever a change alters any score or step result
SUMMARY_KEY_FILE = "summaries.key"
MAX_FINISHED_CHECKPOINTS = 3
UNFINISHED_CHECKPOINT_TTL_SECONDS = 14 * 24 * 3600
# These affect where and how long a run computes, or how it publishes, but no score.
UNKEYED_SPEC_FIELDS = frozenset(
    {"data", "budget", "output", "runner", "credentials", "keep_previous", "expect", "gate"}
)


def compute_run_key(spec: Spec, table: Table) -> str | None:
    """A hash of all that determines the scores, or None if the spec's code has no `version`."""
    fields = {key: value for key, value in spec.plain().items() if key not in UNKEYED_SPEC_FIELDS}
    try:
        for name, method in (("search", spec.search), ("fitness", spec.fitness)):
            fields[name] = get_fingerprint(method and method.model_dump())
        if spec.estimator or spec.scoring is not None:
            fields["fitness"] = get_fingerprint(spec.effective_fitness.model_dump())
        ranker = getattr(spec.search, "by", None) or (spec.screen and spec.screen.by)
        if any(hasattr(method, "params") for method in (spec.effective_fitness, ranker)):
            fields["input_labels"] = repr(table.input_labels)  # parameters may address columns
    except LookupError as error:
        logger.warning("No checkpoints are kept, since %s declares no `version`", error.args[0])
        return None
    versions = [version(name) for name in ("lightgbm", "scikit-learn", "numpy")]
    text = json.dumps([REVISION, versions, table.fingerprint, fields], sort_keys=True)
    return xxhash.xxh3_128_hexdigest(text.encode())


class CurrentState(NamedTuple):
    selection: Selection | None
    revision: str | None  # of `selection.json`, for `compare_and_swap`
    is_damaged: bool = False  # `selection` is then the latest entry of the history


class OutputStore:
    """The current selection and the checkpoints in an output directory."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory

    def open_checkpoints(self, key: str) -> Directory:
        """The checkpoint directory for `key`, marked as used now."""
        checkpoints = self.directory / "checkpoints" / key
        _record_usage(checkpoints, finished=False)
        return checkpoints

    def read_current(self) -> CurrentState:
        """A damaged file is copied to `history/`. A newer format raises DataError."""
        content, revision = self.directory.read_revision(SELECTION_FILE)
        if revision is None:
            return CurrentState(None, None)
        try:
            return CurrentState(Selection.from_json(content), revision)
        except NewerFormatError as error:
            url = f"{self.directory.url}/{SELECTION_FILE}"
            raise DataError(f"Cannot replace {url}. {error}") from None
        except DataError as error:
            name = f"history/unreadable-{xxhash.xxh3_64_hexdigest(content)}.json"
            logger.warning("The last selection.json is copied to %s: %s", name, error)
            self.directory.write_bytes(name, content)
            entries = ResultArchive(self.directory, PUBLISHED).iter_entries()
            return CurrentState(next((entry for _, entry in entries), None), revision, True)

    def read_selection(self) -> Selection | None:
        return self.read_current().selection

    def load_summary_key(self) -> bytes:
        """The secret key of the hashes in `Selection.summaries`, which the first run creates."""
        if self.directory.read_revision(SUMMARY_KEY_FILE)[1] is None:
            self.directory.compare_and_swap(SUMMARY_KEY_FILE, None, secrets.token_hex(16).encode())
        return self.directory.read_bytes(SUMMARY_KEY_FILE)

    def finish_run(self, key: str | None) -> None:
        """Mark the checkpoints of `key` as finished, and prune the checkpoints and the archives."""
        try:
            if key:
                _record_usage(self.directory / "checkpoints" / key, finished=True)
            self._prune_checkpoints()
            for kind in MAX_ARCHIVE_ENTRIES:
                ResultArchive(self.directory, kind).prune_entries()
        except OSError as error:
            logger.warning("Could not prune old files: %s", error)

    def _prune_checkpoints(self) -> None:
        """Keep the latest finished runs, and the unfinished ones that have not expired."""
        checkpoints, finished = self.directory / "checkpoints", []
        for name in checkpoints.list_names():
            try:
                usage = json.loads((checkpoints / name).read_bytes("used.json"))
            except FileNotFoundError, NotADirectoryError, ValueError:
                continue  # not a run's checkpoint directory
            if usage["finished"]:
                finished.append((usage["at"], name))
            elif time.time() - usage["at"] > UNFINISHED_CHECKPOINT_TTL_SECONDS:
                checkpoints.remove_entry(name)
        for _, name in sorted(finished)[:-MAX_FINISHED_CHECKPOINTS]:
            checkpoints.remove_entry(name)


def _record_usage(checkpoints: Directory, finished: bool) -> None:
    usage = {"at": time.time(), "finished": finished}
    checkpoints.write_bytes("used.json", json.dumps(usage).encode())
