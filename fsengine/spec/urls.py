"""URLs in a spec: a known credential is rejected, and only allowlisted parts are ever stored."""

import os
import re
from typing import Annotated
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer
lazy import sqlalchemy as sql

ENV_VARIABLE = re.compile(r"\$\{(\w+)\}")  # expanded in data.database
REDACTION_MARK = "redacted=true"  # the last query option of a URL from which a part was removed
# Query options that select a format, a revision, a database object or a transport setting.
SAFE_OPTIONS = frozenset({
    "dl", "download", "export", "format", "gid", "inline", "output", "raw", "ref", "revision",
    "sheet", "single", "version", "versionid",
    "catalog", "database", "dbname", "host", "http_path", "location", "port", "region_name", "role",
    "s3_staging_dir", "schema", "service", "service_name", "user", "warehouse", "work_group",
    "application_name", "charset", "client_encoding", "connect_timeout", "driver", "encrypt",
    "gssencmode", "immutable", "mode", "options", "protocol", "secure", "ssl", "ssl_ca", "sslcert",
    "sslmode", "sslrootcert", "target_session_attrs", "timeout", "trusted_connection",
    "trustservercertificate", "unix_socket", "uri",
})  # fmt: skip
# In these schemes the user name is a login or a container. In others it may be a token.
_SCHEMES_WITH_USER = frozenset(
    {"abfs", "abfss", "az", "ftp", "hdfs", "oci", "sftp", "smb", "ssh", "wasb", "wasbs", "webhdfs"}
)
_SECRET_OPTION = re.compile(r"(pass(word|wd)?|pwd|secret|sig(nature)?|token|key(_?id)?)=", re.I)
_CHAIN_SEPARATOR = re.compile(r"::(?=(?:\w+::)*[\w+]+://)")  # fsspec's, as in zip://a.csv::s3://b
# Outside HTTP, `?` is a wildcard, and `#` and `;` are ordinary, unless an option follows.
_OPTIONS_START = re.compile(r"[?#;](?=[\w.%-]+=)")
# An `@` after a colon in the authority: a password with `/`, `?` or `#`, which ends the authority.
_UNESCAPED_PASSWORD = re.compile(r"://[^/?#\[:]*:.*@", re.DOTALL)
_URL_IN_TEXT = re.compile(r"[a-z][\w+]*://[^\s'\"<>]*[^\s'\"<>.,:;)]", re.I)
_PARTITION_VALUE = re.compile(r"([/\\][^\s/\\=?]+=)([^/\n]*(?=/)|[^\s'\"]*)")
_PLACEHOLDER_BASE = 7_531_000_000  # digits are valid in every part of a URL, including the port


def validate_location(location: str) -> str:
    """Raise ValueError if a path or an fsspec URL holds a password or a known secret option."""
    _rebuild_location(location)
    return location


def redact_location(location: str) -> str:
    """Return a valid path or fsspec URL with only its safe parts."""
    return _mark_if_incomplete(location, _rebuild_location(location))


def validate_database_url(url: str) -> str:
    """Raise ValueError if a SQLAlchemy URL holds a password or a known secret option."""
    _rebuild_database_url(url)
    return url


def redact_database_url(url: str) -> str:
    """Return a valid SQLAlchemy URL with only its safe parts. `${NAME}` is safe in any part."""
    return _mark_if_incomplete(url, _rebuild_database_url(url))


def is_redacted(url: str) -> bool:
    return "://" in url and url.endswith(REDACTION_MARK)


def redact_locations_in_text(text: str) -> str:
    """Redact the URLs and the `key=value` directories in a message, which a library may quote."""

    def redact_match(match: re.Match[str]) -> str:
        try:
            return redact_location(match[0])
        except ValueError:
            return "<URL>"

    return _PARTITION_VALUE.sub(r"\1<value>", _URL_IN_TEXT.sub(redact_match, text))


def _mark_if_incomplete(original: str, rebuilt: str) -> str:
    """Return `original` if `rebuilt` differs only in escaping and in the order of its options."""
    before, after = (
        sorted(filter(str.isalnum, unquote(url).lower())) for url in (original, rebuilt)
    )
    if before == after:
        return original
    return f"{rebuilt}{'&' if '?' in rebuilt else '?'}{REDACTION_MARK}"


def _rebuild_location(location: str) -> str:
    if "://" not in location:
        return location
    urls = _CHAIN_SEPARATOR.split(location)
    return "::".join(_rebuild_url(url) if "://" in url else url for url in urls)


def _rebuild_url(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:  # its message quotes the authority
        raise ValueError("is not a valid URL") from None
    user, _, host = parts.netloc.rpartition("@")
    path, query = url.partition(f"//{parts.netloc}")[2], ""
    is_http = parts.scheme in ("http", "https")
    if options_start := re.search("[?#;]", path) if is_http else _OPTIONS_START.search(path):
        path, query = path[: options_start.start()], path[options_start.end() :]
    has_password = parts.scheme != "file" and _UNESCAPED_PASSWORD.search(url)
    if has_password or _SECRET_OPTION.search(unquote(query)):
        raise ValueError(
            "a URL must hold no credentials; use the environment or a block. "
            "Write an @ that follows a port as %40"
        )
    if user and parts.scheme in _SCHEMES_WITH_USER:
        host = f"{user}@{host}"
    options = parse_qsl(re.split("[#;]", query)[0], keep_blank_values=True)
    safe_query = urlencode([(key, value) for key, value in options if key.lower() in SAFE_OPTIONS])
    return f"{parts.scheme}://{host}{path}{'?' if safe_query else ''}{safe_query}"


def _rebuild_database_url(text: str) -> str:
    variables = dict.fromkeys(match[0] for match in ENV_VARIABLE.finditer(text))
    placeholders = {name: str(_PLACEHOLDER_BASE + index) for index, name in enumerate(variables)}
    prefix = "any://" if "://" not in text and ENV_VARIABLE.match(text) else ""
    try:
        url = sql.make_url(prefix + ENV_VARIABLE.sub(lambda match: placeholders[match[0]], text))
    except sql.exc.ArgumentError:
        raise ValueError(
            "must be a URL, such as postgresql://host/shop or sqlite:///shop.db"
        ) from None

    def is_literal(value: str | None) -> bool:
        return bool(re.sub("|".join(placeholders.values()), "", value or ""))

    options = [(key, value) for key, values in url.normalized_query.items() for value in values]
    literal_options = [(key, value) for key, value in options if is_literal(value)]
    # These characters in these parts show a login that the parser did not recognize.
    is_misparsed = (
        re.search("[?;=]", url.username or "")
        or (url.host and re.search("[@;=#]", url.host + (url.database or "")))
        or re.search(":@.*@", text)
    )
    has_secret = any(_SECRET_OPTION.search(f"{key}={value}") for key, value in literal_options)
    if is_literal(url.password) or is_misparsed or has_secret:
        raise ValueError(
            "a URL must hold no credentials; write ${NAME} for a variable of the environment, "
            "or name a block under credentials"
        )
    unsafe_keys = [key for key, _ in literal_options if key.lower() not in SAFE_OPTIONS]
    rebuilt = url.difference_update_query(unsafe_keys).render_as_string(hide_password=False)
    for name, placeholder in placeholders.items():
        rebuilt = rebuilt.replace(placeholder, name)
    return rebuilt.removeprefix(prefix)


def _require_safe_location(location: str) -> str:
    if redact_location(location) != location:
        raise ValueError(
            "a URL must hold no credentials, nor options that may be one; use the environment or "
            "a block"
        )
    return location


_Path = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
]
# Its JSON form is redacted, so whatever stores or sends a spec gets only the safe parts.
SourceLocation = Annotated[
    _Path, AfterValidator(validate_location), PlainSerializer(redact_location, when_used="json")
]
DatabaseUrl = Annotated[
    str,
    AfterValidator(validate_database_url),
    PlainSerializer(redact_database_url, when_used="json"),
]
# An output or a cluster's address is shown in events and messages, so all its parts must be safe.
Location = Annotated[_Path, AfterValidator(_require_safe_location)]
