"""A private folder of files under a cap in bytes, which several processes can share.

Readers take no lock, since a file appears whole, by a rename. Writers take turns. A ledger spares
them from listing the folder: it is raised before each write, so after a crash it is never too low.
When it reaches the cap, the folder is listed, and the least recently used files are deleted.
"""

import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from nanoserve.features.offload.block_file import NAME

SUBFOLDER = "nanoserve-kv"  # so that nothing else in the user's folder is ever touched
LOCK_SECONDS = 10
KEPT_SHARE = 0.9  # of the cap, after a clean-up. The rest is room to write until the next listing
_LEDGER_DIGITS = 20


def on_disk(size: int) -> int:
    """A file system gives a file whole blocks, usually of 4 KiB."""
    return -(-size // 4096) * 4096


def least_cap(file_bytes: int) -> int:
    return on_disk(file_bytes) + on_disk(_LEDGER_DIGITS)


class _File(NamedTuple):
    used_at: int
    size: int
    name: str
    exists: bool  # False for one that is about to be written


def _size(files: list[_File]) -> int:
    return sum(file.size for file in files)


class Folder:
    def __init__(self, parent: str, cap: int) -> None:
        self.path = Path(parent).expanduser().absolute() / SUBFOLDER
        self._room = cap - on_disk(_LEDGER_DIGITS)
        self._listed = False

    def create(self) -> None:
        """KV reveals its prompt, and whoever can write here decides answers. So it is private."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        found = self.path.stat()
        if hasattr(os, "geteuid") and found.st_uid != os.geteuid():
            raise PermissionError(f"{self.path} belongs to another user")
        if stat.S_IMODE(found.st_mode) & 0o077:
            self.path.chmod(0o700)

    @contextmanager
    def writing(self, used_at: dict[str, int], file_bytes: int) -> Iterator[list[str]]:
        """Take the writers' turn, and make room for these files. Yields the ones to write.

        A new file that was used less recently than all that fit is left out. So a prompt that is
        larger than the cap keeps its start, without which the rest would be of no use.
        """
        self.create()
        new = [_File(time, on_disk(file_bytes), name, False) for name, time in used_at.items()]
        with FileLock(self.path / "lock", timeout=LOCK_SECONDS, mode=0o600):
            # Rewritten in place, which works on a full disk, and leaves no moment without it.
            with open(os.open(self.path / "ledger", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                noted = file.read(_LEDGER_DIGITS)
                trusted = self._listed and len(noted) == _LEDGER_DIGITS and noted.isdigit()
                if not trusted or (used := int(noted) + _size(new)) > self._room:
                    kept = self._clean_up(new)
                    used = _size(kept)
                    new = [each for each in kept if not each.exists]
                file.seek(0)
                file.write(b"%0*d" % (_LEDGER_DIGITS, used))
            yield [each.name for each in new]

    def write(self, name: str, parts: Iterable[bytes | memoryview], used_at: int) -> None:
        """Call it inside `writing`. There is no fsync, because readers verify a checksum."""
        descriptor, temporary = tempfile.mkstemp(".tmp", dir=self.path)
        try:
            with open(descriptor, "wb") as file:
                file.writelines(parts)
            os.utime(temporary, ns=(used_at, used_at))
            os.replace(temporary, self.path / name)
        except OSError:
            Path(temporary).unlink(missing_ok=True)
            raise

    def _clean_up(self, new: list[_File]) -> list[_File]:
        """Drop the least recently used files, old or new, until the rest fit. Returns the rest."""
        files = sorted([*self._list(), *new], reverse=True)
        used = _size(files)
        goal = float(self._room)
        while used > self._room or (used > goal and files[-1].exists):
            dropped = files.pop()
            used -= dropped.size
            if dropped.exists:
                goal = self._room * KEPT_SHARE
                (self.path / dropped.name).unlink(missing_ok=True)
        self._listed = True
        return files

    def _list(self) -> Iterator[_File]:
        with os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.name.endswith(".tmp"):  # its writer was killed, since we have the lock
                        os.unlink(entry)
                    elif NAME.fullmatch(entry.name) and entry.is_file():
                        found = entry.stat()
                        yield _File(found.st_mtime_ns, on_disk(found.st_size), entry.name, True)
