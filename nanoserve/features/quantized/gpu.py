"""Products with quantised weights in Triton. Codes become floats in registers.

Each word and each factor is loaded once, and then spread over the weights that it belongs to.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.backends.gpu.device import Gpu
from nanoserve.backends.gpu.elementwise import ActivationForm
from nanoserve.backends.gpu.grouped import Groups, find_tile, store_product
from nanoserve.backends.gpu.tiles import Tile, has_tensor_cores
from nanoserve.features.quantized.codes import RUN, Codes
from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.model.formats import Affine

# With more rows, arithmetic counts, so cuBLAS gets a widened copy of the layer.
MOST_ROWS = 64
MOST_ROWS_WITHOUT_TENSOR_CORES = 16
_RUN = tl.constexpr(RUN)


@triton.jit
def _split(words: tl.tensor, UNIT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Each word, and after it that word shifted down by each multiple of WIDTH below UNIT.

    `join` keeps them in one thread's registers. A broadcast would pass through shared memory.
    """
    shifted = words
    for halving in tl.static_range(1, 4):
        if UNIT >> halving >= WIDTH:
            shifted = tl.join(shifted, shifted >> (UNIT >> halving))
    return tl.reshape(shifted, [words.shape[0], words.shape[1] * (UNIT // WIDTH)])


@triton.jit
def _plane(
    rows: tl.tensor, first: tl.tensor, DEPTH: tl.constexpr, BITS: tl.constexpr,
    WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The bits that one plane gives the codes, with a byte for each code."""
    BELOW: tl.constexpr = BITS // (2 * WIDTH) * (2 * WIDTH)
    word = first // _RUN * WIDTH + tl.arange(0, STEP // _RUN * WIDTH)[None, :]
    at = word if BITS == WIDTH else word // WIDTH * BITS + BELOW + word % WIDTH
    fields = _split(tl.load(rows + at, mask=word < DEPTH // _RUN * WIDTH, other=0), 8, WIDTH)
    if WIDTH < 8:
        fields = (fields & 0x01010101 * ((1 << WIDTH) - 1)) << BELOW
    return fields


@triton.jit
def _levels(
    rows: tl.tensor, first: tl.tensor, table: tl.tensor, DEPTH: tl.constexpr, BITS: tl.constexpr,
    ZERO: tl.constexpr, FP8: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[outputs, STEP], from the input `first` on. `rows` points at each output's first word."""
    quads = 0
    for power in tl.static_range(4):
        if BITS & (1 << power):
            quads |= _plane(rows, first, DEPTH, BITS, 1 << power, STEP)
    code = _split(quads, 32, 8) & 255
    if table is not None:  # its sixteen bytes stay in registers
        halves = table.to(tl.pointer_type(tl.int64))
        half = tl.where(code < 8, tl.load(halves), tl.load(halves + 1))
        level = ((half >> (code & 7) * 8).to(tl.int32) << 24 >> 24).to(tl.float32)
    elif FP8:  # with a zero bit after the sign, it is a float16 that is 256 times too small
        half = ((code & 0x80) << 8 | (code & 0x7F) << 7).to(tl.int16)
        level = half.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:  # a code in the low bits of 2**23 is added to it. That is quicker than converting it
        level = (code | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + ZERO)
    return level


@triton.jit
def _numbers(
    start: tl.tensor, output: tl.tensor, first: tl.tensor, DEPTH: tl.constexpr, SIZE: tl.constexpr,
    SPAN: tl.constexpr, STEP: tl.constexpr, BY_WORD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From a number for every SIZE inputs of an output, to [outputs, STEP / SPAN] in float32.

    They are loaded as whole words where possible, because a loop cannot fetch narrower ones ahead.
    """
    TYPE: tl.constexpr = start.dtype.element_ty
    WIDTH: tl.constexpr = TYPE.primitive_bitwidth
    PER_WORD: tl.constexpr = 32 // WIDTH
    PER_OUTPUT: tl.constexpr = (DEPTH + SIZE - 1) // SIZE
    COUNT: tl.constexpr = max(STEP // SIZE, 1)
    words = start.to(tl.pointer_type(tl.int32))
    index = first // SIZE + tl.arange(0, COUNT)[None, :]
    if PER_WORD == 1 or not BY_WORD:
        numbers = tl.load(start + output * PER_OUTPUT + index, mask=index < PER_OUTPUT, other=0.0)
    else:
        if COUNT % PER_WORD == 0 and PER_OUTPUT % PER_WORD == 0:
            word = first // (SIZE * PER_WORD) + tl.arange(0, COUNT // PER_WORD)[None, :]
            at = words + output * (PER_OUTPUT // PER_WORD) + word
            bits = _split(tl.load(at, mask=word < PER_OUTPUT // PER_WORD, other=0), 32, WIDTH)
        else:  # each number comes with the word that it lies in
            place = (output * PER_OUTPUT + index).to(tl.uint64)
            bits = tl.load(words + place // PER_WORD, mask=index < PER_OUTPUT, other=0)
            bits >>= (place % PER_WORD).to(tl.int32) * WIDTH
        numbers = bits.to(tl.int8 if WIDTH == 8 else tl.int16).to(TYPE, bitcast=True)
    COLUMNS: tl.constexpr = output.shape[0]
    floats = numbers.to(tl.float32)[:, :, None]
    repeated = tl.broadcast_to(floats, [COLUMNS, COUNT, STEP // SPAN // COUNT])
    return tl.reshape(repeated, [COLUMNS, STEP // SPAN])


@triton.jit
def _factors(
    by_block: tl.tensor, by_group: tl.tensor, output: tl.tensor, first: tl.tensor,
    DEPTH: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr,
    STEP: tl.constexpr, BY_WORD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scales, or the offsets, [outputs, STEP / SPAN, 1]."""
    factors = _numbers(by_block, output, first, DEPTH, BLOCK, SPAN, STEP, BY_WORD)
    if by_group is not None:
        factors *= _numbers(by_group, output, first, DEPTH, GROUP, SPAN, STEP, BY_WORD)
    return factors[:, :, None]


@triton.jit(do_not_specialize=["rows"])
def _quantized_product(
    x: tl.tensor, bias: tl.tensor, gates: tl.tensor, out: tl.tensor, pairs: tl.tensor,
    counts: tl.tensor, rows: tl.tensor, words: tl.tensor, table: tl.tensor, scales: tl.tensor,
    group_scales: tl.tensor, offsets: tl.tensor, group_offsets: tl.tensor,
    EXPERTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr, ZERO: tl.constexpr,
    FP8: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr, BY_WORD: tl.constexpr,
    LINEAR: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """out = x @ weights.T, as a grouped product if there are pairs. Without x, the weights."""
    SPAN: tl.constexpr = min(GROUP, _RUN)  # inputs that share their factors
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    output = tl.minimum(column, OUTPUTS - 1).to(tl.int64)[:, None]  # so that no load needs its mask
    if pairs is not None:
        expert, row, live = find_tile(pairs, counts, rows, EXPERTS, ROWS)
        if expert >= EXPERTS:
            return
        output += expert * OUTPUTS
    else:
        row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        live = row < rows
    exists = column < OUTPUTS
    word_rows = words + output * (DEPTH // _RUN * BITS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, DEPTH, STEP):
        weights = _levels(word_rows, first, table, DEPTH, BITS, ZERO, FP8, STEP)
        weights = tl.reshape(weights, [COLUMNS, STEP // SPAN, SPAN])
        weights *= _factors(
            scales, group_scales, output, first, DEPTH, BLOCK, GROUP, SPAN, STEP, BY_WORD
        )
        if offsets is not None:
            weights += _factors(
                offsets, group_offsets, output, first, DEPTH, BLOCK, GROUP, SPAN, STEP, BY_WORD
            )
        weights = tl.reshape(weights, [COLUMNS, STEP]).to(out.dtype.element_ty)
        k = first + tl.arange(0, STEP)[None, :]
        if x is None:
            tl.store(out + output * OUT_STRIDE + k, weights, mask=exists[:, None] & (k < INPUTS))
        else:
            inputs = x + (row // PAIRS_PER_ROW * INPUTS)[:, None] + k
            part = tl.load(inputs, mask=live[:, None] & (k < INPUTS), other=0.0)
            total = tl.dot(part, tl.trans(weights), total, input_precision="ieee")
    if x is not None:
        if bias is not None:
            total += tl.trans(tl.load(bias + output)).to(tl.float32)
        at = row[:, None] * OUT_STRIDE + column[None, :]
        wanted = live[:, None] & exists[None, :]
        store_product(total, out, at, wanted, gates, LINEAR, CUBIC, LIMIT)


def _launch(
    tile: Tile,
    x: Tensor | None,
    codes: Codes,
    bias: Tensor | None,
    out: Tensor,
    groups: Groups | None = None,
    gates: Tensor | None = None,
    form: ActivationForm = ActivationForm(),  # noqa: B008 (it is immutable)
) -> None:
    if x is None:
        outputs, inputs = out.shape
        rows = 1
    else:
        rows, outputs = out.shape
        inputs = x.shape[1]
    grouping: tuple[Tensor | None, Tensor | None, int]
    if groups:
        experts, tokens = groups.pairs.shape
        tiles = groups.most_tiles(tile.rows)
        grouping = (groups.pairs, groups.counts, tokens)
    else:
        experts = 1
        tiles = triton.cdiv(rows, tile.rows)
        grouping = (None, None, rows)
    factors = (codes.scales, codes.group_scales, codes.offsets, codes.group_offsets)
    by_word = all(_fills_words(factor) for factor in factors if factor is not None)
    _quantized_product[triton.cdiv(outputs, tile.columns), tiles](
        x, bias, gates, out, *grouping, codes.words, codes.table, *factors,
        experts, 1 if x is None else rows // len(x), outputs, inputs, out.stride(0),
        codes.depth, codes.bits, codes.zero, codes.fp8, codes.block, codes.group, by_word, *form,
        tile.rows, tile.columns, tile.depth, **tile.options,
    )  # fmt: skip


def _fills_words(tensor: Tensor) -> bool:
    return tensor.nbytes % 4 == 0 and tensor.storage_offset() * tensor.itemsize % 4 == 0


def _in_stored_order(x: Tensor, matrix: QuantizedMatrix) -> Tensor:
    if matrix.order is None:
        return x.contiguous()
    return F.pad(x, (0, 1)).index_select(1, matrix.order)


def grouped_product(
    gpu: Gpu, x: Tensor, stack: Affine, groups: Groups, gates: Tensor | None, form: ActivationForm
) -> Tensor:
    """As `grouped.product` is for floats."""
    matrix = stack.matrix
    assert isinstance(matrix, QuantizedMatrix)
    if len(matrix.parts) > 1:
        raise ValueError(
            "the experts of one layer are stored in different types; use backend='reference'"
        )
    tiles = gpu.tiles(x.dtype)
    tile = tiles.decode_quantized if groups.are_few or gpu.invariant else tiles.prefill_quantized
    y = x.new_empty((groups.num_pairs, matrix.shape[0] // len(groups.counts)))
    _launch(tile, _in_stored_order(x, matrix), matrix.parts[0], stack.bias, y, groups, gates, form)
    return y


def product(gpu: Gpu, x: Tensor, matrix: QuantizedMatrix, bias: Tensor | None) -> Tensor:
    x = _in_stored_order(x, matrix)
    outputs = matrix.shape[0]
    sizes = list(map(len, matrix.parts))
    tile = gpu.tiles(x.dtype).decode_quantized
    is_quick = has_tensor_cores(gpu.capability, x.dtype)
    if len(x) > (MOST_ROWS if is_quick else MOST_ROWS_WITHOUT_TENSOR_CORES) and not gpu.invariant:
        weight = x.new_empty((outputs, x.shape[1]))
        for codes, rows in zip(matrix.parts, weight.split(sizes), strict=True):
            _launch(tile, None, codes, None, rows)
        return F.linear(x, weight, bias)
    y: Tensor = x.new_empty((len(x), outputs))
    biases = [None] * len(sizes) if bias is None else bias.split(sizes)
    for codes, its_bias, columns in zip(matrix.parts, biases, y.split(sizes, 1), strict=True):
        _launch(tile, x, codes, its_bias, columns)
    return y
