"""Deployment runs under random kills of the flow, the worker and the server.

It uses the documented commands and Prefect's default settings, and checks outcomes, not time.
Several jobs run concurrently, so that their heartbeat timeouts overlap.
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pandas as pd
import psutil
import yaml

import fsengine
from common import BIN, print_table

FIELDS = {"target": "y", "search": {"kind": "annealing", "steps": 4000}, "runner": {"workers": 1}}
KILL_TARGETS = ["flow", "flow", "worker", "worker", "server"]
PENDING, SEARCHING, PUBLISHED = "while pending", "in the search", "just past the write"
KILL_PHASES = [PENDING, SEARCHING, SEARCHING, PUBLISHED]
FINAL_STATES = ("COMPLETED", "FAILED")
MAX_OUTAGE_SECONDS = 90  # Prefect's client stops retrying after about 60
TIMEOUT_SECONDS = 45 * 60  # for one run; the slowest recovery takes 20 minutes


def log_message(message: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {message}", file=sys.stderr, flush=True)


class Service:
    """A subprocess that can be restarted after it exits, as under a service manager."""

    def __init__(self, log_file: Path, *command: object) -> None:
        self.log_file, self.command = log_file, list(map(str, command))
        self.lock = threading.RLock()
        self.start_process()

    def start_process(self) -> None:
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def ensure_running(self) -> None:
        with self.lock:
            if self.process.poll() is not None:
                self.start_process()

    def kill_processes(self, include_parent: bool = True) -> bool:
        """Kill the process tree, and return whether it contained a process to kill."""
        if self.process.poll() is not None:
            return False
        parent = psutil.Process(self.process.pid)
        processes = [parent] * include_parent + parent.children(recursive=True)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return bool(processes)


def call_api(method: str, path: str, body: Any = None) -> Any:
    """Return the JSON response, or None while the server is down."""
    with suppress(httpx.HTTPError):
        return CLIENT.request(method, path, json=body).raise_for_status().json()
    return None


def wait_until(condition: Callable[[], Any], interval: float = 1.0) -> Any:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(interval)
    return result


def read_state(run_id: str) -> str | None:
    return (call_api("GET", f"/flow_runs/{run_id}") or {}).get("state_type")


def read_added_features() -> set[str]:
    query = {"filter": {"event": {"name": ["fsengine.selection.changed"]}}}
    page, added = call_api("POST", "/events/filter", query), set()
    while page:
        added.update(label for event in page["events"] for label in event["payload"]["added"])
        page = page["next_page"] and call_api("GET", page["next_page"])
    return added


def make_frame(number: int, row_count: int) -> pd.DataFrame:
    """One relevant column is named after `number`, so every run must announce a change."""
    rng = np.random.default_rng(number)
    frame = pd.DataFrame(rng.normal(size=(row_count, 30))).add_prefix("c")
    frame["y"] = frame.c0 + frame.c1 + rng.normal(size=row_count)
    return frame.rename(columns={"c1": f"cause{number}"})


def run_job(directory: Path, numbers: range, server: Service, options: Any) -> list[dict[str, Any]]:
    """Run one deployment on its own worker, with one kill in each run."""
    directory.mkdir()
    name, source, output = directory.name, directory / "table.parquet", directory / "out"
    spec = directory / f"{name}.yaml"
    spec.write_text(yaml.safe_dump(FIELDS | {"data": source.name, "output": output.name}))
    make_frame(options.runs + numbers[0], options.rows).to_parquet(source)
    fsengine.select(spec=spec, progress=False)
    with server.lock:
        wait_until(lambda: call_api("GET", "/health"))
        command = [BIN / "fsengine", "deploy", spec, "--pool", name]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        deployment_id = call_api("GET", f"/deployments/name/select-features/{name}")["id"]
    command = [BIN / "prefect", "worker", "start", "--pool", name, "--limit", 1]
    WORKERS.append(worker := Service(directory / "worker.log", *command))

    def wait_with_worker(condition: Callable[[], Any], interval: float = 1.0) -> None:
        wait_until(lambda: worker.ensure_running() or condition(), interval)

    def list_segments() -> set[Path]:
        return set(output.glob("checkpoints/*/*.arrow"))

    def run_with_kill(number: int) -> dict[str, Any]:
        rng = random.Random(f"{options.seed} {number}")
        target, phase = rng.choice(KILL_TARGETS), rng.choice(KILL_PHASES)
        (frame := make_frame(number, options.rows)).to_parquet(source)
        old_segments = list_segments()
        path = f"/deployments/{deployment_id}/create_flow_run"
        run_id = wait_until(lambda: call_api("POST", path, {"idempotency_key": str(number)}))["id"]

        wait_with_worker(lambda: read_state(run_id) in ("PENDING", "RUNNING", *FINAL_STATES))
        if phase == PENDING:
            time.sleep(rng.uniform(1, 3))
        elif phase == SEARCHING:
            wait_with_worker(lambda: list_segments() - old_segments, 0.2)
        else:
            stored = output / "selection.json"
            wait_with_worker(lambda: f'"cause{number}"' in stored.read_text()[:500], 0.05)
        if target == "server":
            with server.lock:
                was_running = server.kill_processes()
                time.sleep(rng.uniform(5, MAX_OUTAGE_SECONDS))
                server.ensure_running()
                wait_until(lambda: call_api("GET", "/health"))
        else:
            was_running = worker.kill_processes(include_parent=target == "worker")
        log_message(f"run {number}: killed the {target} {phase}")
        wait_with_worker(lambda: read_state(run_id) in FINAL_STATES, 3)

        actual, expected = fsengine.Selection.load(output), fsengine.select(frame, **FIELDS)
        matches = set(actual.features) == set(expected.features) and actual.score == expected.score
        matches = matches and actual.history.equals(expected.history)
        log_message(f"run {number}: {read_state(run_id)}, selection matches: {matches}")
        killed = f"the {target}, {phase}" if was_running else "nothing: it had ended"
        return {"number": number, "id": run_id, "killed": killed, "matches": matches}

    return [run_with_kill(number) for number in numbers]


def run_soak(options: Any, home: Path, port: int) -> bool:
    command = BIN / "prefect", "server", "start", "--host", "127.0.0.1", "--port", port
    server, job_count = Service(home / "server.log", *command), min(options.jobs, options.runs)

    def run_job_at(index: int) -> list[dict[str, Any]]:
        return run_job(home / f"job{index}", range(index, options.runs, job_count), server, options)

    try:
        with ThreadPoolExecutor(job_count) as pool:
            runs = [run for job_runs in pool.map(run_job_at, range(job_count)) for run in job_runs]
        # A late crash report may have rescheduled a finished run.
        wait_until(lambda: all(read_state(run["id"]) in FINAL_STATES for run in runs), 5)
        added_features, rows = read_added_features(), []
        for run in sorted(runs, key=lambda run: run["number"]):
            record = call_api("GET", f"/flow_runs/{run['id']}")
            checks = record["state_name"], run["matches"], f"cause{run['number']}" in added_features
            rows.append([run["number"], run["killed"], record["run_count"], *checks])
    finally:
        for service in [*WORKERS, server]:
            service.kill_processes()
    header = ["Run", "Killed", "Attempts", "State", "Same selection", "Change event"]
    print_table(f"{options.runs} runs, each with a kill", header, rows)
    return all(row[3:] == ["Completed", True, True] for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"runs": 30, "jobs": 5, "rows": 10_000, "seed": 0}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    home = Path(tempfile.mkdtemp(prefix="fsengine-soak-"))
    log_message(f"The logs are in {home}")
    os.environ.update(PREFECT_HOME=str(home), PREFECT_API_URL=f"http://127.0.0.1:{port}/api")
    CLIENT = httpx.Client(base_url=os.environ["PREFECT_API_URL"], timeout=30)
    WORKERS: list[Service] = []
    sys.exit(0 if run_soak(parser.parse_args(), home, port) else "Some runs did not recover")
