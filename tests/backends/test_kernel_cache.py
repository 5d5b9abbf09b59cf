"""Numba's cache only saves time: a kernel runs whatever has happened to its folder."""

import errno
import os

import numba
import pytest

from nanoserve.backends.cpu.jit import kernel


def new_kernel():
    @kernel
    def double(x):
        return 2 * x

    return double


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_a_kernel_runs_when_the_disk_is_full(folder, monkeypatch, suffix):
    replace, refused = os.replace, []

    def on_a_full_disk(source, target):
        if target.endswith(suffix):
            refused.append(target)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    monkeypatch.setattr(os, "replace", on_a_full_disk)
    assert new_kernel()(4) == new_kernel()(4) == 8 and refused


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_a_damaged_cache_is_made_again(folder, suffix):
    new_kernel()(4)
    (path,) = folder.rglob(f"*{suffix}")
    path.write_bytes(path.read_bytes()[:20])
    kernels = [new_kernel() for _ in range(3)]
    assert [double(4) for double in kernels] == [8] * 3
    assert kernels[-1].stats.cache_hits
