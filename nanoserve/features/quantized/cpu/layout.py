"""Arranges a layer's codes in the order that `product.py` reads them, and chooses its arithmetic.

Memory is a series of *chunks*, each with MAX_BLOCK inputs of one panel of 16 outputs: first the
scales and offsets, and then the words. Every number stands beside those of the other 15 outputs.
Each panel has its own form, so layers that were stored in different types share one pass.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nanoserve.backends.cpu.callbacks import RECORD_BYTES
from nanoserve.backends.cpu.jit import kernel
from nanoserve.backends.cpu.products import MAX_PANELS, QuantizedKernel
from nanoserve.backends.cpu.rounding import Allocate
from nanoserve.backends.cpu.rows import Array
from nanoserve.backends.cpu.simd import LANES
from nanoserve.features.quantized.codes import MAX_BLOCK, MIN_GROUP, RUN, Codes
from nanoserve.features.quantized.cpu import int8, product, vectors
from nanoserve.features.quantized.cpu.vectors import BYTE_LIMIT, VECTOR_BYTES
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.support.host import in_shares

WORTH_THREADS = 1 << 21  # weights. Fewer are copied sooner than threads start
_FLOAT_TYPES = {
    torch.float16: product.HALF,
    torch.bfloat16: product.BFLOAT,
    torch.float32: product.FLOAT,
}
_AS_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_FLOATS = np.empty(0, np.float32)


class CpuCodes:
    """A layer's codes, bound to the loops that multiply by them."""

    def __init__(self, layer: product.ChunkedCodes, int16_inputs: bool) -> None:
        self.layer = layer
        loops = int8 if int16_inputs else product
        bind = loops.bind_floats if layer.like is _FLOATS else loops.bind_integers
        record = np.empty(RECORD_BYTES, np.uint8)
        prepare, multiply = bind(layer, record)
        self.product = QuantizedKernel(prepare, multiply, record, layer.depth)
        self._read_rows = loops.read_rows
        self._to_read = layer if int16_inputs else layer._replace(like=_FLOATS)

    def read_rows(self, ids: Array, out: Array) -> None:
        self._read_rows(self._to_read, ids, out)


def pack(
    matrices: Sequence[Any], integers: bool, allocate: Allocate, threads: int
) -> CpuCodes | None:
    """A layer, or a gate and its layer, whose panels then take turns."""
    first: QuantizedMatrix = matrices[0]
    if not all(map(first.reads_like, matrices)):
        return None
    if any(len(part) % LANES for matrix in matrices for part in matrix.parts[:-1]):
        return None  # a panel would have two forms
    parts = list[Codes]()
    panels_of = list[Array]()
    for turn, matrix in enumerate(matrices):
        for part in matrix.parts:
            start = turn if part is matrix.parts[0] else panels_of[-1][-1] + len(matrices)
            parts.append(part)
            panels_of.append(start + len(matrices) * np.arange(-(-len(part) // LANES)))
    form_of = np.zeros(MAX_PANELS * (panels_of[-1][-1] // MAX_PANELS + 1), np.intp)
    for number, panels in enumerate(panels_of):
        form_of[panels] = number
    form_of = form_of.reshape(-1, MAX_PANELS)
    layer = arrange(
        parts,
        form_of,
        first.inputs,
        first.depth,
        allocate,
        integers=integers,
        int16_inputs=first.int16_inputs,
    )
    if first.order is not None:
        layer = layer._replace(order=first.order.numpy())
    layer.memory.integers[layer.chunks[-1, 0, 0] :] = 0  # only the last unit can lack outputs
    for part, panels, form in zip(parts, panels_of, layer.forms, strict=True):
        starts = layer.chunks[panels // MAX_PANELS, :, panels % MAX_PANELS]
        arrays = _stored_arrays(part, first.int16_inputs, integers)
        is_large = len(part) * part.depth > WORTH_THREADS
        _fill(layer.memory.integers, arrays, form, starts, threads if is_large else 1)
    return CpuCodes(layer, first.int16_inputs)


def _stored_arrays(part: Codes, int16_inputs: bool, integers: bool) -> dict[str, tuple[Array, int]]:
    """By their names in a form: each tensor as integers, and how many an output has in a chunk."""
    arrays = {}
    for name, tensor in part.by_row().items():
        values = tensor.flatten(1).contiguous().view(_AS_INTEGERS[tensor.itemsize]).numpy()
        per_chunk = _per_chunk(part, name)
        if name == "words" and int16_inputs:
            values = int8.to_levels(values, integers)
            per_chunk = MAX_BLOCK // values.itemsize
        arrays[name] = (values, per_chunk)
    return arrays


def _fill(
    memory: Array, arrays: dict[str, tuple[Array, int]], form: Any, starts: Array, threads: int
) -> None:
    """Copy a part into its chunks. `starts` [panel, chunk] says where those are."""

    def fill_panels(share: range) -> None:
        for name, (values, per_chunk) in arrays.items():
            places = np.ascontiguousarray((starts + form[name]) // values.itemsize)
            _spread(values, per_chunk, places, memory.view(values.dtype), share.start, share.stop)

    in_shares(fill_panels, len(starts), threads)


def arrange(
    parts: Sequence[Codes],
    form_of: Array,
    inputs: int,
    depth: int,
    allocate: Allocate,
    *,
    integers: bool = True,
    int16_inputs: bool = False,
) -> product.ChunkedCodes:
    """A layer whose memory is yet to be filled. `form_of` gives each panel's part, by unit."""
    like, group, centre = _arithmetic(parts, integers, int16_inputs)
    forms = np.array([_form(part, centre) for part in parts])
    runs = np.diff([*range(0, depth, MAX_BLOCK), depth])[:, None] // RUN
    sizes = forms["words"][form_of][:, None] + forms["bits"][form_of][:, None] * runs * VECTOR_BYTES
    chunks = sizes.cumsum().reshape(sizes.shape) - sizes
    memory = allocate((int(sizes.sum()),), torch.int8).numpy()
    is_common = all((kind, group) in vectors.COMMON_FORMS for kind in forms["kind"])
    tables = [torch.zeros(16).char() if part.table is None else part.table for part in parts]
    return product.ChunkedCodes(
        memory=product.TypedViews(memory, *map(memory.view, (np.int16, np.uint16, np.float32))),
        chunks=chunks,
        form_of=form_of,
        forms=forms,
        float_forms=np.array([_form(part, 0) for part in parts]),
        ones=np.ones(depth, np.float32),
        tables=torch.stack(tables).repeat(1, 4).numpy(),
        order=np.empty(0, np.int32),
        inputs=inputs,
        depth=depth,
        like=like,
        group=group,
        centre=centre,
        stream_rows=product.STREAM_ROWS if centre and is_common else 1,
        run_bytes=len(memory) * RUN // (len(form_of) * depth),
    )


def _arithmetic(
    parts: Sequence[Codes], integers: bool, int16_inputs: bool
) -> tuple[Array, int, int]:
    """The type of unpacked levels, the size of a group of inputs, and the centre."""
    group = min(RUN, *(part.group for part in parts))
    if not integers or any(part.fp8 for part in parts):
        return _FLOATS, group, 0
    largest = max(1 << p.bits - 1 if p.table is None else int(p.table.abs().max()) for p in parts)
    if largest * MIN_GROUP <= BYTE_LIMIT and not int16_inputs:
        # llama.cpp rounds inputs in the weights' blocks. Smaller groups make ours more accurate.
        halved = largest * group > BYTE_LIMIT or any(part.block <= RUN for part in parts)
        return np.empty(0, np.uint8), MIN_GROUP if halved else group, largest
    return np.empty(0, np.int32), group, 0


def _per_chunk(part: Codes, name: str) -> int:
    """How many of a tensor's numbers one output has in a chunk."""
    if name == "words":
        return MAX_BLOCK // RUN * part.bits
    return MAX_BLOCK // (part.group if name.startswith("group") else part.block)


def _form(part: Codes, centre: int) -> Array:
    form = np.zeros((), product.FORM)
    size = 0
    for name in ("scales", "offsets", "group_scales", "group_offsets"):
        tensor = part.by_row().get(name)
        form[name] = product.ABSENT if tensor is None else size
        size += 0 if tensor is None else _per_chunk(part, name) * LANES * tensor.itemsize
    form["words"] = size + -size % VECTOR_BYTES
    form["bits"] = part.bits
    form["float_type"] = _FLOAT_TYPES[part.scales.dtype]
    form["block_log"] = part.block.bit_length() - 1
    form["group_log"] = part.group.bit_length() - 1
    has_group_offsets = part.offsets is None or part.group_offsets is not None
    has_groups = part.group_scales is not None and has_group_offsets
    form["is_two_level"] = has_groups and part.block == MAX_BLOCK
    form["kind"] = vectors.FP8 if part.fp8 else part.bits if part.table is None else vectors.TABLE
    middle = 1 << part.bits - 1 if form["kind"] == part.bits else 0
    form["shift"] = centre - middle
    form["bias"] = middle - part.zero
    if centre and form["shift"] == 0:
        form["kind"] = vectors.UNSHIFTED.get(int(form["kind"]), form["kind"])
    return form


@kernel
def _spread(
    values: Array, per_chunk: int, places: Array, memory: Array, first: int, end: int
) -> None:
    """`places` [panel, chunk] says where each chunk has its share of `values` [outputs, n]."""
    for panel in range(first, end):
        rows = values[panel * LANES : (panel + 1) * LANES]
        for chunk in range(places.shape[1]):
            start = chunk * per_chunk
            for i in range(min(per_chunk, rows.shape[1] - start)):
                target = memory[places[panel, chunk] + i * LANES :]
                column = np.uintp(start + i)  # unsigned indices need no test for a minus sign
                if len(rows) == LANES:  # LLVM unrolls this loop
                    for lane in range(LANES):
                        target[lane] = rows[lane, column]
                else:
                    for lane in range(len(rows)):
                        target[lane] = rows[lane, column]
