"""A real PostgreSQL server, through ADBC and through SQLAlchemy's own driver."""

from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest
import sqlalchemy
lazy from prefect.blocks.system import Secret
lazy from prefect_sqlalchemy import SqlAlchemyConnector

import fsengine
from fsengine import DataError, Spec
from fsengine.io.load import load_table
from fsengine.io.sources import stream
from fsengine.io.sources.opening import open_source
from helpers import find_free_port, make_planted_frame, on_other_server
from postgres import PASSWORD, find_bin_directory, run_postgres
lazy from fsengine_tasks import ingest

pytestmark = [
    on_other_server,
    pytest.mark.skipif(not find_bin_directory(), reason="PostgreSQL is not installed"),
]
TABLE_NAME = 'orders"; drop table x; 5%'
TABLE = make_planted_frame(300, 3).assign(day=pd.date_range("2026-01-01", periods=300))


@pytest.fixture(scope="module")
def server():
    with run_postgres() as url:
        login = sqlalchemy.make_url(url).set(drivername="postgresql+psycopg", password=PASSWORD)
        engine = sqlalchemy.create_engine(login, isolation_level="AUTOCOMMIT")
        TABLE.to_sql("plain", engine, index=False)
        with engine.connect() as connection:
            connection.connection.cursor().execute(
                """CREATE SCHEMA sales; CREATE TYPE plan AS ENUM ('a', 'b'); CREATE SEQUENCE turn;
                CREATE TABLE sales."orders""; drop table x; 5%" AS SELECT c0::numeric AS "Price: %",
                c1, y, day, day::date AS date, day AT TIME ZONE 'UTC' AS zoned, 'a'::plan AS plan,
                day::text AS text, extract(doy FROM day) AS turn, gen_random_uuid() AS key,
                ARRAY[1] AS list, '{}'::jsonb AS document FROM plain"""
            )
        yield url, engine
        engine.dispose()


@pytest.fixture(params=["adbc", "sqlalchemy"])
def url(server, request, monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", PASSWORD)
    url = server[0].replace("shop@", "shop:${SHOP_PASSWORD}@")
    if request.param == "sqlalchemy":
        monkeypatch.setattr("fsengine.io.sources.opening.find_spec", "sqlalchemy".__eq__)
        return url.replace("postgresql", "postgresql+psycopg")
    return url


def load_database(url, columns=None, **data):
    spec = {"data": {"database": url, **data}, "target": "y", "columns": columns}
    return load_table(None, Spec.parse(spec))


def test_all_types_and_a_name_that_needs_quoting(url):
    result = fsengine.select({"database": url, "table": f"sales.{TABLE_NAME}"}, "y")
    assert sorted(result.features) == ["Price: %", "c1"]
    assert "s3cr" not in result.to_json()


def test_windows_on_every_type_of_time(url):
    for column in ("day", "date", "zoned", "text", "turn"):
        window = {"column": column, "last": 30 if column == "turn" else "30 days"}
        result = load_database(url, table=f"sales.{TABLE_NAME}", window=window)
        np.testing.assert_allclose(result.frame.y, TABLE.y[-30:])


def test_window_and_columns_are_pushed_down(url):
    """The query fails wherever it computes `never`, or `recent` for an old row."""
    query = """SELECT y, day, 1 / (c0 * 0) AS never,
        1 / (day > '2026-06-01')::int AS recent FROM plain WHERE 'a:b%' LIKE 'a%'"""
    window = {"column": "day", "last": "30 days"}
    assert load_database(url, {"ignore": ["never"]}, query=query, window=window).rows_read == 30
    for fields in ({"window": window}, {"columns": {"ignore": ["never"]}}):
        with pytest.raises(DataError, match="failed on one of its rows"):
            load_database(url, query=query, **fields)


def test_errors_name_the_cause_and_no_secret(url, monkeypatch):
    with pytest.raises(DataError, match="does not exist"):
        load_database(url, table="absent")
    with pytest.raises(DataError) as error:
        load_database(url, query="SELECT ('private' || c0)::int AS y FROM plain")
    assert "private" not in str(error.value)
    with pytest.raises(stream.SourceUnavailableError, match="Cannot connect"):
        load_database(f"{url.rpartition(':')[0]}:{find_free_port()}/postgres", table="plain")
    monkeypatch.setenv("SHOP_PASSWORD", "not-the-secret")
    with pytest.raises(DataError, match="password authentication") as error:
        load_database(url, table="plain")
    assert "not-the-secret" not in str(error.value)
    assert not isinstance(error.value, OSError)


def test_lost_connection_raises_a_retryable_error(url, server):
    query = "SELECT n AS y, repeat('x', 1000) AS pad FROM generate_series(1, 200000) AS n"
    source = Spec.parse({"data": {"database": url, "query": query}, "target": "y"}).data
    batches = open_source(source).partitions[0].iter_batches(stream.ColumnRequest())
    next(batches)
    with server[1].connect() as connection:
        connection.exec_driver_sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE backend_type = 'client backend' AND pid != pg_backend_pid()"
        )
    with pytest.raises(stream.SourceUnavailableError, match="connection to the database was lost"):
        list(batches)


def test_credentials_from_blocks(server, client):
    url = server[0]
    Secret(value={"password": PASSWORD}).save("shop", overwrite=True)
    full_url = url.replace("shop@", f"shop:{quote(PASSWORD, safe='')}@")
    connector = SqlAlchemyConnector(
        connection_info=full_url.replace("postgresql", "postgresql+psycopg")
    )
    connector.save("shop", overwrite=True)
    for data, block in [({"database": url}, "shop"), ({}, "sqlalchemy-connector/shop")]:
        result = ingest(data | {"table": "plain"}, "y", credentials=block)
        assert result.row_counts["read"] == 300
        assert "s3cr" not in str([result.spec.plain(), result.source])


def test_values_of_other_types(server, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    query = """SELECT y, (10::numeric ^ 24 + y)::numeric(30, 2) AS key, y * 1.5::money AS price,
        (ARRAY['NaN', 0.25]::numeric[])[y] AS ratio, (ARRAY['infinity', '2026-01-31']::date[])[y]
        AS day, y * interval '1 day 2 hours' AS wait, '24:00'::time AS midnight, (y, 2.5) AS pair,
        ARRAY[1.5] AS list FROM generate_series(1, 2) AS y"""
    frame = load_database(server[0], query=query).frame
    assert frame.key.tolist() == [10**24 + 1, 10**24 + 2]
    assert frame.price.tolist() == [1.5, 3]
    assert frame.iloc[0][["ratio", "day"]].isna().all()
    assert frame.iloc[1, 3:].map(str).tolist() == [
        "0.25", "2026-01-31 00:00:00", "2 days 04:00:00", "00:00:00", "(2,2.5)", "['1.5']",
    ]  # fmt: skip
    for window in ({"column": "ratio", "last": 5}, {"column": "day", "last": "5 days"}):
        assert load_database(server[0], query=query, window=window).frame.y.tolist() == [2]


def test_rows_are_ordered_by_a_primary_key_unless_it_is_random(url, server):
    with server[1].connect() as connection:
        connection.exec_driver_sql(
            """DROP TABLE IF EXISTS serial, random; CREATE TABLE serial (y numeric PRIMARY KEY);
            CREATE TABLE random (key uuid PRIMARY KEY DEFAULT gen_random_uuid(), y int);
            INSERT INTO serial SELECT generate_series(0, 19);
            INSERT INTO random (y) SELECT y FROM serial; UPDATE serial SET y = y WHERE y < 5"""
        )
    for table in ("public.serial", "RANDOM"):
        assert load_database(url, table=table).frame.y.tolist() == list(range(20))


def test_backfill_on_every_type_of_time(url):
    for column in ("day", "date", "zoned", "text"):
        window = {"column": column, "last": "5 days", "until": "2026-01-31"}
        result = load_database(url, table=f"sales.{TABLE_NAME}", window=window)
        np.testing.assert_allclose(result.frame.y, TABLE.y[26:31])


@pytest.mark.parametrize(
    "template",
    [
        "postgres://shop@{address}/postgres?client_encoding=latin1",
        "postgresql+asyncpg://shop@{address}/postgres?ssl=disable&prepared_statement_cache_size=0",
        "postgresql+psycopg://shop@/postgres?host={address}&host={address}",
    ],
)
def test_url_forms(server, monkeypatch, template):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    url = template.format(address=f"127.0.0.1:{sqlalchemy.make_url(server[0]).port}")
    assert load_database(url, query="SELECT chr(246) AS y").frame.y.tolist() == ["ö"]
