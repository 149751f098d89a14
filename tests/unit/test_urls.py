"""A spec's URL is rejected, or serialized with only its safe parts."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsengine import Spec, SpecError
from fsengine.spec.urls import redact_locations_in_text
from helpers import SECRET_URL_PATTERNS

MARKER = "hunter2"


def make_source(url):
    is_database = url.startswith(("postgresql", "mssql", "oracle", "sqlite", "$"))
    return {"database": url, "table": "t"} if is_database else {"path": url}


def serialize_source(url):
    return Spec.parse({"data": make_source(url), "target": "y"}).plain()["data"]


@pytest.mark.parametrize("pattern", SECRET_URL_PATTERNS)
@settings(max_examples=15)
@given(prefix=st.text("a1@:/?#&;=% ", max_size=3), suffix=st.text("a1@:/?#&;= ", max_size=2))
def test_secret_is_in_no_error_or_serialized_spec(pattern, prefix, suffix):
    is_password = ":{secret}@" in pattern  # only a password is expected to be unescaped
    secret = prefix + MARKER + suffix if is_password else MARKER
    url = pattern.format(secret=secret, address="127.0.0.1:1")
    as_location = (
        [{"data": [url]}, {"output": url}] if "postgresql" not in url or is_password else []
    )
    for fields in ({"data": make_source(url)}, *as_location):
        try:
            text = json.dumps(Spec.parse(fields | {"target": "y"}).plain())
        except SpecError as error:
            text = str(error)
        assert MARKER not in text


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://etl@tenant@host:5432/shop?sslmode=require&application_name=a+b",
        "postgresql://${USER}:${PASSWORD}@${HOST}:${PORT}/shop?sslpassword=${PHRASE}",
        "${SHOP_URL}",
        "${SERVER}/shop?sslmode=require",
        "sqlite:///C:/my data/key=1/a@b.db",
        "mssql+pyodbc://host/shop?driver=ODBC+Driver+18+for+SQL+Server",
        "https://[::1]:8000/d/export?format=csv&gid=3&raw",
        "s3://lake/key=202?/month=1/*#1.parquet",
        "s3://arn:aws:s3:us-west-2:1234:accesspoint/lake/t.parquet",
        "abfs://container@account.dfs.core.windows.net/t.parquet",
        "hf://datasets/owner/name@main/t.csv",
        "simplecache::zip://*.csv::s3://lake/t.zip",
        "/data/a:b@c?token=1.csv",
    ],
)
def test_url_of_safe_parts_is_serialized_unchanged(url):
    assert make_source(url).items() <= serialize_source(url).items()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://t0k3n@host/t.csv?id=7&format=csv", "https://host/t.csv?format=csv&redacted=true"),
        ("postgresql://me:${PW}@host/shop?x=1", "postgresql://me:${PW}@host/shop?redacted=true"),
    ],
)
def test_unknown_parts_are_usable_but_not_serialized(url, expected):
    source = Spec.parse({"data": make_source(url), "target": "y"}).anchored().data
    assert url in (source.path, source.database)
    assert make_source(expected).items() <= serialize_source(url).items()
    assert serialize_source(expected) == serialize_source(url)


def test_locations_in_a_library_message_are_redacted():
    text = "404, url='http://host/t.csv?id=7'; denied: '/lake/name=Ann Lee/day=3/0.csv' out/by=A"
    assert redact_locations_in_text(text) == (
        "404, url='http://host/t.csv?redacted=true'; "
        "denied: '/lake/name=<value>/day=<value>/0.csv' out/by=<value>"
    )
