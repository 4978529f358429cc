"""What this process may use, by the machine, its cgroups and its own limits."""

import math
import sys
from contextlib import suppress
from pathlib import Path

from plugrl_async.errors import ConfigError

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# These are below the smallest sizes that were measured. So a run is refused only if it cannot
# possibly fit.
_ENV_BYTES, _WORKER_BYTES, _COLLECTOR_BYTES = 3_000, 3_000_000, 25_000_000


def cgroup_folders(controller: str, root: Path, membership: Path) -> set[Path]:
    """This process's cgroup and those above it, in both versions of cgroups."""
    folders = {root, root / controller}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                base = root / controller if controllers else root
                folders.update(base / part for part in (group, *group.parents))
    return folders


def _cgroup_limit(controller: str, *files: str) -> float:
    limit = math.inf
    for folder in cgroup_folders(controller, CGROUPS, MEMBERSHIP):
        for name in files:
            with suppress(OSError, ValueError):  # no such file, or "max"
                limit = min(limit, int((folder / name).read_text()))
    return limit


def own_limit(name: str) -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    soft, _ = resource.getrlimit(getattr(resource, name))
    return math.inf if soft == resource.RLIM_INFINITY else soft


def free_memory() -> float:
    import psutil

    allowed = _cgroup_limit("memory", "memory.max", "memory.limit_in_bytes")
    return min(psutil.virtual_memory().available, allowed)


def check_fits(
    envs: int,
    workers: int = 0,
    collectors: int = 1,
    worker_bytes: int = _WORKER_BYTES,
    cure: str = "Use fewer envs, workers or processes.",
) -> None:
    """Refuse at once what would run out of memory or processes. Each collector has that many."""
    processes = collectors * (1 + workers)
    allowed = min(_cgroup_limit("pids", "pids.max"), own_limit("RLIMIT_NPROC"))
    if processes > allowed:
        raise ConfigError(
            f"This needs {processes:,} processes, and {allowed:,.0f} are allowed. {cure}"
        )
    each = envs * _ENV_BYTES + workers * worker_bytes
    needed, free = collectors * (each + _COLLECTOR_BYTES) - _COLLECTOR_BYTES, free_memory()
    if collectors == 1:
        free = min(free, own_limit("RLIMIT_AS") * (1 + workers))
    if needed > free:
        raise ConfigError(
            f"{collectors * envs:,} envs in {processes:,} processes need at least "
            f"{needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are to be had. {cure}"
        )
