"""The base of policies that move most of a context to host memory, and fetch a little at a time.

A retriever is an evictor whose dropped tokens, the *far* ones, go into an archive. The archive has
a large part on the host, and may have a small part on the device, which lies in the pool's blocks.
Each later query attends to the tokens in the pool and to those that it recalls, in one softmax.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from nanoserve.policies.base import Evictor, View

T = TypeVar("T")


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize

    @property
    def aligned_bytes(self) -> int:
        return -(-self.bytes // 64) * 64


class ArchiveSize(NamedTuple):
    tokens: int  # before the boundary
    far: int  # for each KV head
    kv_heads: int
    head_size: int
    dtype: torch.dtype  # to store keys and values in


class Archive(Generic[T]):
    """One layer's tensors, or their shapes."""

    def __init__(self, *, device: Sequence[T], host: Sequence[T]) -> None:
        self.device = device
        self.host = host


class Recalled(NamedTuple):
    products: Tensor  # of queries and keys: [KV heads, heads per KV head, tokens]
    values: Tensor  # [KV heads, 1 or heads per KV head, tokens, head size]


class Retriever(Evictor):
    @abstractmethod
    def shapes(self, size: ArchiveSize) -> Archive[Shape]:
        """The archive's shapes. The engine asks before any token is computed, to plan memory."""

    @abstractmethod
    def archive(self, view: View, far: Tensor) -> Archive[Tensor]:
        """`far` is the positions that leave the pool, in order: [KV heads, tokens]."""

    @abstractmethod
    def recall(self, view: View, query: Tensor, archive: Archive[Tensor]) -> Recalled:
        """`query` is the view's only one, as [KV heads, heads per KV head, head size]."""

    def attend(self, view: View, archive: Archive[Tensor]) -> Tensor:
        """The attention output of the view's only query."""
        spec = view._stored.layer.pages.spec
        query = view.queries[0].float().unflatten(0, (spec.kv_heads, -1)).clone()
        recalled = self.recall(view, query, archive)
        products = recalled.products.to(query.device).float()
        values = recalled.values.to(query.device).float()
        near = torch.einsum("hgd,khd->hgk", query, view.keys())
        scores = torch.cat([products, near], dim=2) * spec.scale
        if spec.soft_cap is not None:
            scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
        of_far, of_near = scores.softmax(-1).split([products.shape[2], view.length], dim=2)
        out = torch.einsum("hgk,hgkd->hgd", of_far, values.expand(*of_far.shape, -1))
        out += torch.einsum("hgk,khd->hgd", of_near, view.values())
        return out.view(1, -1).to(view.queries.dtype)


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """Each KV head's own rows: `rows` is [KV heads, rows, ...], and `indices` [KV heads, ...]."""
    heads = torch.arange(len(rows), device=rows.device).view(-1, *[1] * (indices.ndim - 1))
    return rows[heads, indices.to(rows.device)]
