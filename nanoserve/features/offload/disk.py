"""The disk tier. Blocks are written by a background thread, and no fault here fails a request."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch

from nanoserve.features.offload import block_file
from nanoserve.features.offload.copies import BYTES_AT_ONCE, HostCopy
from nanoserve.features.offload.folder import Folder
from nanoserve.features.offload.host import Content
from nanoserve.support.log import logger

QUEUE_BYTES = 1 << 30  # of blocks that wait to be written. Further ones are not stored


def file_bytes(block_bytes: int) -> int:
    return sum(map(len, block_file.encode("", torch.zeros(block_bytes, dtype=torch.uint8))))


class DiskTier:
    def __init__(self, folder: Folder, namespace: bytes, block_bytes: int) -> None:
        self._folder = folder
        self.namespace = namespace
        self._file_bytes = file_bytes(block_bytes)
        self._queue: dict[str, tuple[HostCopy, int]] = {}  # by name; with the time of its last use
        self._queue_lock = threading.Lock()
        self._unreadable: set[str] = set()  # misses, until this process writes them again
        self._warned: set[str] = set()
        self._writer = ThreadPoolExecutor(1, "nanoserve-kv")  # Python waits for it before it exits
        self._writer.submit(self._write, [])  # the cap may be lower than it was

    def __contains__(self, content: Content) -> bool:
        name = self._name(content)
        return name in self._queue or (
            name not in self._unreadable and os.path.isfile(self._folder.path / name)
        )

    def get(self, content: Content) -> HostCopy | None:
        name = self._name(content)
        if queued := self._queue.get(name):
            return queued[0]
        try:
            with open(self._folder.path / name, "rb") as file:
                data = block_file.decode(name, file.read(self._file_bytes + 1))
            if data is not None:
                return HostCopy(data)
            self._warn("damaged", f"{name} is truncated or altered, so its KV is computed again")
        except FileNotFoundError:  # another process has just made room
            pass
        except OSError as error:
            self._warn("read", f"a block cannot be read, so its KV is computed again: {error}")
        self._unreadable.add(name)
        return None

    def touch(self, content: Content, used_at: int) -> bool:
        """Note that a block was used. Returns False if this tier lacks it."""
        name = self._name(content)
        if name in self._queue:
            return True
        try:
            os.utime(self._folder.path / name, ns=(used_at, used_at))
        except OSError:
            return content in self  # the folder may be read-only
        return name not in self._unreadable

    def has_room(self, blocks: int) -> bool:
        """Whether this many more may wait to be written."""
        if fits := (len(self._queue) + blocks - 1) * self._file_bytes < QUEUE_BYTES:
            return fits
        self._warn("slow", "the disk is slower than the model, so some blocks are not stored")
        return False

    def put(self, blocks: list[tuple[Content, HostCopy, int]]) -> None:
        with self._queue_lock:
            for content, copy, used_at in blocks:
                self._queue[self._name(content)] = copy, used_at
        try:
            self._writer.submit(self._drain)
        except RuntimeError:  # Python is exiting, and takes no more work for threads
            self._drain()

    def close(self) -> None:
        """Wait until all blocks are written."""
        self._writer.shutdown()

    def _name(self, content: Content) -> str:
        return block_file.name_of(self.namespace, content)

    def _drain(self) -> None:
        while self._queue:
            with self._queue_lock:
                names = list(islice(self._queue, BYTES_AT_ONCE // self._file_bytes + 1))
            written = self._write(names)
            with self._queue_lock:  # after a failure, the rest would only fail or wait in turn
                for name in names if written else list(self._queue):
                    del self._queue[name]

    def _write(self, names: list[str]) -> bool:
        try:
            if not self._folder.path.exists():
                self._warn("gone", "the folder has gone, and is made again")
            times = {name: self._queue[name][1] for name in names}
            with self._folder.writing(times, self._file_bytes) as allowed:
                for name in allowed:
                    copy, used_at = self._queue[name]
                    copy.wait()
                    self._folder.write(name, block_file.encode(name, copy.data), used_at)
                    self._unreadable.discard(name)
        except (OSError, MemoryError) as error:
            self._warn("write", f"blocks cannot be stored: {error}")
            return False
        return True

    def _warn(self, kind: str, message: str) -> None:
        """Once for each kind of fault, which would otherwise recur with every block."""
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning(f"kv_cache_dir {self._folder.path.parent}: {message}.")
