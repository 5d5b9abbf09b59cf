"""InfLLM: far tokens lie in host memory in units, and a query fetches the units that match it best.

A unit is represented by the mean of its few keys that scored highest for the queries just after
them. Far keys and sinks lose their positions: a query sees them all one window away.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.policies.base import LayerSize, Observer, View
from nanoserve.policies.kernels.reference import top_indices
from nanoserve.policies.retriever import Archive, ArchiveSize, Recalled, Retriever, Shape, take


@dataclass(frozen=True, kw_only=True)
class InfLLM(Retriever, Observer):
    by_kv_head = True

    sinks: int = 128
    window: int = 4096
    unit: int = 128  # tokens
    units: int = 16  # how many a query fetches
    representatives: int = 4
    span: int = 64

    def __post_init__(self) -> None:
        self._require(sinks=0, window=1, unit=1, units=1, representatives=1, span=1)
        if self.representatives > self.unit:
            raise ValueError(f"representatives must be at most the unit of {self.unit}")

    def keep(self, size: LayerSize) -> int:
        """The window, and the tokens before it that make no whole unit."""
        units = (size.tokens - self.window - self.sinks) // self.unit
        if units <= 0:
            return size.tokens
        return size.tokens - self.sinks - units * self.unit

    def score(self, view: View) -> Tensor:
        return view.slots[None]

    def observe(self, view: View) -> None:
        """Add up each key's products with the `window` queries that follow it."""
        first = max(view.first_slot - self.window, 0)
        keys = view._stored.read(0, first, view.length)
        slots = view.slots
        queries = view.queries.float().unflatten(1, (keys.shape[1], -1)).sum(2)
        distance = slots[view.first_slot :, None] - slots[first:]
        products = torch.einsum("qhd,khd->hqk", queries, keys)
        in_window = (distance > 0) & (distance <= self.window)
        votes = F.pad((products * in_window).sum(1), (first, 0))
        if view.state:
            votes += F.pad(view.state["votes"], (0, len(queries)))
        view.state["votes"] = votes

    def after_eviction(self, view: View) -> None:
        view.state.clear()

    def shapes(self, size: ArchiveSize) -> Archive[Shape]:
        def shape(*sizes: int) -> Shape:
            return Shape((size.kv_heads, *sizes, size.head_size), size.dtype)

        units = (size.far - self.sinks) // self.unit
        return Archive(
            device=[shape(self.sinks), shape(self.sinks), shape(units)],
            host=[shape(units, self.unit)] * 2,
        )

    def archive(self, view: View, far: Tensor) -> Archive[Tensor]:
        keys = take(view.keys().transpose(0, 1), far)  # [KV heads, far tokens, head size]
        values = take(view.values().transpose(0, 1), far)
        keys = view._stored.layer.rotate(keys, -far)

        def in_units(x: Tensor) -> Tensor:
            """From [KV heads, tokens, ...] to [KV heads, units, tokens of a unit, ...]."""
            return torch.unflatten(x[:, self.sinks : far.shape[1]], 1, (-1, self.unit))

        unit_keys = in_units(keys)
        unit_values = in_units(values)
        votes = in_units(view.state["votes"])
        best = top_indices(votes, self.representatives)[..., None]
        means = unit_keys.gather(2, best.expand(-1, -1, -1, keys.shape[2])).mean(2)
        sink_keys = keys[:, : self.sinks]
        sink_values = values[:, : self.sinks]
        return Archive(device=[sink_keys, sink_values, means], host=[unit_keys, unit_values])

    def recall(self, view: View, query: Tensor, archive: Archive[Tensor]) -> Recalled:
        sink_keys, sink_values, means = archive.device
        unit_keys, unit_values = archive.host
        shift = torch.full(query.shape[:2], self.window - view.first_position, device=query.device)
        query = view._stored.layer.rotate(query, shift)
        best = top_indices(torch.einsum("hd,hud->hu", query.sum(1), means.float()), self.units)
        fetched_keys = take(unit_keys, best).flatten(1, 2).to(sink_keys.device)
        fetched_values = take(unit_values, best).flatten(1, 2).to(sink_values.device)
        keys = torch.cat([sink_keys, fetched_keys], dim=1)
        values = torch.cat([sink_values, fetched_values], dim=1)
        return Recalled(torch.einsum("hgd,hkd->hgk", query, keys.float()), values[:, None])
