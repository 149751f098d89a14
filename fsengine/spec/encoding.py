"""Detect the text encoding of a table or a spec."""

import chardet

# Unrestricted, chardet misreads the accented header of a mostly numeric Windows-1252 file.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def is_ascii(raw: bytes) -> bool:
    return raw.isascii() and b"\0" not in raw[:100]  # UTF-16 without a byte order mark has zeros


def detect_encoding(raw: bytes) -> str:
    if is_ascii(raw):
        return "utf-8"
    result = chardet.detect(raw, max_bytes=len(raw), include_encodings=ENCODINGS)
    return result["encoding"] or "utf-8"
