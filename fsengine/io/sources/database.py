"""A SQL table or query, read through SQLAlchemy."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import batched, chain, groupby
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sql

from fsengine.errors import DataError, SpecError
from fsengine.io.sources.scans import open_scan, to_arrow_column
from fsengine.io.sources.stream import SourceUnavailableError, Stream, get_batch_size
from fsengine.io.sources.window import (
    WindowFilter,
    compute_window_start,
    find_latest_values,
    find_window_column,
    get_lower_bound,
    get_upper_limit,
)
from fsengine.spec.source import Source, Window
from fsengine.spec.urls import ENV_VARIABLE, SAFE_OPTIONS

FETCH_CELLS = 100_000  # as Python objects; a few megabytes stay in the processor's cache
# libpq reports no SQLSTATE for a failed connection, and its drivers raise one exception type for
# all causes. Only the server's text distinguishes a rejected login, which must not be retried.
_LOGIN_REJECTED = re.compile("password|denied|not exist", re.IGNORECASE)


def resolve_url(source: Source, login: dict[str, Any]) -> sql.URL:
    """The `url`, `username` and `password` in `login` override those in `source.database`."""

    def expand_variable(match: re.Match[str]) -> str:
        if (value := os.environ.get(match[1])) is None:
            raise SpecError(f"Bad spec: data.database: the environment has no {match[1]}")
        before, after = match.string[: match.start()], match.string[match.end() :]
        is_userinfo = "://" in before and "@" not in before and "@" in after
        return quote(value, safe="") if is_userinfo else value

    if not (text := login.get("url") or ENV_VARIABLE.sub(expand_variable, source.database or "")):
        raise SpecError("Bad spec: data.database is required, unless a block holds the URL")
    try:
        url = sql.make_url(text).set(username=login.get("username"), password=login.get("password"))
    except sql.exc.ArgumentError, ValueError:
        raise SpecError("Bad spec: data.database is not a SQLAlchemy URL") from None
    if url.get_backend_name() == "sqlite":
        if not (path := url.database or "").startswith("file:"):
            if not os.path.isfile(path):
                raise DataError(f"Cannot read {url.database}: there is no such database file")
            url = url.set(database=Path(path).absolute().as_uri())
        return url.update_query_dict({"uri": "true", "mode": "ro"})
    return url.set(drivername=re.sub(r"^postgres\b", "postgresql", url.drivername))


def _quote_name(name: str) -> Any:
    return sql.quoted_name(name, quote=True)


class Database:
    """Any database with a SQLAlchemy driver. No transaction is ever committed."""

    uses_server_cursor = True

    def __init__(self, url: sql.URL, source: Source) -> None:
        self.url, self.source = url, source
        self.name = f"the table {source.table!r}" if source.table else "the query"

    def open_stream(self) -> Stream:
        relation, schema = self._describe_relation()
        window_filter, conditions = None, []
        if window := self.source.window:
            field = schema.field(find_window_column(window, schema.names))
            window_filter, condition = self._resolve_window(window, relation, field)
            conditions.append(condition)
        order = [] if self.source.query else self.find_order_columns(relation, schema)

        def scan_columns(labels: list[str], _: WindowFilter | None) -> Iterator[Any]:
            query = sql.select().select_from(relation).where(*conditions).order_by(*order)
            return self.fetch_columns(query, list(map(schema.field, labels)))

        stream = open_scan(self.name, schema, scan_columns, window_filter)
        metadata = {"kind": self.url.get_backend_name()}
        return replace(stream, metadata=metadata, infers_types=True, has_typed_cells=True)

    def _describe_relation(self) -> tuple[Any, pa.Schema]:
        """Return the FROM clause and its schema. `a.b` is tried as schema.table, then as a name."""
        relations: list[Any] = []
        if query := self.source.query:
            # The newline ends a trailing comment. SQLAlchemy reads a bare colon as a parameter.
            text = sql.text(query.strip().rstrip(";").replace(":", r"\:") + "\n")
            relations.append(text.columns().subquery("source"))
        # Oracle and Snowflake store an unquoted name in upper case, and PostgreSQL in lower case.
        table_name = self.source.table or ""
        for name in filter(
            None, dict.fromkeys([table_name, table_name.upper(), table_name.lower()])
        ):
            if "." in name:
                schema, table = map(_quote_name, name.rsplit(".", 1))
                relations.append(sql.table(table, schema=schema))
            relations.append(sql.table(_quote_name(name)))
        errors = []
        for relation in relations:
            try:
                return relation, self.fetch_schema(sql.select(sql.text("*")).select_from(relation))
            except SourceUnavailableError:
                raise
            except DataError as error:
                errors.append(error)
        raise errors[0]

    def _resolve_window(
        self, window: Window, relation: Any, field: Any
    ) -> tuple[WindowFilter, Any]:
        """Return the filter and a condition for it, using queries that an index can answer."""
        column: Any = sql.column(_quote_name(field.name))
        query, limit = sql.select().select_from(relation), get_upper_limit(window)
        (maximum,) = self.fetch_columns(query, [field], sql.func.max)
        dtype, queries = maximum.field(0).type, [query.distinct()]
        if dtype != pa.null() and (window.span or window.until is not None):
            bound = get_lower_bound(compute_window_start(window, limit), dtype)
            queries.insert(0, query.distinct().where(column >= bound))

        def iter_candidates() -> Iterator[pa.Table]:
            """The maximum may be after the limit, or be NaN or infinite."""
            has_end = False
            for batches in [[maximum], *(self.fetch_columns(k, [field]) for k in queries)]:
                for batch in () if has_end else batches:
                    has_end |= find_latest_values(window, batch[0])[0] is not None
                    yield batch

        window_filter = WindowFilter.from_batches(window, iter_candidates())
        return window_filter, column >= get_lower_bound(window_filter.start, dtype)

    def find_order_columns(self, table: Any, schema: pa.Schema) -> list[Any]:
        """Return the primary key, unless it is all text: a UUID's order would shuffle a series."""
        if not (names := [name for name in self.fetch_key(table) if name in schema.names]):
            return []
        query = sql.select().select_from(table).limit(1)
        types = next(self.fetch_columns(query, list(map(schema.field, names)))).schema.types
        if not any(pa.types.is_primitive(k) or pa.types.is_decimal(k) for k in types):
            return []
        for name in names:  # qualified by the table, as a bare name would refer to the output
            table.append_column(sql.column(_quote_name(name)))
        return list(table.columns)

    def fetch_key(self, table: Any) -> list[str]:
        def inspect_key(connection: Any) -> Iterator[str]:
            dialect = connection.dialect
            with suppress(sql.exc.SQLAlchemyError, NotImplementedError):  # such as for a view
                key = sql.inspect(connection).get_pk_constraint(table.name, table.schema)
                names = key["constrained_columns"]
                yield from (
                    map(dialect.denormalize_name, names)
                    if dialect.requires_name_normalize
                    else names
                )

        return list(self._run_connected(inspect_key, reads_rows=False))

    def fetch_schema(self, query: Any) -> pa.Schema:
        return next(self.fetch_batches(query.where(sql.text("1 = 0")), reads_rows=False)).schema

    def fetch_columns(
        self, query: Any, fields: list[pa.Field], aggregate: Any = lambda column: column
    ) -> Iterator[Any]:
        """Yield `fields` from `query`, which has no columns yet, in at least one batch."""
        columns = [
            self.cast_for_fetch(aggregate(sql.column(_quote_name(k.name))), k) for k in fields
        ]
        for batch in self.fetch_batches(query.add_columns(*columns)):
            arrays = list(map(self.convert_column, batch.columns, fields, strict=True))
            yield pa.table(arrays, [field.name for field in fields])

    def cast_for_fetch(self, expression: Any, field: pa.Field) -> Any:
        return expression

    def convert_column(self, column: Any, field: pa.Field) -> Any:
        """Convert decimals to floats, except for integers, which may be keys of any length."""
        if pa.types.is_decimal(column.type):
            return convert_numeric(column.cast(pa.string()))
        return column

    def fetch_batches(self, query: Any, reads_rows: bool = True) -> Iterator[Any]:
        return self._run_connected(lambda k: self._execute_query(k, query), reads_rows)

    def _run_connected(
        self, run: Callable[[Any], Iterator[Any]], reads_rows: bool
    ) -> Iterator[Any]:
        """If `run` `reads_rows`, the server's error message is withheld: it may quote a cell."""
        try:
            connection = self._open_connection()
        except (ImportError, sql.exc.NoSuchModuleError) as error:
            raise SpecError(f"Bad spec: data.database needs a driver: {error}") from None
        except Exception as error:  # each driver has its own exception types
            reason = self._redact_error(error)
            error_type = DataError if _LOGIN_REJECTED.search(reason) else SourceUnavailableError
            raise error_type(f"Cannot connect to the database: {reason}") from None
        try:
            yield from run(connection)
            return
        except MemoryError:
            raise
        except Exception as error:
            error_type, reason = DataError, self._redact_error(error)
            if not self._is_connected(connection):
                error_type = SourceUnavailableError
                reason = "the connection to the database was lost"
            elif reads_rows:
                reason = f"the database failed on one of its rows ({type(error).__name__})"
        finally:
            with suppress(Exception):  # closing a lost connection fails
                connection.close()
        # Raised outside the handler, so that the driver's exception is not kept as __context__.
        raise error_type(f"Cannot read {self.name}: {reason}")

    def _redact_error(self, error: Exception) -> str:
        """Return the first line of the driver's message, with credentials masked."""
        message = str(getattr(error, "orig", None) or error).strip() or type(error).__name__
        secrets = [v for k, v in self.url.query.items() if k.lower() not in SAFE_OPTIONS]
        for secret in map(str, filter(None, [self.url.password, *secrets])):
            message = message.replace(secret, "***").replace(quote(secret, safe=""), "***")
        return message.splitlines()[0]

    def _open_connection(self) -> Any:
        url = self.url
        if url.get_dialect().is_async:  # the backend's default driver is synchronous
            url = url.set(drivername=url.get_backend_name())
        return sql.create_engine(url, poolclass=sql.NullPool).connect()

    def _is_connected(self, connection: Any) -> bool:
        return not connection.invalidated

    def _execute_query(self, connection: Any, query: Any) -> Iterator[Any]:
        fetch_size = max(100, FETCH_CELLS // max(len(query.selected_columns), 1))
        # By default SQLAlchemy lowers Oracle's and Snowflake's names, which then match no column.
        options = {"stream_results": self.uses_server_cursor, "driver_column_names": True}
        result = connection.execute(query, execution_options=options)
        names, row_lists = list(result.keys()), self.iter_row_lists(result, fetch_size)
        first_rows: list[Any] = next(row_lists, [])  # an empty result still gives a batch
        tables = (_convert_rows(names, rows) for rows in chain([first_rows], row_lists))
        fetches_per_batch = max(1, get_batch_size(len(names)) // fetch_size)
        for _, run in groupby(tables, lambda table: table.schema):
            for parts in batched(run, fetches_per_batch, strict=False):
                yield pa.concat_tables(parts).combine_chunks()

    def iter_row_lists(self, result: Any, size: int) -> Iterator[Any]:
        yield from result.yield_per(size).partitions()


class SQLite(Database):
    uses_server_cursor = False  # SQLAlchemy would prefetch a row from the cursor

    def iter_row_lists(self, result: Any, size: int) -> Iterator[Any]:
        """The driver's cursor streams already, and SQLAlchemy's rows would add a quarter."""
        return iter(partial(result.cursor.fetchmany, size), [])

    def find_order_columns(self, table: Any, schema: pa.Schema) -> list[Any]:
        """Without ORDER BY, rows come in the order of whichever index the planner uses."""
        row_id: Any = sql.literal_column("_rowid_")
        with suppress(DataError):  # a view or a WITHOUT ROWID table
            self.fetch_schema(sql.select(row_id).select_from(table))
            return [row_id]
        return super().find_order_columns(table, schema)


def _convert_rows(names: list[str], rows: Sequence[Sequence[Any]]) -> pa.Table:
    cells = list(chain.from_iterable(rows))  # slicing this is much faster than zip(*rows)
    return pa.table([to_arrow_column(cells[k :: len(names)]) for k in range(len(names))], names)


def convert_numeric(text: Any) -> Any:
    """Convert decimal numbers, given as text, to the first type that holds them all."""
    if not pc.any(pc.match_substring_regex(text, r"\.\d*[1-9]|[EIN]")).as_py():
        for dtype in (pa.int64(), pa.decimal128(38)):
            with suppress(pa.ArrowInvalid):
                return pc.replace_substring_regex(text, r"\.0*$", "").cast(dtype)
    return text.cast(pa.float64())
