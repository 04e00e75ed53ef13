"""How much RAM this process can really take."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class _Names(NamedTuple):
    """Where a version of cgroups keeps its figures. The last two are entries of `memory.stat`."""

    mount: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]
    unwritten: tuple[str, ...]


_V2 = _Names(
    "sys/fs/cgroup",
    ("memory.max", "memory.high"),  # Past the latter, the group is slowed to a crawl.
    "memory.current",
    ("active_file", "inactive_file"),
    ("file_dirty", "file_writeback"),
)
_V1 = _Names(
    "sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
    ("total_dirty", "total_writeback"),
)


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
        names = _V1 if controllers else _V2
        # A container often sees its own group at the top of the mount, whatever `path` says.
        group = Path(path.lstrip("/"))
        for level, limit in itertools.product((group, *group.parents), names.limits):
            folder = root / names.mount / level
            try:
                yield int((folder / limit).read_text()) - _in_use(folder, names)
            except (OSError, ValueError):  # no such group, or a limit of "max"
                continue


def _in_use(group: Path, names: _Names) -> int:
    """The group's memory, less the clean page cache, which the kernel gives up on demand."""
    stat = group / "memory.stat"
    words = stat.read_text().split() if stat.exists() else []
    figures = dict(zip(words[::2], words[1::2], strict=True))
    cached, unwritten = (
        sum(int(figures.get(name, 0)) for name in entries)
        for entries in (names.page_cache, names.unwritten)
    )
    return max(0, int((group / names.usage).read_text()) - max(0, cached - unwritten))
