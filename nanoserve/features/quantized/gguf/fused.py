"""Cuts apart the q, k and v that the converter's --fuse-qkv stores as one tensor."""

import math
import re
from dataclasses import replace

from nanoserve.features.quantized.gguf.header import Header, StoredTensor

_FUSED_IN_THE_ORIGINAL = ("phi3", "gpt2", "bloom")
_FUSED = re.compile(r"(blk\.\d+)\.attn_qkv\.(weight|bias)")


def with_separate_qkv(header: Header) -> Header:
    """Nothing is copied: each of the three is a range of the stored tensor's rows."""
    architecture = str(header.metadata.get("general.architecture"))
    if architecture in _FUSED_IN_THE_ORIGINAL:
        return header
    tensors = dict(header.tensors)
    for name, fused in header.tensors.items():
        match = _FUSED.fullmatch(name)
        # Qwen3.5's recurrent layers have an attn_qkv of another kind, and no attn_output.
        if match is None or (output := tensors.get(f"{match[1]}.attn_output.weight")) is None:
            continue
        queries = output.shape[-1]
        if architecture.startswith("qwen35"):
            queries *= 2  # each query has a gate
        keys, odd = divmod(fused.shape[0] - queries, 2)
        if keys < 1 or odd or (len(fused.shape) == 1 and not fused.type.dtype):
            raise ValueError(f"{name} cannot be cut into q, k and v")
        del tensors[name]
        ranges = {"q": (0, queries), "k": (queries, keys), "v": (queries + keys, keys)}
        for part, (first, count) in ranges.items():
            separate = f"{match[1]}.attn_{part}.{match[2]}"
            if separate in tensors:
                raise ValueError(f"it has both {name} and {separate}")
            tensors[separate] = _rows(fused, first, count)
    return Header(header.metadata, tensors)


def _rows(tensor: StoredTensor, first: int, count: int) -> StoredTensor:
    row_shape = tensor.shape[1:]
    skipped = first * math.prod(row_shape) // tensor.type.block * tensor.type.block_bytes
    return replace(tensor, start=tensor.start + skipped, shape=(count, *row_shape))
