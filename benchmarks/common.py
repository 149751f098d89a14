"""Timing, worker processes and Markdown output, shared by the benchmarks."""

import multiprocessing
import os
import platform
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
SCALE = float(os.environ.get("BENCH_SCALE", "1"))
SPAWN = multiprocessing.get_context("spawn")
THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
LIBRARIES = (
    "numpy", "numba", "pandas", "scikit-learn", "lightgbm", "prefect", "catboost", "ipss", "mdfs",
)  # fmt: skip
os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")

type Rows = Iterator[Sequence[Any]]


def scale_count(count: int, minimum: int = 1) -> int:
    """Multiply a row or run count by BENCH_SCALE, which allows a quick trial of a script."""
    return max(minimum, round(count * SCALE))


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a new process, so that memory measurements cover only this call."""
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


def _pin_to_core(free_cores: Any) -> None:
    os.sched_setaffinity(0, {free_cores.get()})


def map_in_processes(
    function: Callable[[Any], Any], jobs: Iterable[Any], workers: int | None = None
) -> Iterator[Any]:
    """Map `function` over `jobs` in order, in single-threaded processes pinned to one core each."""
    os.environ.update(dict.fromkeys(THREAD_LIMITS, "1"))
    cores, free_cores = sorted(os.sched_getaffinity(0))[:workers], SPAWN.SimpleQueue()
    for core in cores:
        free_cores.put(core)
    with ProcessPoolExecutor(len(cores), SPAWN, _pin_to_core, (free_cores,)) as pool:
        yield from pool.map(function, jobs)


def run_case(case: Callable[[], Rows]) -> Rows:
    """Yield the rows of `case`. An exception becomes a row, so that the other cases still run."""
    try:
        yield from case()
    except Exception as error:
        traceback.print_exc()
        yield case.__name__, f"failed: {type(error).__name__}"


def collect_rows(case: Callable[[], Rows]) -> list[Sequence[Any]]:
    """Return the rows of `case` as a list, which a worker process can pickle."""
    return list(run_case(case))


def measure_memory(function: Callable[[], Any]) -> tuple[float, int, Any]:
    """Return the elapsed seconds, the peak increase of RSS in bytes, and the result."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak RSS
    before = psutil.Process().memory_info().rss
    elapsed, result = measure_time(function)
    return elapsed, get_peak_memory() - before, result


def get_peak_memory() -> int:
    """Return this process's peak RSS in bytes. `getrusage` would inherit the parent's peak."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def measure_cpu_time(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    return measure_time(function, repeats, time.process_time)


def measure_time(
    function: Callable[[], Any], repeats: int = 1, clock: Callable[[], float] = time.perf_counter
) -> tuple[float, Any]:
    """Return the minimum time over `repeats` calls, and the last result."""
    best = float("inf")
    for _ in range(repeats):
        started = clock()
        result = function()
        best = min(best, clock() - started)
    return best, result


def format_seconds(value: float) -> str:
    if value < 1e-3:
        return f"{value * 1e6:.0f} µs"
    return f"{value * 1e3:.0f} ms" if value < 1 else f"{value:.1f} s"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table, flushing each row so that a long run shows its progress."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def select_cases(cases: dict[str, Any]) -> dict[str, Any]:
    """Return the cases named on the command line, or all if none is named."""
    return {name: case for name, case in cases.items() if name in sys.argv[1:] or not sys.argv[1:]}


@contextmanager
def run_prefect_server() -> Iterator[None]:
    """Enter before Prefect is imported."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(PREFECT_HOME=home, PREFECT_API_URL="http://{}:{}/api".format(*address))
        os.environ.update(PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="ERROR")
        command = [BIN / "prefect", "server", "start", "--host", address[0], "--port", address[1]]
        server = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(address) == 0:
                        break
                time.sleep(0.2)
            yield
        finally:
            server.kill()
            server.wait()


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu_model = next(
        (line.split(": ")[1] for line in lines if "model name" in line), platform.machine()
    )
    versions = [f"Python {platform.python_version()}"]
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB"
    core_count = len(os.sched_getaffinity(0))
    return f"{core_count} cores of {cpu_model} and {memory}, with {', '.join(versions)}"
