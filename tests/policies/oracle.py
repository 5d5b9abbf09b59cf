"""Every policy the slow way: transformers on the whole sequence, with a mask of keys by row."""

import json
from functools import cache

import torch
import torch.nn.functional as F
import transformers

from tests.policies import retrieval
from tests.policies.retrieval import best
from tests.rounding import assert_rounded


def parse(text):
    policies = {}
    for name, _, options in (part.partition(":") for part in text.split("+") if part):
        pairs = (option.split("=") for option in options.split(",") if option)
        policies[name] = {key: json.loads(value) for key, value in pairs}
    return policies


def quantised(x, bits, dim):
    low = x.amin(dim, keepdim=True)
    step, low = ((x.amax(dim, keepdim=True) - low) / (2**bits - 1)).half().float(), low.half()
    return ((x - low) / step).round().clamp(0, 2**bits - 1) * step + low


class Head:
    """One KV head of one layer. `q` is [heads of the group, tokens, size], already scaled."""

    def __init__(self, policies, boundary, layer, layers, q, k, v, shared):
        self.p, self.b, self.layer, self.layers = policies, boundary, layer, layers
        self.q, self.k, self.v = q, shared(k), shared(v)
        self.kept, self.pattern = self.survivors(), cache(self.pattern)
        self.heavy, self.hitters = self.p.get("h2o") or self.p.get("fading"), cache(self.hitters)

    def weights(self, i):
        return (self.q[:, i] @ self.k[: i + 1].T).softmax(-1).sum(0)

    def survivors(self):
        b, cut = self.b, self.p.get("streamingllm")
        if cut and cut.get("rolling") is False:
            return [j for j in range(b) if j < cut["sinks"] or j >= b - cut["window"]]
        o = self.p.get("snapkv") or self.p.get("pyramidkv")
        if not o or b <= o["budget"]:
            return list(range(b))
        w, count = o["window"], o["budget"] - o["window"]
        if "pyramidkv" in self.p and b >= 2 * count:
            high = min(2 * count - count // o["beta"], b - w)
            count = high - self.layer * ((high - (2 * count - high)) // (self.layers - 1))
        votes = sum(self.weights(i)[: b - w] for i in range(b - w, b)).tolist()
        reach = o["pool"] // 2
        pooled = [sum(votes[max(j - reach, 0) : j + reach + 1]) for j in range(b - w)]
        return [*best(pooled, count), *range(b - w, b)]

    def hitters(self):
        """For each position, the tokens that H2O holds when it gets there."""
        o, held, drawn, found = self.heavy, [], torch.zeros(len(self.k)), []
        for i in range(len(self.k)):
            if i >= self.b and (i - self.b) % o["interval"] == 0 and len(held) > o["budget"]:
                old, recent = held[: -o["recent"]], held[-o["recent"] :]
                held = [old[j] for j in best(drawn[old], o["budget"] - o["recent"])] + recent
            found.append(held := [*held, i])
            drawn *= o.get("fade", 1)
            drawn[held] += (self.q[:, i] @ self.k[held].T).softmax(-1).sum(0)
        return found

    def pattern(self, start):
        o = self.p["minference"]
        end = min(start + o["span"], self.b)
        columns, diagonals = torch.zeros(end), torch.zeros(end)
        for i in range(max(end - o["tile"], start), end):
            columns[: i + 1] += self.weights(i)
            diagonals[: i + 1] += self.weights(i).flip(0)
        columns[: min(30, o["vertical"] // 2)] = diagonals[: min(100, o["slash"] // 2)] = 1e9
        return best(columns.tolist(), o["vertical"]), best(diagonals.tolist(), o["slash"])

    def prefill_keys(self, i):
        o = self.p.get("a_shape") or self.p.get("tri_shape")
        if o and i < self.b - o.get("last", 0):
            return [j for j in range(i + 1) if j < o["sinks"] or i - j < o["window"]]
        if o := self.p.get("minference"):
            (columns, diagonals), top = self.pattern(i - i % o["span"]), i - i % o["tile"]
            near = {top - d + t for d in (0, *diagonals) for t in range(o["tile"])}
            return [j for j in range(i + 1) if j in near or j in columns]
        if "dilated" in self.p:
            return [j for j in range(i + 1) if j < 4 or i - j < 8 or (i - j) % 2 == 0]
        return list(range(i + 1))

    def cache_of(self, i):
        held = self.hitters()[i] if self.heavy else [*self.kept, *range(self.b, i + 1)]
        k, v = self.k[held], self.v[held]
        if o := self.p.get("kivi"):
            g = o["group"]
            n = max((len(self.kept) - o["residual"]) // g + (i - self.b) // g, 0) * g
            k[:n] = quantised(k[:n].unflatten(0, (n // g, g)), o["bits"], 1).flatten(0, 1)
            v[:n] = quantised(v[:n].unflatten(1, (-1, g)), o["bits"], 2).flatten(1)
        return k, v

    def decode_keys(self, i, member, k):
        o, own = self.p.get("quest"), len(k) - 1
        if o and self.layer >= o["dense_layers"]:
            q, size = self.q[:, i], o["page"]
            pages = k[: own - own % size].split(size) if own >= size else []
            bounds = [torch.maximum(q * p.amax(0), q * p.amin(0)).sum().item() for p in pages]
            read = [*best(bounds, o["budget"] // size - 1), own // size]
            return [j for j in range(len(k)) if j // size in read]
        if o := self.p.get("mean_pages"):
            q, size = self.q[:, i], o["page"]
            pages = k[: own - own % size].split(size) if own >= size else []
            hopes = [
                (q @ p.mean(0) + 2 * (q * p.std(0, correction=0)).norm(dim=1)).max() for p in pages
            ]
            read = [*best(hopes, o["budget"] // size - 1), own // size]
            return [j for j in range(len(k)) if j // size in read]
        if o := self.p.get("retr_attn"):
            far = range(o["sinks"], max(len(k) - o["window"], 0))
            found = best((k[list(far)] @ self.q[member, i]).tolist(), o["top_k"])
            return [j for j in range(len(k)) if j not in far or j - far.start in found]
        return list(range(len(k)))

    def attend(self, i, member):
        roll = self.p.get("streamingllm")
        if roll and roll.get("rolling", True):
            k, v = self.k, self.v
            read = [j for j in range(i + 1) if j < roll["sinks"] or i - j < roll["window"]]
        elif i < self.b:
            k, v, read = self.k, self.v, self.prefill_keys(i)
        else:
            k, v = self.cache_of(i)
            read = self.decode_keys(i, member, k)
        return (k[read] @ self.q[member, i]).softmax(0) @ v[read]


@cache
def _load(folder):
    transformers.AttentionInterface.register("oracle", lambda *a, **k: _load.attend(*a, **k))
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="oracle"
    )


def _forward(folder, ids, attend, first=0):
    model, _load.attend = _load(folder), attend
    positions = torch.arange(first, first + len(ids))[None]
    return model(torch.tensor([ids]), position_ids=positions, use_cache=False).logits[0]


def _dense(q, k, v, scaling, window=None):
    distance = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    mask = (distance >= 0) & (distance < (window or torch.inf))
    mixed = F.scaled_dot_product_attention(q, k, v, mask, scale=scaling, enable_gqa=True)
    return mixed.transpose(1, 2), None


@torch.inference_mode()
def logprobs(folder, policy, ids, boundary, documents=(), shared=lambda rows: rows):
    """[positions, vocabulary]. `documents` are the lengths of those to blend.

    Keys and values pass through `shared`, which may be a `SharedRows` that has seen the engine's.
    """
    policies, config = parse(policy), _load(folder).config
    kinds = getattr(config, "layer_types", None) or ["full"] * config.num_hidden_layers
    full = [i for i, kind in enumerate(kinds) if "sliding" not in kind]
    rope = _load(folder).model.rotary_emb.inv_freq
    stored, stale = [[] for _ in kinds], []

    def record(module, q, k, v, mask, scaling, **_):
        stored[module.layer_idx].append(torch.stack([k, v]))
        return _dense(q, k, v, scaling)

    for n, length in enumerate(documents):  # RoPE is relative: this is alone, and then moved
        first = sum(documents[:n])
        _forward(folder, ids[first : first + length], record, first)

    def attend(module, q, k, v, mask, scaling, **_):
        layer = module.layer_idx
        if layer not in full:
            return _dense(q, k, v, scaling, config.sliding_window)
        if documents and layer:
            old_k, old_v = torch.cat(stored[layer], dim=3)
            if layer == 1:
                change = (v[:, :, : sum(documents)] - old_v).square().sum((0, 1, 3)).tolist()
                fresh = best(change, int(policies["blend"]["ratio"] * len(change)))
                stale.extend(j for j in range(len(change)) if j not in fresh)
            else:
                k[:, :, stale], v[:, :, stale] = old_k[:, :, stale], old_v[:, :, stale]
        groups, out = q[0].unflatten(0, (k.shape[1], -1)) * scaling, []
        far = retrieval.for_layer(policies, boundary, groups, k[0], v[0], rope)
        for index, (group, keys, values) in enumerate(zip(groups, k[0], v[0], strict=True)):
            head = Head(
                policies, boundary, full.index(layer), len(full), group, keys, values, shared
            )
            for member in range(len(group)):
                rows = [
                    far(index, member, i) if far and i >= boundary else head.attend(i, member)
                    for i in range(len(ids))
                ]
                out.append(torch.stack(rows))
        return torch.stack(out, dim=1)[None], None

    return _forward(folder, ids, attend).log_softmax(-1)


@torch.inference_mode()
def logprobs_with_cache(folder, ids, stored):
    """Dense attention over an engine's own keys and values, which must be the exact ones, rounded.

    `stored` has, for each layer, a tensor of [2, positions, KV heads, size] in the cache's type.
    """

    def attend(module, q, k, v, mask, scaling, **_):
        kv = stored[module.layer_idx].transpose(1, 2)[:, None]
        assert_rounded(kv, torch.stack([k, v]))
        return _dense(q, *kv.float(), scaling)

    return _forward(folder, ids, attend).log_softmax(-1)
