"""Retries, timeouts, proxies and regions of remote storage. All servers are on 127.0.0.1."""

import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFile

from fsengine import DataError, Spec
from fsengine.io import remote
from fsengine.io.load import load_table
from fsengine.io.sources.stream import SourceUnavailableError
from fsengine.io.storage import resolve_location


def load_url(url):
    return load_table(None, Spec.parse({"data": url, "target": "y"})).frame


@contextmanager
def serve_responses(*failures):
    """Answer with each (status, Retry-After), then with a table. Yield the URL and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, retry_after = [*failures, (200, "")][min(len(requests), len(failures))]
            requests.append((self.path, time.monotonic()))
            self.send_response(status)
            self.send_header("Retry-After", retry_after)
            self.end_headers()
            self.wfile.write(b"x,y\n1,2\n")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def test_transient_statuses_are_retried_after_their_delay():
    with serve_responses((503, "0"), (429, "1"), (500, formatdate(0))) as (url, requests):
        assert load_url(f"{url}/t.csv").y.tolist() == [2]
    assert len(requests) == 4
    assert requests[2][1] - requests[1][1] >= 1


@pytest.mark.parametrize(
    ("failure", "request_count"), [((503, "0"), 5), ((429, "86400"), 1), ((400, "0"), 1)]
)
def test_retries_are_bounded(failure, request_count):
    with serve_responses(*[failure] * 9) as (url, requests), pytest.raises(OSError):
        load_url(f"{url}/t.csv")
    assert len(requests) == request_count


def test_downloads_use_the_proxy_and_have_no_total_timeout(monkeypatch):
    with serve_responses() as (proxy, requests), serve_responses() as (url, direct_requests):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        load_url(f"{url}/t.csv")
    assert ([path for path, _ in requests], direct_requests) == ([f"{url}/t.csv"], [])
    assert resolve_location(url)[0].client_kwargs["timeout"].total is None


def test_region_and_proxy_reach_s3fs_and_deltalake(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    endpoint, proxy = "http://127.0.0.1:1", "http://127.0.0.1:2"  # never contacted
    options = {"endpoint_url": endpoint, "key": "k", "config_kwargs": {"proxies": {"http": proxy}}}
    assert remote.get_delta_options(resolve_location("s3://bucket/t", options)[0]) == {
        "endpoint_url": endpoint,
        "aws_access_key_id": "k",
        "aws_region": "eu-north-1",
        "proxy_url": proxy,
        "allow_http": "true",
    }
    own = {"s3": {"client_kwargs": {"region_name": "us-west-2"}}}
    assert remote.add_client_options("zip://t.csv::s3://bucket/t.zip", own) == own


def test_failed_read_and_damaged_page_are_told_apart(monkeypatch):
    def fail_to_read(*_):
        raise OSError("timed out")  # no errno, like Arrow's error for a corrupt page

    content = pd.DataFrame({"y": range(1000)}).to_parquet()
    filesystem = fsspec.filesystem("memory")
    for index in range(2):
        filesystem.pipe(f"/damaged/{index}.parquet", content[:4] + b"\xff" * 40 + content[44:])
    with pytest.raises(DataError, match="damaged,") as error:
        load_url("memory://damaged")
    assert not isinstance(error.value, OSError)
    monkeypatch.setattr(MemoryFile, "read", fail_to_read, raising=False)
    with pytest.raises(SourceUnavailableError, match="storage failed"):
        load_url("memory://damaged")
