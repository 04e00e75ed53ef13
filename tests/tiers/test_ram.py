import psutil
import pytest

from kvjax.tiers.ram import available_ram

CASES = {
    "v2, the parent is tighter": {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/app/memory.current": "10",
        "sys/fs/cgroup/pod/memory.max": "1000",
        "sys/fs/cgroup/pod/memory.current": "700",
        "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 200\n",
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
