"""The memory limit of this process's Linux control group."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_memory_limit() -> float:
    """Return the lowest limit, in bytes, of the cgroup and its ancestors; inf if there is none."""
    limit = math.inf
    for file in _iter_limit_files():
        with suppress(OSError):
            if (text := file.read_text().strip()).isdigit():  # "max" and "-1" mean unlimited
                limit = min(limit, int(text))
    return limit


def _iter_limit_files() -> Iterator[Path]:
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own_group = Path(path.lstrip("/"))
            for group in (own_group, *own_group.parents):
                if not controllers:  # cgroup v2
                    yield CGROUP_ROOT / group / "memory.max"
                elif "memory" in controllers.split(","):  # cgroup v1
                    yield CGROUP_ROOT / "memory" / group / "memory.limit_in_bytes"
