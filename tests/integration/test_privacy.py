"""No cell value and no password reaches Prefect, however a run ends."""

import os
import re
import threading
import uuid
from base64 import b64decode
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from prefect import flow
from prefect.client.schemas.filters import LogFilter

from fsengine import DataError, SpecError
from fsengine.io.storage import Directory
from fsengine.publishing.outputs import OutputStore
from fsengine.publishing.publishing import promote_selection
from fsengine_flows import SelectionSpec, compare_methods, select_features, selection_flow
from fsengine_tasks import ingest
from fsengine_tasks.segments import _select_segment
from helpers import SECRET_URL_PATTERNS, find_events, make_planted_frame, on_server, wait_until

pytestmark = [on_server, pytest.mark.usefixtures("no_pictures")]
TEXT_MARKER, NUMBER_MARKER = f"churned{uuid.uuid4().hex[:3]}", 7391846253


@pytest.fixture
def http_address():
    """A server with a table at every path. Its status is 200, or the first part of the path."""
    content = make_planted_frame(100, 2).to_csv(index=False).encode()

    class TableHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(int(status) if (status := self.path[1:4]).isdigit() else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), TableHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def generate_url_specs(http_address, closed_address):
    """A marker in each position of a URL that is readable, refused, absent or unreachable."""
    for pattern in SECRET_URL_PATTERNS:
        if pattern.startswith("postgresql"):
            url = pattern.format(secret=TEXT_MARKER, address=closed_address)
            yield {"data": {"database": url, "table": "t"}}
        else:
            yield {"data": pattern.format(secret=TEXT_MARKER, address=http_address)}
    for address in (f"{http_address}/403", f"{http_address}/404", closed_address):
        yield {"data": f"http://{address}/t.csv?code={TEXT_MARKER}"}


def generate_value_specs(frame, directory):
    """A marker in class labels, partition names and segment values, with and without an error."""
    labels = np.where(frame.y > 0, TEXT_MARKER, "other").astype(object)
    labels[:3] = TEXT_MARKER.upper(), f"{TEXT_MARKER}.", "n/a"
    yield {"data": frame.assign(y=labels)}
    yield {"data": frame.assign(y=labels, leak=labels, c2=frame.index % 2), "by": "c2"}

    for name, damage in {
        "truncated": lambda file: file.write_bytes(file.read_bytes()[:500]),
        "retyped": lambda file: frame.drop(columns="c0").assign(c2="text").to_parquet(file),
        "empty": lambda file: file.write_bytes(b""),
    }.items():
        frame.to_parquet(lake := directory / name, partition_cols=["c0"])
        damage(next(lake.glob(f"c0={TEXT_MARKER}/*")))
        yield {"data": str(lake)}
    yield {"data": {"path": str(lake), "window": {"column": "c0", "last": "3 days"}}}

    segmented = {"data": frame, "by": "c0", "output": str(directory / "segments")}
    yield segmented
    yield segmented | {"data": frame.assign(y=frame.y + frame.c2)}  # a change
    yield segmented | {"data": frame.head(100)}  # every segment is rejected
    output = directory / "segments" / f"c0={TEXT_MARKER}"
    promote_selection(
        OutputStore(Directory(str(output))), min(output.glob("history/*.json")).stem, pin=True
    )
    yield segmented | {"seed": 1}
    (output / "selection.json").write_text('{"format": 99}')
    yield segmented
    (directory / "blocked").mkdir()
    (directory / "blocked" / f"c0={TEXT_MARKER}").touch()  # an OSError that quotes the path
    yield segmented | {"output": str(directory / "blocked")}
    yield {"data": frame.head(9), "by": "c1"}  # every segment is too small


def make_leaking_fitness(error_class):
    def raise_data(X, y):
        raise error_class(X.to_string())

    return {"search": "forward", "fitness": raise_data}


def generate_failing_specs(frame, directory, address):
    """Each spec fails at a different point."""

    def write_file(name, text):
        (directory / name).write_text(text)
        return str(directory / name)

    body, url = frame.to_csv(index=False, header=False), f"https://me:{TEXT_MARKER}@{address}/t.csv"
    yield {"data": frame, "expect": {"c0": {"values": ["b"]}, "c1": {"max": 5}}}
    yield {"data": frame, "expect": {"c0": "number"}}
    yield {"data": frame, **make_leaking_fitness(ValueError)}
    yield {"data": frame, **make_leaking_fitness(OSError)}
    yield {"data": frame, "columns": {"weight": "c0"}}
    yield {"data": frame, "columns": {"time": "c0"}}
    yield {"data": frame, "target": "c0", "task": "regression"}
    yield {
        "data": write_file("lost.csv", f"{TEXT_MARKER},{NUMBER_MARKER},1,2,3,4,5\n{body}"),
        "target": "churned",
    }
    yield {
        "data": write_file(
            "twice.csv",
            f"{TEXT_MARKER},{TEXT_MARKER},{NUMBER_MARKER},{NUMBER_MARKER},3,4,5\n{body}",
        )
    }
    yield {
        "data": write_file("words.csv", f"{TEXT_MARKER},b,{TEXT_MARKER}\n" + "a,b,c\nd,e,f\n" * 30)
    }
    yield {
        "data": write_file(
            "ragged.csv", f"a,y\n1,2\n{TEXT_MARKER},{NUMBER_MARKER},{TEXT_MARKER}\n" + "1,2\n" * 30
        )
    }
    yield {
        "data": write_file(
            "broken.jsonl", f'{{"a": "{TEXT_MARKER}", "y": 1}}\n{{"a": {TEXT_MARKER}}}\n'
        )
    }
    yield {"data": write_file("broken.parquet", TEXT_MARKER)}
    yield {"data": frame.head(4).to_dict("records")}
    yield {"data": frame.head(9).to_dict("list")}
    yield {"data": {TEXT_MARKER: {"c1": NUMBER_MARKER}}}
    yield {"data": url}
    yield {"data": {"database": f"postgresql://me:{TEXT_MARKER}@{address}/shop", "table": "t"}}
    yield {"data": frame, "output": url}


def test_no_marker_reaches_prefect(
    client, caplog, tmp_path, monkeypatch, closed_address, http_address
):
    for task in (ingest, _select_segment):
        monkeypatch.setattr(task, "retries", 0)
    frame = make_planted_frame().assign(
        c0=lambda f: np.where(f.c0 > 0, TEXT_MARKER, "b"),
        c1=lambda f: np.where(f.c1 > 0, NUMBER_MARKER, 1),
    )

    @flow(persist_result=True, log_prints=True)
    def run_parent(row_count):
        print(selection := select_features(frame.head(row_count), "y", output=tmp_path / "out"))
        return selection

    assert sorted(run_parent(600).features) == ["c0", "c1"]
    specs = [
        {"target": "y"} | spec for spec in generate_failing_specs(frame, tmp_path, closed_address)
    ]
    records, url = specs[13], specs[16]["data"]
    messages, completed_count = [], 0
    for spec in chain(
        generate_url_specs(http_address, closed_address), generate_value_specs(frame, tmp_path)
    ):
        state = selection_flow({"target": "y"} | spec, return_state=True)
        completed_count += state.is_completed()
        messages.append(str(state.result(raise_on_failure=False)))
    assert completed_count >= 8
    for key in ("password", "code"):
        with pytest.raises(ValueError, match="URL") as failure:
            SelectionSpec(
                spec={"data": f"http://{http_address}?{key}={TEXT_MARKER}", "target": "y"}
            )
        messages.append(str(failure.value))
    for attempt in (
        *(lambda spec=spec: selection_flow(spec) for spec in [*specs, url, records["data"]]),
        lambda: selection_flow.with_options(name="renamed")(records),
        lambda: compare_methods([records], data=records["data"]),
        lambda: compare_methods([{"target": "y"}], data=url),
        lambda: run_parent(100),  # rejected by the gate
    ):
        started = datetime.now(UTC)
        with pytest.raises((DataError, SpecError, RuntimeError)) as failure:
            attempt()
        messages.append(str(failure.value))
    assert [
        text for text in messages if re.search(f"(?i){TEXT_MARKER}|{NUMBER_MARKER}", text)
    ] == []
    wait_until(lambda: find_events("fsengine.selection.rejected", tmp_path))
    last_attempt = LogFilter(timestamp={"after_": started, "before_": datetime.now(UTC)})
    wait_until(lambda: str(tmp_path / "out") in str(client.read_logs(last_attempt)))

    home = Path(os.environ["PREFECT_HOME"])
    results = [b64decode(f.read_bytes()) for f in home.glob("storage/*")]
    stored = list(results)
    for path in filter(Path.is_file, home.rglob("*")):
        with suppress(FileNotFoundError):  # the server may remove a temporary file
            stored.append(path.read_bytes())
    assert any(b"Selection" in content for content in results)
    assert any(
        b"ValueError in raise_data" in content for content in stored
    )  # the database was read
    markers = (
        f"(?i:{TEXT_MARKER})|{NUMBER_MARKER}".encode(),
        re.escape(np.int64(NUMBER_MARKER).tobytes()),
    )
    pattern = re.compile(b"|".join(markers))
    assert [
        content[max(match.start() - 200, 0) : match.end()]
        for content in [*stored, caplog.text.encode()]
        if (match := pattern.search(content))
    ] == []
