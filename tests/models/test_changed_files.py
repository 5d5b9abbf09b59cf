"""A file of weights that is replaced is noticed, and one that keeps its content is accepted."""

import os
import shutil
import sys

import pytest

from nanoserve.loading.files import Unchanged, file_version

SIZE = 1_000_000
needs_ctime = pytest.mark.skipif(sys.platform == "win32", reason="its ctime shows no write")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(bytes(SIZE))
    # The file system's clock is coarse, and a later change must fall in a later tick.
    clock = tmp_path / "clock"
    clock.touch()
    while clock.stat().st_mtime_ns <= path.stat().st_ctime_ns:
        clock.touch()
    return path


def lookalike(path, content):
    """Another file with the same size and time of modification."""
    other = path.with_name("other")
    other.write_bytes(content)
    shutil.copystat(path, other)
    return other


@pytest.mark.parametrize("replace", [os.replace, pytest.param(shutil.copy2, marks=needs_ctime)])
def test_one_other_byte_is_noticed_though_size_and_time_stay(path, replace):
    unchanged = Unchanged([path])
    before = file_version(path)
    replace(lookalike(path, bytes(SIZE - 1) + b"x"), path)
    assert file_version(path)[:2] == before[:2] and file_version(path) != before
    with pytest.raises(ValueError, match="has changed"):
        unchanged.check(path)


@needs_ctime
def test_a_copy_that_brings_other_permissions_is_noticed(path):
    unchanged = Unchanged([path])
    other = lookalike(path, b"x" * SIZE)
    other.chmod(0o700)
    shutil.copy2(other, path)
    with pytest.raises(ValueError, match="has changed"):
        unchanged.check(path)


def test_new_permissions_and_hard_links_change_nothing_but_a_deletion_does(path):
    unchanged = Unchanged([path])
    path.chmod(0o700)
    unchanged.check(path)
    os.link(path, path.with_name("backup"))
    unchanged.check(path)
    path.unlink()
    with pytest.raises(ValueError, match="has changed"):
        unchanged.check(path)
