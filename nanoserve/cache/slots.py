"""What the slots of a block table hold, for the stepper and the page. No step depends on it."""

from typing import NamedTuple


class Slots(NamedTuple):
    """With no KV policy, slot i holds position i."""

    group: int  # of layers
    per_block: int
    sinks: int = 0  # leading blocks that a window never releases
    survivors: int = 0  # leading slots that compression filled; each head may keep other tokens
    dropped: int = 0  # every later slot holds the position that is this much greater
    packed: int | None = None  # for a table of packed blocks, the slots that are filled
