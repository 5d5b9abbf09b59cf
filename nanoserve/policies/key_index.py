"""`retr_attn:index=true`: the far tokens lie in host memory, under an index of clustered keys.

A query ranks the clusters by their centres, and scans only the keys of the best ones. Queries are
distributed unlike keys, so keys that are close to each other may still score very differently. The
clustering therefore measures the distance between two keys by how differently the prompt's last
queries score them.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nanoserve.policies.base import LayerSize, View
from nanoserve.policies.kernels.reference import top_indices
from nanoserve.policies.retriever import Archive, ArchiveSize, Recalled, Retriever, Shape, take

ROUNDS = 4  # of k-means
_KEYS_AT_ONCE = 4096


def cluster_count(keys: int) -> int:
    return min(keys, 2 * math.isqrt(keys))


@dataclass(frozen=True, kw_only=True)
class KeyIndex(Retriever):
    """`RetrAttn` describes the options."""

    by_kv_head = True

    top_k: int
    sinks: int
    window: int
    scan: int

    @property
    def observed(self) -> int:
        return min(self.window, 64)

    def keep(self, size: LayerSize) -> int:
        return self.sinks + self.window

    def score(self, view: View) -> Tensor:
        return view.slots.masked_fill(view.slots < self.sinks, view.length)[None]

    def shapes(self, size: ArchiveSize) -> Archive[Shape]:
        clusters = size.kv_heads, cluster_count(size.far)
        kv = Shape((size.kv_heads, size.far, size.head_size), size.dtype)
        centres = Shape((*clusters, size.head_size), torch.float32)
        return Archive(device=[], host=[kv, kv, centres, Shape(clusters, torch.int64)])

    def archive(self, view: View, far: Tensor) -> Archive[Tensor]:
        """The keys and values in the order of their clusters; each cluster's centre and size."""
        keys = take(view.keys().transpose(0, 1), far)  # [KV heads, far tokens, head size]
        values = take(view.values().transpose(0, 1), far)
        queries = view.queries.float().unflatten(1, (len(keys), -1)).transpose(0, 1).flatten(1, 2)
        by_head = list(map(_cluster, keys, queries))
        centres = torch.stack([clusters.centres for clusters in by_head])
        sizes = torch.stack([clusters.sizes for clusters in by_head])
        order = torch.stack([clusters.owners for clusters in by_head]).argsort(stable=True)
        return Archive(device=[], host=[take(keys, order), take(values, order), centres, sizes])

    def recall(self, view: View, query: Tensor, archive: Archive[Tensor]) -> Recalled:
        keys, values, centres, sizes = archive.host
        query = query.cpu()
        ranked = top_indices(torch.einsum("hgd,hcd->hgc", query, centres), sizes.shape[1])
        # With the clusters laid end to end in that order, these are the first keys.
        ends = take(sizes, ranked).cumsum(2)
        nth = torch.arange(min(self.scan * self.top_k, keys.shape[1])).repeat(*query.shape[:2], 1)
        shifts = take(sizes.cumsum(1), ranked) - ends
        scanned = nth + shifts.gather(2, torch.searchsorted(ends, nth, right=True))
        products = torch.einsum("hgd,hgkd->hgk", query, take(keys, scanned).float())
        best = top_indices(products, self.top_k)
        return Recalled(products.gather(2, best), take(values, scanned.gather(2, best)))


class _Clusters(NamedTuple):
    owners: Tensor  # [keys]: the cluster of each key
    centres: Tensor  # [clusters, head size]
    sizes: Tensor  # [clusters]


def _cluster(keys: Tensor, queries: Tensor) -> _Clusters:
    """k-means over one KV head's keys, which starts from evenly spaced keys."""
    count = cluster_count(len(keys))
    metric = torch.einsum("qd,qe->de", queries, queries)
    centres = keys[torch.arange(count, device=keys.device) * len(keys) // count]
    for _ in range(ROUNDS):
        # The nearest centre c has the highest k M c - c M c / 2, where M is the metric.
        probes = torch.einsum("cd,de->ce", centres, metric)
        offsets = torch.einsum("cd,cd->c", probes, centres) / 2
        nearness = (torch.einsum("kd,cd->kc", part, probes) for part in keys.split(_KEYS_AT_ONCE))
        owners = torch.cat([(part - offsets).argmax(1) for part in nearness])
        sizes = owners.new_zeros(count).index_add_(0, owners, torch.ones_like(owners))
        sums = torch.zeros_like(centres).index_add_(0, owners, keys)
        centres = torch.where(sizes[:, None] > 0, sums / sizes[:, None], centres)
    return _Clusters(owners, centres, sizes)
