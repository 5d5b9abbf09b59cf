"""How layers share the pool's blocks. The block manager and the runner must agree on this.

In an ordinary model, a block holds the KV of all layers for a few tokens. But a layer with a
sliding window frees its blocks early. So layers with the same window form *layer groups* of equal
size, and a block holds the KV of one layer group. All blocks are then alike, and one pool serves
every layer group. With W for a window and F for full attention:

    layers        W W W W W F  W W W W W F     2 layers to a group; 3 would leave places empty
    layer groups  0 0 1 1 2 5  2 3 3 4 4 5     a request has a block table for each
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest


@dataclass(frozen=True)
class CacheLayout:
    block_size: int
    windows: tuple[int | None, ...] = (None,)  # of each layer group
    places: tuple[
        tuple[int, int], ...
    ] = ()  # for each stored layer: its group, and its index in that
    sinks: tuple[int, ...] = ()  # of each layer group: leading blocks that its window keeps
    # If layers keep a state in their blocks: the most drafts that it can go back over. A state
    # is written as its chunk is computed, so no other chunk of that step can share its block.
    max_ahead: int | None = None

    @classmethod
    def of(
        cls,
        layer_windows: Sequence[int | None],
        block_size: int,
        max_group_size: int | None = None,
        layer_sinks: Sequence[int] = (),  # in tokens
    ) -> "CacheLayout":
        counts = Counter(layer_windows)

        def pads_little(size: int) -> bool:
            """Whether padding is under 10%, both overall and for the full-attention layers."""
            padding = sum(-count % size for count in counts.values())
            of_full = -counts[None] % size
            return 10 * padding < len(layer_windows) and 10 * of_full <= max(counts[None] - 1, 0)

        size = max(filter(pads_little, range(1, (max_group_size or max(counts.values())) + 1)))
        windows = [window for window, count in counts.items() for _ in range(0, count, size)]
        places = []
        sinks = [0] * len(windows)
        for layer, window in enumerate(layer_windows):
            nth, place = divmod(layer_windows[:layer].count(window), size)
            places.append((windows.index(window) + nth, place))
        for (group, _), tokens in zip(places, layer_sinks, strict=False):
            sinks[group] = max(sinks[group], -(-tokens // block_size))
        return cls(block_size, tuple(windows), tuple(places), tuple(sinks))

    @property
    def layers_per_block(self) -> int:
        return 1 + max(place for _, place in self.places)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def blocks_behind_window(self, position: int) -> list[range]:
        """For each layer group, the depths of the blocks that no token from here on will read."""
        return [
            range(sinks, (position - window + 1) // self.block_size if window else 0)
            for window, sinks in zip_longest(self.windows, self.sinks, fillvalue=0)
        ]

    def can_do_without(self, missing: list[list[int]], position: int) -> bool:
        """Whether these depths of each layer group, in order, are all behind its window by now."""
        pairs = zip(missing, self.blocks_behind_window(position), strict=True)
        return all(not own or (own[0] in behind and own[-1] in behind) for own, behind in pairs)

    def blocks_to_run(self, tokens: int, start: int = 0) -> int:
        """The fewest blocks that take a request from position `start` to this length."""
        # A window needs its sinks, its own length, and a partly used block at each end.
        return sum(
            min(
                self.blocks_for(tokens) - len(unread),
                unread.start + (window or tokens) // self.block_size + 2,
            )
            for window, unread in zip(self.windows, self.blocks_behind_window(start), strict=True)
        )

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
    overlap: bool  # whether a step is planned and launched before the last one is committed
