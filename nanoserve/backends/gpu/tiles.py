"""The tile of every kernel that multiplies, for each kind of card.

`python bench.py tiles` times the candidates on a card, and prints its row of the table. The rows
below were chosen from the compiler's output alone: they spill nothing, and fit shared memory.
"""

from typing import Any, NamedTuple

import torch


class Tile(NamedTuple):
    rows: int  # tokens; in attention, tokens times the query heads of one KV head
    columns: int  # outputs; in attention, slots
    depth: int  # inputs in one turn of the loop; in attention, the head size that it was chosen for
    warps: int
    stages: int  # how many turns' loads are in flight

    @property
    def options(self) -> dict[str, Any]:
        """For a launch. Without `maxnreg`, the assembler spills to fit more programs on a core."""
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": 255}


class Tiles(NamedTuple):
    decode_attention: Tile
    prefill_attention: Tile
    invariant_attention: Tile  # with `batch_invariant`, for every batch
    decode_product: Tile
    invariant_product: Tile
    prefill_experts: Tile
    decode_quantized: Tile
    prefill_quantized: Tile  # for experts


TURING = (7, 5)  # Triton does not use its tensor cores
ADA = (8, 9)  # of the others, it has the least shared memory

# By compute capability. In attention, the block table's load takes two of the stages.
TILES = {
    TURING: Tiles(
        decode_attention=Tile(16, 32, 128, 4, 5),
        prefill_attention=Tile(16, 32, 128, 4, 5),
        invariant_attention=Tile(16, 32, 128, 4, 5),
        decode_product=Tile(16, 32, 32, 4, 3),
        invariant_product=Tile(16, 32, 32, 4, 3),
        prefill_experts=Tile(16, 32, 32, 4, 3),
        decode_quantized=Tile(16, 32, 32, 4, 3),
        prefill_quantized=Tile(16, 32, 32, 4, 3),
    ),
    (8, 0): Tiles(
        decode_attention=Tile(16, 64, 128, 4, 5),
        prefill_attention=Tile(128, 32, 128, 8, 5),
        invariant_attention=Tile(64, 32, 128, 4, 5),
        decode_product=Tile(16, 32, 128, 4, 4),
        invariant_product=Tile(64, 64, 64, 4, 4),
        prefill_experts=Tile(128, 128, 64, 8, 3),
        decode_quantized=Tile(16, 32, 256, 4, 3),
        prefill_quantized=Tile(128, 64, 128, 8, 3),
    ),
    ADA: Tiles(
        decode_attention=Tile(16, 32, 128, 4, 5),
        prefill_attention=Tile(128, 32, 128, 8, 5),
        invariant_attention=Tile(64, 32, 128, 4, 5),
        decode_product=Tile(16, 32, 128, 4, 3),
        invariant_product=Tile(64, 64, 64, 4, 3),
        prefill_experts=Tile(128, 64, 64, 4, 3),
        decode_quantized=Tile(16, 32, 256, 4, 3),
        prefill_quantized=Tile(64, 64, 64, 4, 3),
    ),
    (9, 0): Tiles(
        decode_attention=Tile(16, 64, 128, 4, 5),
        prefill_attention=Tile(128, 64, 128, 8, 5),
        invariant_attention=Tile(64, 64, 128, 4, 5),
        decode_product=Tile(16, 32, 128, 4, 4),
        invariant_product=Tile(64, 64, 64, 4, 4),
        prefill_experts=Tile(128, 128, 64, 8, 4),
        decode_quantized=Tile(16, 32, 256, 4, 3),
        prefill_quantized=Tile(128, 64, 128, 8, 3),
    ),
}


def has_tensor_cores(capability: tuple[int, int], dtype: torch.dtype) -> bool:
    """Whether Triton's products use them. In float32 they would round to TF32, so ours do not."""
    return capability > TURING and dtype != torch.float32


def tiles_for(capability: tuple[int, int], dtype: torch.dtype) -> Tiles:
    if not has_tensor_cores(capability, dtype):
        return TILES[TURING]
    return TILES.get(capability, TILES[ADA])
