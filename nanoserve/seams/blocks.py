"""The block manager's seam, for a feature that changes what blocks hold, or needs more of them."""

from typing import NamedTuple, Protocol

from nanoserve.request import Request
from nanoserve.step import Table


class TableContents(NamedTuple):
    """What a block table's slots hold, for a snapshot. By default, slot i holds position i."""

    layer_group: int
    per_block: int
    sinks: int = 0  # leading blocks that a window never releases
    survivors: int = 0  # leading slots that compression filled; each head may keep other tokens
    dropped: int = 0  # in later slots, position = slot + dropped
    packed: int | None = None  # for a table of packed blocks, the slots that are filled


Described = list[tuple[Table, TableContents]]


class BlockHooks(Protocol):
    """Blocks that a hook takes from the pool for a request count in its `held_blocks`."""

    def block_hash(self, request: Request, depth: int, prefix_hash: bytes) -> bytes | None:
        """A hash of all that the block's KV depends on; or None if it must not be shared."""
        return prefix_hash

    def can_resume_at(self, request: Request, position: int) -> bool:
        """Whether a cache hit may end at this position."""
        return True

    def blocks_to_run(self, request: Request, usual: int) -> int:
        """How many blocks the request needs to compute all its known tokens."""
        return usual

    def room(self, request: Request, usual: int) -> int:
        """How many more of its tokens can be scheduled now."""
        return usual

    def on_admit(self, request: Request) -> int:
        """Returns how many further tokens it found in the cache."""
        return 0

    def on_schedule(self, request: Request) -> None:
        """`request.scheduled` has moved, forwards or back."""
        return None

    def on_commit(self, request: Request) -> None:
        return None

    def on_release(self, request: Request) -> None:
        """Free the hook's blocks, unless the request has no tables: then the pool frees all."""
        return None

    def forget_prefixes(self) -> None:
        return None

    def describe(self, request: Request, usual: Described) -> Described:
        return usual


class NoBlockHooks(BlockHooks):
    pass
