import psutil
import pytest

from kvjax.planning.ram import available_ram

CASES = {
    "v2, the parent is tighter": {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/app/memory.current": "10",
        "sys/fs/cgroup/pod/memory.max": "1000",
        "sys/fs/cgroup/pod/memory.current": "700",
        "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 200\n",
    },
    "v2, clean page cache is free, active or not": {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": "1000",
        "sys/fs/cgroup/memory.current": "990",
        "sys/fs/cgroup/memory.stat": "file 800\nshmem 200\nactive_file 500\ninactive_file 100\n"
        "file_dirty 100\nfile_writeback 10\n",
    },
    "v2, throttled below its limit": {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": "1000",
        "sys/fs/cgroup/memory.high": "600",
        "sys/fs/cgroup/memory.current": "100",
    },
    "v2, only a parent's memory.high": {
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/memory.max": "max",
        "sys/fs/cgroup/a/memory.high": "600",
        "sys/fs/cgroup/a/memory.current": "100",
    },
    "v1, with page cache": {
        "proc/self/cgroup": "4:memory:/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "600",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "590",
        "sys/fs/cgroup/memory/memory.stat": "total_active_file 400\ntotal_inactive_file 100\n"
        "total_dirty 10\n",
    },
    "v1, mounted at the container's own group": {
        "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "600",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "100",
    },
}


@pytest.mark.parametrize("case", CASES)
def test_container_limits_count(tmp_path, case):
    for name, text in CASES[case].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_ram(tmp_path) == 500


def test_without_cgroups_it_is_what_the_machine_has_free(tmp_path, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=1234)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert available_ram(tmp_path) == 1234
