"""What a request's block tables hold, in the terms that the stepper and the page both show."""

from typing import NamedTuple

from nanoserve.session.snapshot import RequestState, Snapshot
from nanoserve.step import counted

PLAIN_TITLE = "Block table"
SURVIVOR = "◆"
SURVIVOR_NOTE = (
    f"{SURVIVOR} is KV that compression kept. No text is shown for it, because each attention "
    "head keeps different tokens."
)
NO_TABLE_NOTE = "The KV policy holds it for its own work; it is in no block table."


class Table(NamedTuple):
    title: str
    null_reason: str  # why some of its entries are NULL_BLOCK
    blocks: tuple[int, ...]
    per_block: int  # this field and those below are as in `TableContents`
    survivors: int
    dropped: int
    packed: int | None

    def slots(self, depth: int, computed: int) -> range:
        """The filled slots of one block. `slotsOf` in page/data.js must compute the same."""
        filled = computed - self.dropped if self.packed is None else self.packed
        return range(depth * self.per_block, min((depth + 1) * self.per_block, filled))

    def position(self, slot: int) -> int | None:
        return None if slot < self.survivors else slot + self.dropped


def tables_of(request: RequestState, snapshot: Snapshot) -> list[Table]:
    tables = []
    for blocks, contents in zip(request.tables, request.contents, strict=True):
        window = snapshot.windows[contents.layer_group]
        packed = contents.packed is not None
        name = "Packed table" if packed else PLAIN_TITLE
        notes = [
            f"{name} of layer group {contents.layer_group}" if len(snapshot.windows) > 1 else name,
            f"{contents.per_block} tokens to a block, in fewer bits" if packed else "",
            f"window of {counted(window, 'token')}" if window else "",
            f"{counted(contents.sinks, 'block')} of sinks kept" if contents.sinks else "",
            f"{counted(contents.dropped, 'token')} dropped by compression"
            if contents.dropped
            else "",
        ]
        title = ", ".join(filter(None, notes))
        null_reason = "released behind the window" if window else "moved to the packed table"
        sizes = contents.per_block, contents.survivors, contents.dropped, contents.packed
        tables.append(Table(title, null_reason, blocks, *sizes))
    return tables
