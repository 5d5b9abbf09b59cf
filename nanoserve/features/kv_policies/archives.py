"""Stores a retriever's archives: the device's part as bytes in blocks, the host's in `Memory`."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.features.kv_policies.memory import Memory
from nanoserve.features.kv_policies.schedule import PolicySchedule, PolicyWork
from nanoserve.loading.resolved import Resolved
from nanoserve.model.config import AttentionSpec
from nanoserve.policies.retriever import Archive, ArchiveSize, Retriever, Shape
from nanoserve.policies.stored import Stored


def _shapes(
    retriever: Retriever, schedule: PolicySchedule, spec: AttentionSpec, cache: torch.dtype
) -> Archive[Shape]:
    dtype = torch.float16 if cache.itemsize == 1 else cache  # fp8 is too coarse for a summary
    far = max(schedule.dropped)
    return retriever.shapes(
        ArchiveSize(schedule.boundary, far, spec.kv_heads, spec.head_size, dtype)
    )


def plan(retriever: Retriever, schedule: PolicySchedule, resolved: Resolved) -> PolicySchedule:
    """The schedule, with the memory that its archives will take."""
    if not any(schedule.dropped):
        return schedule
    layers = [spec for spec in resolved.local_model.layers if not spec.window]
    shapes = _shapes(retriever, schedule, layers[0], resolved.kv_dtype)
    device = sum(s.aligned_bytes for s in shapes.device)
    host = sum(s.bytes for s in shapes.host)
    host *= len(layers) * resolved.config.tensor_parallel_size
    return replace(schedule, archive_blocks=-(-device // resolved.layer_bytes), host_bytes=host)


def store(
    retriever: Retriever, archive: Archive[Tensor], stored: Stored, work: PolicyWork, memory: Memory
) -> None:
    layer = stored.layer
    blocks = stored.blocks.packed_table
    shapes = _shapes(retriever, work.schedule, layer.pages.spec, layer.cache.dtype)
    pairs = zip(archive.host, shapes.host, strict=True)
    memory.kept[work.context][layer.index] = [_shaped(*pair).cpu() for pair in pairs]
    if len(blocks):
        parts = [
            F.pad(
                _shaped(x, shape).flatten().view(torch.uint8),
                (0, shape.aligned_bytes - shape.bytes),
            )
            for x, shape in zip(archive.device, shapes.device, strict=True)
        ]
        data = torch.cat(parts)
        layer.bytes[blocks] = F.pad(data, (0, -len(data) % layer.bytes.shape[1])).view(
            len(blocks), -1
        )


def load(retriever: Retriever, stored: Stored, work: PolicyWork, memory: Memory) -> Archive[Tensor]:
    layer = stored.layer
    device = []
    data = layer.bytes.index_select(0, stored.blocks.packed_table).flatten()
    for shape in _shapes(retriever, work.schedule, layer.pages.spec, layer.cache.dtype).device:
        device.append(data[: shape.bytes].view(shape.dtype).view(shape.sizes))
        data = data[shape.aligned_bytes :]
    return Archive(device=device, host=memory.kept[work.context][layer.index])


def _shaped(x: Tensor, shape: Shape) -> Tensor:
    """A copy, so that it keeps no larger tensor alive."""
    return x.new_empty(shape.sizes, dtype=shape.dtype).copy_(x)
