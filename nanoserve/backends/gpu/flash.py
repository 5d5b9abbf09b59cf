"""The `flash` back end: `triton`, with flash-attn 2 or 3 for attention."""

import importlib
import importlib.util
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.backends.base import Traits
from nanoserve.backends.gpu.backend import TritonAttention, TritonBackend
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import Attention, AttentionContext, Norm

_TRAITS = Traits(
    graphs=True,
    top_k=True,
    head_sizes=range(8, 257, 8),
    half_only=True,
    attention_extras=False,
    capability=(8, 0),
)


@dataclass(frozen=True)
class Flash2Attention(TritonAttention):
    library: Any

    def attend(self, queries: Tensor, cache: Tensor, context: AttentionContext) -> Tensor:
        if self.spec.sinks:  # flash-attn's windows have none
            return super().attend(queries, cache, context)
        window = self.spec.window
        output = self._call(
            queries,
            cache[:, 0],
            cache[:, 1],
            context,
            cu_seqlens_q=context.starts,
            max_seqlen_q=context.longest_chunk,
            softmax_scale=self.spec.scale,
            causal=True,
            window_size=(-1, -1) if window is None else (window - 1, 0),
            softcap=self.spec.soft_cap or 0.0,
        )
        return output.flatten(1)

    def _call(
        self, q: Tensor, k: Tensor, v: Tensor, context: AttentionContext, **shared: Any
    ) -> Tensor:
        output: Tensor = self.library.flash_attn_varlen_func(
            q,
            k,
            v,
            cu_seqlens_k=F.pad(context.lengths.cumsum(0, dtype=torch.int32), (1, 0)),
            max_seqlen_k=context.longest_context,
            block_table=context.tables,
            alibi_slopes=self.slopes,
            **shared,
        )
        return output


class Flash3Attention(Flash2Attention):
    def _call(
        self, q: Tensor, k: Tensor, v: Tensor, context: AttentionContext, **shared: Any
    ) -> Tensor:
        output: Tensor = self.library.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=context.lengths, page_table=context.tables, **shared
        )
        return output


class FlashBackend(TritonBackend):
    name = "flash"

    def __init__(self, device: torch.device, threads: int) -> None:
        super().__init__(device, threads)
        self._attention: type[Flash2Attention]
        # Version 3 is built for these cards alone, and on another it would end the process.
        suits = (8, 0) <= self.gpu.capability < (10, 0)
        if suits and importlib.util.find_spec("flash_attn_interface"):
            self._library = importlib.import_module("flash_attn_interface")
            self._attention = Flash3Attention
            self.traits = replace(_TRAITS, alibi=False)
            return
        self._library = importlib.import_module("flash_attn")
        version = getattr(self._library, "__version__", "one that states no version")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < (2, 7):
            raise ValueError(f"backend='flash' needs flash-attn 2.7 to 3, not {version}")
        self._attention = Flash2Attention
        self.traits = replace(_TRAITS, min_block_size=256, splits_by_bounds=True)

    def attention(
        self,
        spec: AttentionSpec,
        qk_norms: tuple[Norm, Norm] | None,
        source: object = None,
        sinks: Tensor | None = None,
    ) -> Attention:
        return self._attention(
            spec, *self._attention_weights(spec, qk_norms), self.gpu, self._library
        )

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return super().empty(shape, dtype).zero_()  # flash-attn promises nothing about stray NaN
