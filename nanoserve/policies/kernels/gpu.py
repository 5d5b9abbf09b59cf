"""Sparse attention on a GPU: the dense Triton kernel, given a list of the pages to read."""

import torch
from torch import Tensor

from nanoserve.backends.gpu import attention
from nanoserve.backends.gpu.backend import TritonBackend
from nanoserve.model.ops import AttentionContext
from nanoserve.policies.kernels.reference import Pages, SelectedPages


class TritonPages(Pages):
    backend: TritonBackend

    def attend(
        self, queries: Tensor, cache: Tensor, table: Tensor, selected: SelectedPages
    ) -> Tensor:
        """Each tile of queries is a chunk of its own, with its own list of pages."""
        mask = selected.earlier(self.spec.kv_heads)
        tiles = len(selected.mask)
        order = mask.byte().argsort(dim=2, descending=True, stable=True)
        lists = torch.cat([mask.sum(2, keepdim=True), order], dim=2).int().contiguous()
        starts = torch.arange(tiles + 1, dtype=torch.int32, device=cache.device) * selected.tile
        starts = starts.clamp(max=len(queries))
        context = AttentionContext(
            starts,
            lengths=starts[1:] + selected.first_slot,
            tables=table.expand(tiles, -1),
            longest_chunk=selected.tile,
            longest_context=selected.first_slot + len(queries),
        )
        return attention.attend(
            self.spec, None, queries, cache, context, self.backend.gpu, lists, selected.page
        )
