"""How much RAM this process can really take."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# By cgroup version: the limit, the usage, and the entry of memory.stat that is reclaimed first.
_V2 = ("memory.max", "memory.current", "inactive_file")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def available_ram(root: Path = Path("/")) -> int:
    """Bytes: the least of what the machine has free and what each enclosing cgroup allows."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_headroom(root)]))


def _cgroup_headroom(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, names = ("sys/fs/cgroup/memory", _V1) if controllers else ("sys/fs/cgroup", _V2)
        # A container often sees its own group at the top of the mount, whatever `path` says.
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            try:
                yield _headroom(root / mount / level, *names)
            except (OSError, ValueError):  # no such group, or a limit of "max"
                continue


def _headroom(group: Path, limit: str, usage: str, reclaimable: str) -> int:
    headroom = int((group / limit).read_text()) - int((group / usage).read_text())
    stat = group / "memory.stat"
    words = stat.read_text().split() if stat.exists() else []
    return headroom + int(dict(zip(words[::2], words[1::2], strict=True)).get(reclaimable, 0))
