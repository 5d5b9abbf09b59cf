"""How layers share the pool's blocks. The block manager and the worker must agree on this.

In an ordinary model, a block holds the KV of all layers for a few tokens. But a layer with a
sliding window frees its blocks early. So layers with the same window form *layer groups* of equal
size, and a block holds the KV of one layer group. All blocks are then alike, and one pool serves
every layer group. With W for a window and F for full attention:

    layers        W W W W W F  W W W W W F     groups of 2 fill every block; 3 would not
    layer groups  0 0 1 1 2 5  2 3 3 4 4 5     a request has a block table for each

`loading/geometry.py` chooses the groups.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import zip_longest

Places = tuple[tuple[int, int], ...]  # each is a layer group, and an index among its layers


@dataclass(frozen=True)
class CacheLayout:
    block_size: int
    windows: tuple[int | None, ...] = (None,)  # of each layer group
    places: Places = ()  # of each layer that stores KV
    sinks: tuple[int, ...] = ()  # of each layer group: leading blocks that its window keeps
    shares_unwritten_blocks: bool = True  # whether a step may read a block that it also writes
    max_drafts: int = 2**31  # no limit, unless a layer can undo only its last few positions

    @property
    def layers_per_block(self) -> int:
        return 1 + max(index for _, index in self.places)

    def blocks_for(self, tokens: int) -> int:
        return (tokens + self.block_size - 1) // self.block_size

    def blocks_behind_window(self, position: int) -> list[range]:
        """For each layer group, the depths of the blocks that no token from here on will read."""
        return [
            range(sinks, (position - window + 1) // self.block_size) if window else range(0)
            for window, sinks in zip_longest(self.windows, self.sinks, fillvalue=0)
        ]

    def are_behind_windows(self, depths: list[list[int]], position: int) -> bool:
        """Whether no token from here on reads these depths, which are sorted, of each group."""
        for group_depths, behind in zip(depths, self.blocks_behind_window(position), strict=True):
            if group_depths and not (group_depths[0] in behind and group_depths[-1] in behind):
                return False
        return True

    def blocks_to_run(self, tokens: int, start: int = 0) -> int:
        """The fewest blocks that take a request from position `start` to this length."""
        total = 0
        for window, behind in zip(self.windows, self.blocks_behind_window(start), strict=True):
            needed = self.blocks_for(tokens) - len(behind)
            if window:  # it needs its sinks, its own length, and a partly used block at each end
                sink_blocks = behind.start
                needed = min(needed, sink_blocks + window // self.block_size + 2)
            total += needed
        return total

    def longest_request(self, blocks: int, limit: int) -> int:
        """The length, up to `limit`, that one request can reach in a pool of this many blocks."""
        return bisect_right(range(1, limit + 1), blocks, key=self.blocks_to_run)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The sizes that follow from the options, the model and the free memory."""

    vocab_size: int
    layout: CacheLayout
    num_blocks: int
    block_bytes: int
    max_model_len: int
    token_budget: int
