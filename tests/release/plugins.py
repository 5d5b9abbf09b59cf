"""Plug-ins as a user wrote them from the docs. They must go on working unchanged."""

from dataclasses import dataclass, replace

import torch

from nanoserve.families import Affine, AttentionWeights, Llama, MlpWeights, Norm, OuterWeights
from nanoserve.policies import DecodeReader, Evictor, PrefillReader


class Acme(Llama):
    architectures = ("AcmeForCausalLM",)

    def rename(self, stored_name):
        return stored_name.replace(".feed_forward.", ".mlp.")

    def norm(self, weights, name, size=None):
        stored = super().norm(weights, name, size)
        return replace(stored, weight=stored.weight.float() + 1)


class Rebuilt(Llama):
    """Overrides all that `Acme` does not."""

    architectures = ("RebuiltForCausalLM",)
    defaults = {"reach": 12, "cap": 8.0}

    def read_config(self, settings):
        config = super().read_config(settings)
        return replace(
            config,
            layers=tuple(replace(layer, scale=0.2, soft_cap=5.0) for layer in config.layers),
            activation="gelu_tanh",
            embedding_scale=2.0,
            logit_cap=settings.number("cap"),
        )

    def windows(self, settings, layers):
        return [None if index % 2 else settings.size("reach") for index in range(layers)]

    def outer(self, weights):
        vocabulary, hidden = self.config.vocab_size, self.config.hidden_size
        gain = weights.tensor("model.norm.weight", hidden)
        return OuterWeights(
            embedding=weights.affine("model.embed_tokens", vocabulary, hidden),
            norm=Norm(gain, self.config.norm_eps, bias=gain - 1),
            head=Affine(weights.tensor("lm_head.weight", vocabulary, hidden)),
        )

    def attention(self, weights, index):
        usual = super().attention(weights, index)
        head_norm = Norm(torch.full((self.config.layers[index].head_size,), 1.5), 1e-6)
        return AttentionWeights(
            norm=usual.norm,
            qkv=usual.qkv,
            qk_norms=(head_norm, head_norm),
            out=Affine(usual.out.weight, bias=usual.norm.weight - 1),
            post_norm=usual.norm,
        )

    def mlp(self, weights, index):
        name, hidden, inner = f"model.layers.{index}", self.config.hidden_size, self.config.mlp_size
        return MlpWeights(
            norm=self.norm(weights, f"{name}.post_attention_layernorm"),
            gate=weights.affine(f"{name}.mlp.up_proj", inner, hidden, bias=False),
            up=weights.affine(f"{name}.mlp.gate_proj", inner, hidden),
            down=weights.affine(f"{name}.mlp.down_proj", hidden, inner),
        )


class Foresight:
    """A proposer that knows the answer, but guesses every third draft wrongly."""

    def __init__(self, answer):
        self.answer, self.asked, self.forgotten = answer, set(), set()

    def propose(self, requests):
        drafts = []
        for request in requests:
            self.asked.add(request.request_id)
            ahead = self.answer[len(request.token_ids) - request.prompt_length :]
            ahead = ahead[: request.max_drafts]
            drafts.append([token ^ (i % 3 == 2) for i, token in enumerate(ahead)])
        return drafts

    def forget(self, request_id):
        self.forgotten.add(request_id)


class ShallowestFirst:
    """An eviction order, and the opposite of what LRU does within one prefix."""

    def __init__(self):
        self.ranks = {}

    def add(self, block):
        self.ranks[block.id] = block.hits, block.depth

    def remove(self, block_id):
        del self.ranks[block_id]

    def evict(self):
        victim = min(self.ranks, key=self.ranks.get)
        del self.ranks[victim]
        return victim


@dataclass(frozen=True)
class Dilated(PrefillReader):
    by_kv_head = True

    sinks: int = 2
    window: int = 8

    def select(self, view):
        distance = view.slots[view.first_slot :, None] - view.slots
        mask = (view.slots < self.sinks) | (distance < self.window) | (distance % 2 == 0)
        return mask[:, None]


class AlternatePages(DecodeReader):
    page = 4
    dense_layers = 1

    def select(self, view):
        queries, heads, _ = view.queries.shape
        pages = torch.arange(-(-view.length // self.page))
        mask = (pages + torch.arange(heads)[:, None] + view.layer) % 2 == 0
        return mask.expand(queries, -1, -1)


@dataclass(frozen=True)
class SmallKeys(Evictor):
    budget: int = 16

    def keep(self, size):
        return self.budget

    def score(self, view):
        return -view.keys().norm(dim=2).T


class Heeded(Evictor):
    """Keeps fewer tokens in later layers: those that add most to the last queries' results."""

    per_layer = True
    observed = 4

    def keep(self, size):
        return size.tokens * (size.layers - size.layer) // (size.layers + 1)

    def score(self, view):
        votes = view.attention(self.observed).sum(dim=(1, 2))
        return votes * view.values().norm(dim=2).T * view.scale
