"""Read one file. Its signature determines the format or, failing that, its suffix."""

import io
import posixpath
import re
import struct
import tarfile
import zipfile
from collections.abc import Collection, Iterator
from compression import bz2, gzip, lzma, zlib, zstd
from contextlib import ExitStack
from typing import Any

import pandas as pd
import pyarrow as pa
lazy from pyarrow import feather, orc, parquet

from fsengine.errors import DataError, format_message, get_message
from fsengine.io.formats.text import align_to_lines, decode_blocks
from fsengine.io.frames import ColumnOptions, convert_pandas_to_arrow
from fsengine.io.limits import REDUCE_MEMORY_HINT, iter_within_memory
from fsengine.io.storage import resolve_location, translate_storage_errors
from fsengine.spec.encoding import detect_encoding
from fsengine.spec.source import Source
lazy from fsengine.io.formats.delimited import read_delimited
lazy from fsengine.io.formats.documents import read_json, read_xml
lazy from fsengine.io.formats.workbook import read_workbook

BLOCK_BYTES = 1 << 25  # the size of one read
JSON_BLOCK_BYTES = 1 << 22  # as Python objects, JSON takes ten times its size
MEMORY_FACTOR = 3  # of a file that is read whole: its bytes, its table and a frame
_CODECS: frozendict[bytes, Any] = frozendict({
    b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open, b"(\xb5/\xfd": zstd.open,
    b'\x04"M\x18': lambda file: pa.CompressedInputStream(file, "lz4"),
})  # fmt: skip
_FORMATS = frozendict(  # signature and suffixes
    parquet=(rb"PAR1", ".parquet .pq"),
    feather=(rb"ARROW1|FEA1", ".feather .arrow .ipc"),
    arrows=(rb"\xff\xff\xff\xff", ".arrows"),
    orc=(rb"ORC[\x00-\x08\n\x0b\x11]", ".orc"),
    workbook=(rb"PK\x03\x04|\xd0\xcf\x11\xe0", ".xlsx .xlsm .xlsb .ods"),
    stata=(rb"<stata_dta>", ".dta"),
    sas7bdat=(rb"\x00{12}\xc2\xea\x81\x60", ".sas7bdat"),
    xport=(rb"HEADER RECORD\*{7}LIBRARY", ".xpt"),
    html=(rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml.*?>\s*)?<(!doctype html|html|table)", ".html .htm"),
    xml=(rb"(\xef\xbb\xbf)?<\?xml", ".xml"),
    json=(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"]*"\s*:', ".json .jsonl .ndjson"),
    sqlite=(rb"SQLite format 3", ""),
    git_lfs=(rb"version https://git-lfs", ""),
)
_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(arff|avro|duckdb|h5|hdf5|(lib)?svm|mat|npy|pdf|pkl|pickle|rd[as]|rdata|z?sav|por|7z|rar)"
)
_CONVERT_HINT = "save the table as Parquet or CSV, or pass it as a frame"
_BINARY = re.compile(rb"(?s)(?=.*\x00).*[\x01-\x08\x0e-\x19]")
_CORRUPTION_ERRORS = (
    pa.ArrowException, ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile,
    lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, tarfile.TarError,
)  # fmt: skip


def read_batches(
    source: Source,
    options: dict[str, Any] | None = None,
    as_text: Collection[Any] = (),
    only: Collection[Any] | None = None,
) -> Iterator[pa.Table]:
    """Yield one table per block of delimited text, JSON Lines or an Arrow stream, or else one.

    `options` go to fsspec. See ColumnOptions for `as_text` and `only`.
    """
    filesystem, path = resolve_location(str(source.path), options)
    try:
        with translate_storage_errors(), ExitStack() as stack:
            file, name = _open_member(stack.enter_context(filesystem.open(path)), path, stack)
            yield from _read_file(file, name, source, ColumnOptions(as_text, only), stack)
        return
    except Exception as error:
        # zipfile and tarfile report a failed read of a remote file as a corrupt archive.
        if isinstance(error.__context__, TimeoutError | ConnectionError):
            raise error.__context__ from None
        if (cause := _describe_error(error)) is None:
            raise
    # Raised outside the handler: a chained library exception would quote cell values.
    raise DataError(format_message(t"Cannot read {source.path}: {cause}"))


def _describe_error(error: Exception) -> str | None:
    """Return the cause without cell values, or None for a transient or unrelated error."""
    match error:
        case DataError():
            return get_message(error)
        case MemoryError():
            return f"there is too little memory for it; {REDUCE_MEMORY_HINT}"
        case FileNotFoundError():
            return "there is no such file or directory"
        case PermissionError():
            return "permission denied"
        case UnicodeError():
            return "its text is in another encoding; set data.encoding"
        case pa.ArrowNotImplementedError():
            return "it uses a type or a compression that pyarrow cannot read"
    if isinstance(error, _CORRUPTION_ERRORS):
        return f"it is damaged, or its format does not match its name ({type(error).__name__})"
    return None


def _open_member(file: Any, name: str, stack: ExitStack) -> tuple[Any, str]:
    """Return the only file of a zip or tar archive and its name, or else `file` and `name`."""
    is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    file.seek(0)
    if is_zip:
        archive = stack.enter_context(zipfile.ZipFile(file))
        if {"[Content_Types].xml", "META-INF/manifest.xml"}.isdisjoint(archive.namelist()):
            name = _get_only_name([n for n in archive.namelist() if not n.endswith("/")], "zip")
            try:
                return stack.enter_context(archive.open(name)), name
            except RuntimeError:  # includes NotImplementedError
                raise DataError("the zip archive has a password or an unknown codec") from None
    elif tarfile.is_tarfile(file):
        tar = stack.enter_context(tarfile.TarFile.open(fileobj=file))
        name = _get_only_name([member.name for member in tar if member.isfile()], "tar")
        return tar.extractfile(name), name
    file.seek(0)
    return file, name


def _get_only_name(names: list[str], archive_type: str) -> str:
    visible = [n for n in names if not posixpath.basename(n).startswith(".")]  # macOS adds ._NAME
    if len(visible) != 1:
        raise DataError(
            format_message(
                t"the {archive_type} archive holds {len(visible)} files, not one: "
                t"{visible[:3]:private}; extract it, and name one file, or several with a glob"
            )
        )
    return visible[0]


def _read_file(
    file: Any, name: str, source: Source, options: ColumnOptions, stack: ExitStack
) -> Iterator[pa.Table]:
    stream = stack.enter_context(io.BufferedReader(file, BLOCK_BYTES))
    head = stream.peek()
    try:
        if codec := next((_CODECS[magic] for magic in _CODECS if head.startswith(magic)), None):
            stream = stack.enter_context(io.BufferedReader(codec(stream), BLOCK_BYTES))
            head, name = stream.peek(), re.sub(r"(?i)\.(gz|gzip|bz2|xz|zstd?|lz4)$", "", name)
        head = head[:1000]
        file_format = _detect_format(name, head)
        if file_format == "delimited":
            encoding = source.encoding or detect_encoding(head)
            if _BINARY.match(head) and not re.match("(?i)utf.?(16|32)", encoding):
                raise DataError(f"it is not text, and its format is unknown; {_CONVERT_HINT}")
            blocks = align_to_lines(decode_blocks(stream, BLOCK_BYTES, source.encoding))
            yield from read_delimited(blocks, BLOCK_BYTES, source, options)
        elif file_format == "json":
            blocks = decode_blocks(stream, JSON_BLOCK_BYTES, source.encoding)
            yield from read_json(blocks, name.lower().endswith((".jsonl", ".ndjson")), options)
        elif file_format == "arrows":
            yield from _read_arrow_stream(pa.ipc.open_stream(stream))
        else:
            parts = iter_within_memory(iter(lambda: stream.read(BLOCK_BYTES), b""), MEMORY_FACTOR)
            yield _parse_content(b"".join(parts), file_format, source, options)
    except OSError as error:
        # bz2 and Arrow report corrupt data as a bare OSError; an I/O failure has an errno.
        raise (pa.ArrowInvalid if type(error) is OSError and not error.errno else error) from None


def _detect_format(name: str, head: bytes) -> str:
    if not head:
        raise DataError("the file is empty")
    suffix = posixpath.splitext(name)[1].lower()
    matches = [key for key, (signature, _) in _FORMATS.items() if re.match(signature, head)]
    matches += [key for key, (_, suffixes) in _FORMATS.items() if suffix in suffixes.split()]
    if not matches and _UNSUPPORTED_SUFFIX.fullmatch(suffix):
        raise DataError(f"its format, {suffix}, is not supported; {_CONVERT_HINT}")
    return matches[0] if matches else "delimited"


def _read_arrow_stream(reader: Any) -> Iterator[pa.Table]:
    batches, byte_count = list[Any](), 0
    for batch in reader:
        if byte_count > BLOCK_BYTES:
            yield pa.Table.from_batches(batches)
            batches, byte_count = [], 0
        batches.append(batch)
        byte_count += batch.get_total_buffer_size()
    yield pa.Table.from_batches(batches, reader.schema)


def _parse_content(raw: bytes, file_format: str, source: Source, options: ColumnOptions) -> Any:
    file, buffer = io.BytesIO(raw), pa.BufferReader(raw)
    match file_format:
        case "parquet":
            return parquet.ParquetFile(buffer, coerce_int96_timestamp_unit="us").read()
        case "feather" | "orc":
            return (orc if file_format == "orc" else feather).read_table(buffer)
        case "stata":  # the codes of value labels need not be ordinal
            return convert_pandas_to_arrow(pd.read_stata(file, order_categoricals=False))
        case "sas7bdat" | "xport":
            encoding = source.encoding or ("cp1252" if file_format == "xport" else "infer")
            return convert_pandas_to_arrow(pd.read_sas(file, format=file_format, encoding=encoding))
        case "xml":
            return read_xml(raw, source, options)
        case "workbook":
            return read_workbook(raw, source, options)
        case "sqlite":
            raise DataError(
                "it is a SQLite database; use data: {database: sqlite:///PATH, table: T}"
            )
        case "git_lfs":
            raise DataError("it is a Git LFS pointer; run `git lfs pull` to fetch the table")
    raise DataError(f"its format, {file_format.upper()}, is not supported; {_CONVERT_HINT}")
