"""Compiles the CPU kernels that the policies will call, so that no request has to wait for that."""

from dataclasses import replace

import torch

from nanoserve.features.kv_policies.forward import PolicyForward
from nanoserve.policies.kernels.reference import SelectedPages
from nanoserve.runner.batch import build_batch
from nanoserve.step import Chunk


@torch.inference_mode()
def warm_up(hook: PolicyForward, layer_groups: int) -> None:
    """Call each of them once, on block 0, which is still free."""
    model = hook.model
    policies = hook.policies
    size = hook.geometry.block_size
    chunk = Chunk("", 0, 1, (0,), ((0,),) * layer_groups, (), None)
    batch = build_batch([chunk], size, hook.geometry.device)
    layer = next(layer for layer in hook.layers if layer)
    spec = layer.pages.spec
    table = torch.zeros(1, dtype=torch.int32)
    queries = torch.zeros(1, spec.heads, spec.head_size)
    with hook.backend.running():
        replace(model, fused=None).forward(batch, hook.caches)
        if policies.prefill or policies.decode:
            selected = SelectedPages(torch.ones(1, 1, 1, dtype=torch.bool), 0, 1, size)
            layer.pages.attend(queries, layer.cache, table, selected)
        if layer.summaries is not None and not layer.summarize:
            layer.pages.best_pages(queries, layer.summaries, table.long(), 0, size, 1)
        if hook.stages and (hook.stages.covers_decodes or layer.packing):
            bound = hook.stages.bind(batch, [(((),) * layer_groups, [0] * layer_groups)])
        if hook.stages and layer.packing:
            hook.stages.attend(bound, layer, queries)
        if layer.packing:
            layer.pages.unpack(
                layer.packed[0, :1].clone(), layer.packing, layer.cache, table.long()
            )
