"""Grades H2O by the tokens that it keeps. Its state, and the scale of its scores, are free.

A history calls the policy as the engine does: for spans of the prompt, then for each decode, and
for an eviction at the prompt's end and after every few decodes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from course.history import Action, Case, Fact, Play, shrinks_to
from nanoserve.model.config import AttentionSpec
from nanoserve.policies.base import View
from nanoserve.policies.h2o import H2O
from nanoserve.policies.kernels.reference import top_mask

HEAD_SIZE = 4
INTERVAL = 2


@dataclass(frozen=True)
class Generation(Case):
    prompt: int = shrinks_to(1)
    decodes: int = shrinks_to(0)
    span: int = shrinks_to(64)
    budget: int = shrinks_to(1)
    recent: int | None = shrinks_to(0)
    kv_heads: int = shrinks_to(1)
    group: int = shrinks_to(1)  # query heads for each KV head
    seed: int = 0

    def is_valid(self) -> bool:
        return (self.recent or 0) <= self.budget

    def setting(self) -> str:
        policy = f"H2O(budget={self.budget}, recent={self.recent}, span={self.span})"
        return f"{policy}, with heads={self.kv_heads * self.group} and kv_heads={self.kv_heads}."

    def play(self) -> Play:
        policy = H2O(budget=self.budget, recent=self.recent, interval=INTERVAL, span=self.span)
        generator = torch.Generator().manual_seed(self.seed)
        length = self.prompt + self.decodes
        keys = torch.randn(length, self.kv_heads, HEAD_SIZE, generator=generator)
        queries = torch.randn(length, self.kv_heads * self.group, HEAD_SIZE, generator=generator)
        positions = torch.zeros(self.kv_heads, 0, dtype=torch.int64)  # of the token in each slot
        state: dict[str, Any] = {}
        ends = [*range(self.span, self.prompt, self.span), *range(self.prompt, length + 1)]
        for start, end in zip([0, *ends], ends, strict=False):
            new = torch.arange(start, end).expand(self.kv_heads, -1)
            positions = torch.cat([positions, new], dim=1)
            view = self._view(queries[start:end], keys, positions, state)
            yield Action(f"observe() the queries of positions {start}..{end - 1}")
            policy.observe(view)

            is_due = end >= self.prompt and (end - self.prompt) % INTERVAL == 0
            if not is_due or view.length <= self.budget:
                continue
            view = self._view(queries[end - 1 : end], keys, positions, state)
            yield Action(f"score() the {view.length} slots")
            scores = policy.score(view)
            is_tensor = isinstance(scores, Tensor)
            shape = tuple(scores.shape) if is_tensor else f"a {type(scores).__name__}"
            yield Fact("the shape of the scores", shape, "They are [KV heads, length].")
            kept = top_mask(scores, self.budget).nonzero()[:, 1].view(self.kv_heads, -1)
            positions = positions.gather(1, kept)
            name = "the positions that each KV head keeps"
            yield Fact(name, positions.tolist(), self._hint(end), echo=True)
            yield Action("after_eviction()")
            policy.after_eviction(replace(view, kept=kept))

    def _view(
        self, queries: Tensor, keys: Tensor, positions: Tensor, state: dict[str, Any]
    ) -> View:
        spec = AttentionSpec(self.kv_heads * self.group, self.kv_heads, HEAD_SIZE, scale=2.0)
        by_slot = keys[positions.T, torch.arange(self.kv_heads)]  # [slots, KV heads, head size]
        stored: Any = SimpleNamespace(
            layer=SimpleNamespace(pages=SimpleNamespace(spec=spec)),
            read=lambda keys_or_values, start, end: by_slot[start:end].clone(),
        )
        return View(
            layer=0,
            queries=queries,
            first_slot=len(by_slot) - len(queries),
            first_position=int(positions[0, -len(queries)]),
            state=state,
            _stored=stored,
        )

    def _hint(self, position: int) -> str:
        hint = (
            "A slot's total adds up its attention from every query so far, and from all query "
            "heads of its KV head. The last `recent` slots always stay: budget // 2 if it is None."
        )
        if position > self.prompt:
            hint += " After an eviction, each head's totals must move to the tokens' new slots."
            hint += " score must leave the totals as they are."
        return hint


def cases() -> Iterator[Case]:
    yield Generation(prompt=6, decodes=2, span=4, budget=4, recent=1)
    random = Random(0)
    for seed in range(24):
        yield Generation(
            prompt=random.randint(3, 14),
            decodes=random.randint(4, 10),
            span=random.choice((3, 64)),
            budget=random.randint(3, 7),
            recent=random.choice((None, 0, 1, 3)),
            kv_heads=random.randint(1, 3),
            group=random.randint(1, 2),
            seed=seed,
        )
