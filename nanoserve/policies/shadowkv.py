"""ShadowKV: far values lie in host memory, and far keys are rebuilt from a low-rank "shadow".

Before RoPE, a layer's keys lie close to a subspace of few dimensions, so the device keeps only
their coordinates in it. A page of tokens has a landmark, which is the mean of its keys. A query
reads the pages whose landmarks it scores highest. Pages that are unlike their landmarks, the
outliers, would be missed that way, so they stay in the pool.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoserve.policies.base import LayerSize, View
from nanoserve.policies.kernels.reference import top_indices
from nanoserve.policies.retriever import Archive, ArchiveSize, Recalled, Retriever, Shape, take
from nanoserve.support import checks


@dataclass(frozen=True, kw_only=True)
class ShadowKV(Retriever):
    budget: int = 2048  # far tokens that a query reads
    rank: int | None = None  # by default 160 for every 1,024 numbers in a token's keys
    page: int = 8
    outliers: int = 48  # pages
    window: int = 32

    def __post_init__(self) -> None:
        self._require(page=1, budget=self.page, outliers=0, window=1)
        if self.rank is not None:
            checks.integer("rank", self.rank, 1)

    def keep(self, size: LayerSize) -> int:
        return size.tokens - self._paged(size.tokens) + self.outliers * self.page

    def score(self, view: View) -> Tensor:
        paged = self._paged(view.length)
        pages = view.keys()[:paged].unflatten(0, (-1, self.page))
        likeness = F.cosine_similarity(pages, pages.mean(1, keepdim=True), dim=3).amin(1)
        scores = -likeness.T.repeat_interleave(self.page, dim=1)
        return F.pad(scores, (0, view.length - paged), value=torch.inf)

    def shapes(self, size: ArchiveSize) -> Archive[Shape]:
        pages = size.kv_heads, size.far // self.page
        rank = self._rank(size.kv_heads * size.head_size)
        coordinates = Shape((size.tokens, rank), size.dtype)
        basis = Shape((size.kv_heads, size.head_size, rank), size.dtype)
        landmarks = Shape((*pages, size.head_size), size.dtype)
        return Archive(
            device=[coordinates, basis, landmarks, Shape(pages, torch.int32)],
            host=[Shape((*pages, self.page, size.head_size), size.dtype)],
        )

    def archive(self, view: View, far: Tensor) -> Archive[Tensor]:
        keys = view.keys()
        far = far.unflatten(1, (-1, self.page))
        plain = view._stored.layer.rotate(keys, -view.slots[:, None]).flatten(1).double()
        # These are the right singular vectors, found from a matrix that does not grow with the
        # context. Keys that are not finite fail their own request later, and must not fail here.
        directions = torch.linalg.eigh((plain.T @ plain).nan_to_num(0, 0, 0)).eigenvectors
        basis = directions[:, -self._rank(plain.shape[1]) :]
        landmarks = take(keys.transpose(0, 1), far).mean(2)
        return Archive(
            device=[plain @ basis, basis.unflatten(0, keys.shape[1:]), landmarks, far[..., 0]],
            host=[take(view.values().transpose(0, 1), far)],
        )

    def recall(self, view: View, query: Tensor, archive: Archive[Tensor]) -> Recalled:
        coordinates, basis, landmarks, starts = archive.device
        weights = (torch.einsum("hgd,hpd->hgp", query, landmarks.float()) * view.scale).softmax(-1)
        best = top_indices(weights.amax(1), self.budget // self.page)
        within = torch.arange(self.page, device=query.device)
        positions = (take(starts, best)[..., None] + within).flatten(1)
        keys = torch.einsum("hkr,hdr->hkd", coordinates[positions].float(), basis.float())
        products = torch.einsum("hgd,hkd->hgk", query, view._stored.layer.rotate(keys, positions))
        return Recalled(products, take(archive.host[0], best).flatten(1, 2)[:, None])

    def _paged(self, tokens: int) -> int:
        """How many tokens are in whole pages before the window."""
        return max(tokens - self.window, 0) // self.page * self.page

    def _rank(self, columns: int) -> int:
        return min(self.rank or -(-columns * 160 // 1024), columns)
