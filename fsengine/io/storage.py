"""Atomic file operations on a local disk or in object storage."""

import errno
import os
import posixpath
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem
lazy from filelock import FileLock

from fsengine.errors import SpecError
lazy from fsengine.io.remote import add_client_options


def resolve_location(url: str, options: dict[str, Any] | None = None) -> tuple[Any, str]:
    """Return the fsspec file system and the path for a local path or a URL."""
    if "://" not in url:
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(url))
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **add_client_options(url, options or {}))
    except (ImportError, ValueError) as error:
        raise SpecError(f"Cannot open {url}: {error}") from None
    filesystem.invalidate_cache()  # another run may have written since the last listing
    return filesystem, path


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Re-raise the exceptions of object store clients as OSError, which flows retry."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.split(".")[0] in ("botocore", "aiobotocore", "aiohttp"):
            raise OSError(f"{type(error).__name__}: {error}") from None
        raise


@contextmanager
def open_atomic(location: str, options: dict[str, Any] | None = None) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `location` only if the block completes."""
    filesystem, path = resolve_location(location, options)
    is_local = isinstance(filesystem, LocalFileSystem)
    directory = Path(os.path.dirname(path) if is_local else tempfile.gettempdir())
    with _make_temporary_path(directory) as temporary_path:
        with _open_durable(temporary_path) as file:
            yield file
        with translate_storage_errors():
            (os.replace if is_local else filesystem.put_file)(str(temporary_path), path)


@contextmanager
def _make_temporary_path(directory: Path) -> Iterator[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f".{uuid.uuid4().hex}.tmp"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def _open_durable(path: Path) -> Iterator[IO[bytes]]:
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _replace_files(contents: Mapping[Path, bytes]) -> None:
    """Replace all files or none: every write precedes the renames, which an error reverts."""
    with ExitStack() as cleanup, ExitStack() as rollback:

        def stage_content(path: Path, content: bytes) -> Path:
            temporary_path = cleanup.enter_context(_make_temporary_path(path.parent))
            with _open_durable(temporary_path) as file:
                file.write(content)
            return temporary_path

        staged = {path: stage_content(path, content) for path, content in contents.items()}
        # The last rename completes the transaction, so its file needs no backup.
        revertible = [path for path in list(contents)[:-1] if path.exists()]
        backups = {path: stage_content(path, path.read_bytes()) for path in revertible}
        for path in list(contents)[:-1]:
            os.replace(staged.pop(path), path)
            if path in backups:
                rollback.callback(os.replace, backups[path], path)
            else:
                rollback.callback(path.unlink)
        for path, temporary_path in staged.items():
            os.replace(temporary_path, path)
        rollback.pop_all()


@dataclass(frozen=True)
class Directory:
    url: str
    options: dict[str, Any] = field(default_factory=dict, repr=False)  # may contain credentials

    def __truediv__(self, name: str) -> Directory:
        return Directory(posixpath.join(self.url, name), self.options)

    def _resolve_path(self, name: str = "") -> tuple[Any, str]:
        return resolve_location(posixpath.join(self.url, name), self.options)

    @translate_storage_errors()
    def list_names(self) -> list[str]:
        filesystem, path = self._resolve_path()
        try:
            entries = filesystem.ls(path, detail=False)
        except FileNotFoundError:
            return []
        return sorted(posixpath.basename(entry.rstrip("/")) for entry in entries)

    @translate_storage_errors()
    def read_bytes(self, name: str) -> bytes:
        filesystem, path = self._resolve_path(name)
        return bytes(filesystem.cat_file(path))

    @translate_storage_errors()
    def write_bytes(self, name: str, content: bytes) -> None:
        filesystem, path = self._resolve_path(name)
        if isinstance(filesystem, LocalFileSystem):
            with open_atomic(path) as file:
                file.write(content)
        else:
            filesystem.pipe_file(path, content)  # an object upload is atomic already

    @translate_storage_errors()
    def read_revision(self, name: str) -> tuple[bytes, str | None]:
        """Return the content and a token for `compare_and_swap` (None if the file is absent)."""
        filesystem, path = self._resolve_path(name)
        try:
            # Read the ETag first, so that a concurrent write makes the later swap fail.
            etag = filesystem.info(path)["ETag"] if "s3" in filesystem.protocol else None
            content = self.read_bytes(name)
        except FileNotFoundError:
            return b"", None
        return content, etag or xxhash.xxh3_128_hexdigest(content)

    @translate_storage_errors()
    def compare_and_swap(
        self,
        name: str,
        revision: str | None,
        content: bytes | None,
        sidecars: Mapping[str, bytes] = frozendict(),
    ) -> bool:
        """Write the file and its `sidecars` only if it is still at `revision`; return whether so.

        A `content` of None leaves the file itself unchanged. After an error, all files have their
        previous content. The comparison is atomic on local disks and S3; other stores have a race
        between check and write.
        """
        filesystem, path = self._resolve_path(name)
        if isinstance(filesystem, LocalFileSystem):
            files = dict(sidecars) if content is None else {name: content, **sidecars}
            directory = Path(path).parent
            # The operating system releases the lock if the process is killed.
            with FileLock(directory / f".{name}.lock"):
                if is_unchanged := self.read_revision(name)[1] == revision:
                    _replace_files({directory / each: files[each] for each in files})
                return is_unchanged
        previous, current_revision = self.read_revision(name)
        if current_revision != revision:
            return False
        if content is not None and not self._upload_conditionally(name, revision, content):
            return False
        try:
            for sidecar, sidecar_content in sidecars.items():
                self.write_bytes(sidecar, sidecar_content)
        except OSError:  # object stores have no transaction, so roll back
            written, written_revision = self.read_revision(name)
            if written == content and revision is None:
                self.remove_entry(name)
            elif written == content:
                self._upload_conditionally(name, written_revision, previous)
            raise
        return True

    def _upload_conditionally(self, name: str, revision: str | None, content: bytes) -> bool:
        filesystem, path = self._resolve_path(name)
        if "s3" in filesystem.protocol:
            condition = {"IfMatch": revision} if revision else {"IfNoneMatch": "*"}
            try:
                filesystem.pipe_file(path, content, **condition)
                return True
            except OSError as error:
                if self.read_revision(name)[1] != revision:
                    return False
                if error.errno != errno.ENOSYS:  # ENOSYS: the store has no conditional writes
                    raise
        self.write_bytes(name, content)
        return True

    @translate_storage_errors()
    def remove_entry(self, name: str) -> None:
        filesystem, path = self._resolve_path(name)
        with suppress(FileNotFoundError):  # a concurrent run removed it
            filesystem.rm(path, recursive=True)
