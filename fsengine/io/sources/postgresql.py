"""PostgreSQL through ADBC, which streams Arrow batches."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

import pyarrow as pa
import sqlalchemy as sql
from adbc_driver_postgresql import dbapi
from sqlalchemy.dialects.postgresql.psycopg2 import PGDialect_psycopg2

from fsengine.io.sources.database import Database, convert_numeric

CONNECT_TIMEOUT_SECONDS = 20
_DIALECT: Any = PGDialect_psycopg2(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
# URL options of asyncpg, psycopg and pg8000, with libpq's name, or None where it has none.
_LIBPQ_NAMES = frozendict(dict.fromkeys((
    "async_fallback", "autocommit", "command_timeout", "max_cacheable_statement_size",
    "max_cached_statement_lifetime", "prepare_threshold", "prepared_statement_cache_size",
    "statement_cache_size", "tcp_keepalive",
)), ssl="sslmode", timeout="connect_timeout", database="dbname")  # fmt: skip
_SSL_MODES = frozendict(true="require", false="disable")
_SESSION_SETTINGS = (
    "TRANSACTION READ ONLY",
    # Each of these would make the order of the rows differ between runs.
    "LOCAL synchronize_seqscans = off",
    "LOCAL max_parallel_workers_per_gather = 0",
)
_PRIMARY_KEY_QUERY = sql.text(
    "SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY(indkey)"
    " WHERE indisprimary AND indrelid = to_regclass(:name) ORDER BY array_position(indkey, attnum)"
)


def _get_type_name(field: pa.Field) -> bytes:
    return bytes(field.metadata[b"POSTGRESQL:type"])


class PostgreSQL(Database):
    def fetch_key(self, table: Any) -> list[str]:
        query = _PRIMARY_KEY_QUERY.bindparams(name=_DIALECT.identifier_preparer.format_table(table))
        batches = self.fetch_batches(query, reads_rows=False)
        return [name for batch in batches for name in batch[0].to_pylist()]

    def cast_for_fetch(self, expression: Any, field: pa.Field) -> Any:
        """ADBC returns money in cents and unknown types as raw bytes, and fails on records."""
        type_name, dtype = _get_type_name(field), field.type
        if type_name in (b"numeric", b"money"):
            number = sql.cast(expression, sql.Numeric)
            return sql.cast(sql.func.nullif(number, sql.literal_column("'NaN'")), sql.Text)
        if type_name == b"time":  # Arrow has no 24:00, which addition wraps to 00:00
            return expression + sql.literal_column("interval '0'")
        if pa.types.is_list(dtype):
            is_plain = pa.types.is_integer(dtype.value_type) or pa.types.is_floating(
                dtype.value_type
            )
            return expression if is_plain else sql.cast(expression, sql.ARRAY(sql.Text))
        is_unreadable = pa.types.is_struct(dtype) or isinstance(dtype, pa.BaseExtensionType)
        return sql.cast(expression, sql.Text) if is_unreadable else expression

    def convert_column(self, column: Any, field: pa.Field) -> Any:
        is_numeric = _get_type_name(field) in (b"numeric", b"money")
        return convert_numeric(column) if is_numeric else column

    def _open_connection(self) -> Any:
        options = {"connect_timeout": CONNECT_TIMEOUT_SECONDS, "application_name": "fsengine"}
        options["keepalives_idle"] = CONNECT_TIMEOUT_SECONDS  # the TCP default is two hours
        # The dialect converts SQLAlchemy's forms of a list of hosts.
        for name, value in _DIALECT.create_connect_args(self.url)[1].items():
            if name == "unix_sock":
                options["host"], options["port"] = posixpath.dirname(value), value.split(".")[-1]
            elif libpq_name := _LIBPQ_NAMES.get(name, name):
                options[libpq_name] = (
                    _SSL_MODES.get(value.lower(), value) if name == "ssl" else value
                )
        options["client_encoding"] = "UTF8"  # the only one that Arrow has
        return dbapi.connect(f"postgresql://?{urlencode(options, quote_via=quote)}")

    def _is_connected(self, connection: Any) -> bool:
        with suppress(Exception):
            connection.rollback()
            with connection.cursor() as cursor:
                cursor.execute("SELECT 1")
            return True
        return False

    def _execute_query(self, connection: Any, query: Any) -> Iterator[Any]:
        # ADBC streams with COPY, which takes no parameters.
        statement = query.compile(dialect=_DIALECT, compile_kwargs={"literal_binds": True})
        with connection.cursor() as cursor:
            for setting in _SESSION_SETTINGS:
                cursor.execute(f"SET {setting}")
            cursor.execute(str(statement))
            reader = cursor.fetch_record_batch()
            yield next(reader, pa.Table.from_batches([], reader.schema))
            yield from reader
