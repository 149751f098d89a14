"""Decode a byte stream in blocks."""

import codecs
from collections.abc import Iterable, Iterator
from io import BufferedReader
from typing import Any

from fsengine.errors import DataError
from fsengine.io.limits import MAX_LINE_LENGTH
from fsengine.spec.encoding import detect_encoding, is_ascii


def decode_blocks(
    stream: BufferedReader[Any], block_bytes: int, encoding: str | None
) -> Iterator[str]:
    """Unless `encoding` is set, the first block that is not ASCII determines it."""
    decoder, prefix = None, "\ufeff"
    while raw := stream.read(block_bytes):
        if decoder is None and (encoding or not is_ascii(raw)):
            sample = raw + stream.peek()[:4]  # completes a character that the block cuts
            decoder = codecs.getincrementaldecoder(encoding or detect_encoding(sample))()
            del sample
        text = decoder.decode(raw) if decoder else raw.decode("ascii")
        del raw
        yield text.removeprefix(prefix)
        prefix = ""
    if decoder:
        yield decoder.decode(b"", final=True)


def align_to_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Move each block's incomplete last line to the next block."""
    tail = ""
    for block in blocks:
        capacity = MAX_LINE_LENGTH - len(tail)
        if len(block) > capacity and all(block.find(k, 0, capacity + 1) < 0 for k in "\n\r"):
            raise DataError(f"a line is over the limit of {MAX_LINE_LENGTH:,} characters")
        # A final carriage return may be the first half of a line ending.
        if end := block.rfind("\n") + 1 or block.rfind("\r", 0, -1) + 1:
            block, tail = tail + block[:end], block[end:]
            yield block
        else:
            tail += block
    if tail:
        yield tail
