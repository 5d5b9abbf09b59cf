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
    units: int = 16  # that a query fetches
    representatives: int = 4
    span: int = 64

    def __post_init__(self) -> None:
        self._require(sinks=0, window=1, unit=1, units=1, representatives=1, span=1)
        if self.representatives > self.unit:
            raise ValueError(f"representatives must be at most the unit of {self.unit}")

    def keep(self, size: LayerSize) -> int:
        """The window, and the tokens before it that make no whole unit."""
        units = (size.tokens - self.window - self.sinks) // self.unit
        return size.tokens - (self.sinks + units * self.unit if units > 0 else 0)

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
        votes = F.pad((products * ((distance > 0) & (distance <= self.window))).sum(1), (first, 0))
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
        keys, values = (take(x.transpose(0, 1), far) for x in (view.keys(), view.values()))
        keys = view._stored.layer.rotate(keys, -far)
        unit_keys, unit_values, votes = (
            x[:, self.sinks : far.shape[1]].unflatten(1, (-1, self.unit))
            for x in (keys, values, view.state["votes"])
        )
        best = top_indices(votes, self.representatives)[..., None]
        means = unit_keys.gather(2, best.expand(-1, -1, -1, keys.shape[2])).mean(2)
        sinks = keys[:, : self.sinks], values[:, : self.sinks]
        return Archive(device=[*sinks, means], host=[unit_keys, unit_values])

    def recall(self, view: View, query: Tensor, archive: Archive[Tensor]) -> Recalled:
        *sinks, means = archive.device
        shift = torch.full(query.shape[:2], self.window - view.first_position, device=query.device)
        query = view._stored.layer.rotate(query, shift)
        best = top_indices(torch.einsum("hd,hud->hu", query.sum(1), means.float()), self.units)
        keys, values = (
            torch.cat([own, take(units, best).flatten(1, 2).to(own.device)], dim=1)
            for own, units in zip(sinks, archive.host, strict=True)
        )
        return Recalled(torch.einsum("hgd,hkd->hgk", query, keys.float()), values[:, None])
