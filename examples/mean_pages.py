"""A variant of Quest that judges a page by the mean and spread of its keys, not by their bounds."""

from dataclasses import dataclass

import torch

from nanoserve.policies import PageReader


@dataclass(frozen=True)
class MeanPages(PageReader):
    by_kv_head = True
    vectors = 2  # the mean and the variance

    budget: int = 256
    page: int = 16
    optimism: float = 2.0  # a page scores this many standard deviations above its mean

    def summarize(self, page):
        return torch.stack([page.keys.mean(0), page.keys.var(0, correction=0)], dim=1)

    def score(self, view):
        mean, variance = view.summaries().unbind(2)  # each is [pages, KV heads, head size]
        query = view.queries[0].float().unflatten(0, (mean.shape[1], -1))
        expected = torch.einsum("hgd,phd->hgp", query, mean)
        spread = torch.einsum("hgd,phd->hgp", query.square(), variance).sqrt()
        return (expected + self.optimism * spread).amax(1)  # [KV heads, pages]
