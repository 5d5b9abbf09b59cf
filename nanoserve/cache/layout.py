"""How layers share the pool's blocks. The block manager and the runner must agree on this.

Layers with the same window form groups of equal size, and a block holds one group's KV. So all
blocks are alike, and one that a window releases can serve a full-attention group.

    layers    W W W W W F  W W W W W F      two to a block: the most that needs little padding
    groups    0 0 1 1 2 5  2 3 3 4 4 5      a request has a block table for each
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

NULL_BLOCK = -1  # in a block table, where a block was released behind a window
Table = tuple[int, ...]  # a request's blocks, in the order of its tokens
Tables = tuple[Table, ...]  # one for each group of layers


@dataclass(frozen=True)
class CacheLayout:
    block_size: int
    windows: tuple[int | None, ...] = (None,)  # of each group
    places: tuple[tuple[int, int], ...] = ()  # each layer's group, and its place in the block

    @classmethod
    def of(
        cls, layer_windows: Sequence[int | None], block_size: int, most: int | None = None
    ) -> "CacheLayout":
        """`most` limits the layers in a group."""
        counts = Counter(layer_windows)

        def pads_little(size: int) -> bool:
            """Under a tenth in all, and in the full layers, whose blocks live longest."""
            padding = sum(-count % size for count in counts.values())
            return 10 * padding < len(layer_windows) and 10 * (-counts[None] % size) <= max(
                counts[None] - 1, 0
            )

        size = max(filter(pads_little, range(1, (most or max(counts.values())) + 1)))
        windows = [window for window, count in counts.items() for _ in range(0, count, size)]
        places = []
        for layer, window in enumerate(layer_windows):
            nth, place = divmod(layer_windows[:layer].count(window), size)
            places.append((windows.index(window) + nth, place))
        return cls(block_size, tuple(windows), tuple(places))

    @property
    def layers_per_block(self) -> int:
        return 1 + max(place for _, place in self.places)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def blocks_behind(self, window: int | None, position: int) -> int:
        """How many leading blocks no token from `position` on can see."""
        return 0 if window is None else max(0, position - window + 1) // self.block_size

    def blocks_to_run(self, tokens: int, start: int = 0) -> int:
        """The fewest blocks that take a request from position `start` to this length."""
        return sum(
            min(
                self.blocks_for(tokens) - self.blocks_behind(window, start),
                (window or tokens) // self.block_size + 2,
            )
            for window in self.windows
        )

    def longest_request(self, blocks: int, most: int) -> int:
        """The length, up to `most`, that one request can reach in a pool of this many blocks."""
        return bisect_right(range(1, most + 1), blocks, key=self.blocks_to_run)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The sizes that the options, a model and the machine settle on."""

    vocab_size: int
    layout: CacheLayout
    num_blocks: int
    block_bytes: int
    max_model_len: int
    token_budget: int
    steps_in_flight: int
