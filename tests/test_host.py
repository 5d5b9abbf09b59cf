import pytest

from nanoserve.support import host

V2 = {
    "self": "0::/pod/box\n",
    "pod/cpu.max": "50000 100000\n",
    "pod/box/cpu.max": "max 100000\n",
    "pod/box/memory.max": "max\n",
    "pod/memory.max": "5000\n",
    "pod/memory.current": "3000\n",
    "pod/memory.stat": "anon 2000\nactive_file 400\ninactive_file 600\n",
}
V1 = {
    "self": "4:memory:/box\n2:cpu,cpuacct:/box\n",
    "cpu/cpu.cfs_quota_us": "100000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/box/cpu.cfs_quota_us": "-1\n",
    "cpu/box/cpu.cfs_period_us": "100000\n",
    "memory/box/memory.limit_in_bytes": "5000\n",
    "memory/box/memory.usage_in_bytes": "3000\n",
    "memory/box/memory.stat": "inactive_file 1\ntotal_active_file 400\ntotal_inactive_file 600\n",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_container_limits_bound_cores_and_memory(tmp_path, monkeypatch, files):
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    assert host.available_memory() > 10**6
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (host.usable_cores(), host.available_memory()) == (1, 3000)
