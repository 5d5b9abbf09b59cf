"""The `triton` back end: the reference's weights and cache layout, with fused kernels."""

import os
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from nanoserve.backends.base import (
    Activation,
    Affine,
    Attention,
    Batch,
    Linear,
    Norm,
    RowMap,
    SamplingBatch,
    Traits,
    stack,
)
from nanoserve.backends.gpu import attention, elementwise, int8, sampling
from nanoserve.backends.pages import Pages, SelectedPages
from nanoserve.backends.reference import ReferenceAttention, ReferenceBackend, embed
from nanoserve.config import AttentionSpec


@dataclass(frozen=True)
class TritonLinear:
    layer: Affine
    norm: Norm | None
    activation: Activation | None
    gated: bool

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        if self.norm is not None:
            x = elementwise.normalize(x, self.norm)
        if residual is None or self.layer.scales is not None:
            y = (
                F.linear(x, weight, bias)
                if self.layer.scales is None
                else int8.product(x, self.layer)
            )
            if self.activation:
                return elementwise.activate(y, self.activation, gated=self.gated)
            return y if residual is None else residual.add_(y)
        # cuBLAS adds its product to the residual in place, so the sum costs no kernel of its own.
        residual.addmm_(x, weight.T)
        return residual if bias is None else residual.add_(bias)

    def rows(self, ids: Tensor) -> Tensor:
        return embed(self.layer, ids)


@dataclass(frozen=True)
class TritonAttention(ReferenceAttention):
    gpu: attention.Gpu

    def rotate_and_store(self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        slots = batch.slots[self.spec.group]
        return elementwise.rotate_and_store(
            self.spec, self.q_norm, self.k_norm, qkv, cos_sin, slots, cache
        )

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        return attention.attend(self.spec, self.slopes, queries, cache, batch, self.gpu).flatten(1)


class TritonPages(Pages):
    def __init__(self, backend: "TritonBackend", spec: AttentionSpec) -> None:
        super().__init__(backend, spec)
        self.gpu = backend.gpu

    def attend(
        self, queries: Tensor, cache: Tensor, table: Tensor, selected: SelectedPages
    ) -> Tensor:
        """Each tile is a chunk of its own, with a list of the pages that it reads."""
        mask, tiles = selected.earlier(self.spec.kv_heads), len(selected.mask)
        order = mask.byte().argsort(dim=2, descending=True, stable=True)
        lists = torch.cat([mask.sum(2, keepdim=True), order], dim=2).int().contiguous()
        starts = torch.arange(tiles + 1, dtype=torch.int32, device=cache.device) * selected.tile
        starts = starts.clamp(max=len(queries))
        lengths, tables = (starts[1:] + selected.first_slot)[None], table.expand(1, tiles, -1)
        longest = selected.first_slot + len(queries)
        batch = Batch(starts, starts, starts, starts, lengths, tables, selected.tile, longest)
        attention_output = attention.attend(
            self.spec, None, queries, cache, batch, self.gpu, lists, selected.page
        )
        return attention_output.flatten(1)


def _start_triton() -> None:
    """Triton builds its launchers with the machine's C compiler. Find out before weights load."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        raise OSError(
            f"Triton could not start ({error}). It needs gcc or clang, and Python's headers "
            "(python3-dev); install them, or use backend='reference'"
        ) from error


class TritonBackend(ReferenceBackend):
    name = "triton"
    traits = Traits(graphs=True, max_head_size=256)

    def __init__(self, device: torch.device, threads: int) -> None:
        super().__init__(device, threads)
        self.gpu = attention.Gpu(cores=8, old=False)  # under the interpreter
        if device.type != "cpu":
            cores = torch.cuda.get_device_properties(device).multi_processor_count
            self.gpu = attention.Gpu(cores, torch.cuda.get_device_capability(device) < (8, 0))
        elif os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(
                f"backend={self.name!r} needs a CUDA device; use backend='auto', or set "
                "TRITON_INTERPRET=1 to step through its kernels slowly on a CPU"
            )
        if device.type == "cuda":
            _start_triton()

    def linear(
        self,
        layer: Affine,
        *,
        norm: Norm | None = None,
        gate: Affine | None = None,
        activation: Activation | None = None,
    ) -> Linear:
        both = (
            stack(self._own_layer(gate), self._own_layer(layer)) if gate else self._own_layer(layer)
        )
        return TritonLinear(both, self._own_norm(norm), activation, gated=gate is not None)

    def norm(self, norm: Norm) -> RowMap:
        own = self._own_norm(norm) or norm
        return lambda x, residual=None: elementwise.normalize(x, own, residual)

    def attention(self, spec: AttentionSpec, qk_norms: tuple[Norm, Norm] | None) -> Attention:
        return TritonAttention(spec, *self._own_extras(spec, qk_norms), self.gpu)

    def pages(self, spec: AttentionSpec) -> Pages:
        return TritonPages(self, spec)

    def sample(self, logits: Tensor, settings: SamplingBatch) -> Tensor:
        return sampling.sample(logits, settings)
