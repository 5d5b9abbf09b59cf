"""The policies that use host memory, the slow way: one query at a time, on unpaged KV.

Each takes a layer's scaled queries [KV heads, heads of a group, tokens, size], and its keys and
values [KV heads, tokens, size]. It returns the attention of (KV head, member, position).
"""

import math
from functools import cache

import torch


def best(scores, count):
    return sorted(sorted(range(len(scores)), key=lambda j: -scores[j])[:count])


def turned(x, positions, rope):
    """RoPE, as a product of complex numbers."""
    angles = torch.as_tensor(positions)[..., None] * rope
    z = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([z.real, z.imag], dim=-1)


def indexed(o, b, q, k, v, _):
    far = list(range(o["sinks"], b - o["window"]))

    @cache
    def clusters(head):
        keys, asked = k[head, far], q[head, :, b - o["window"] : b].flatten(0, 1)
        count = 2 * math.isqrt(len(far))
        centres = [keys[c * len(far) // count] for c in range(count)]
        for _ in range(4):
            owners = torch.cdist(keys @ asked.T, torch.stack(centres) @ asked.T).argmin(1)
            members = [[far[j] for j in range(len(far)) if owners[j] == c] for c in range(count)]
            centres = [
                k[head, m].mean(0) if m else c for m, c in zip(members, centres, strict=True)
            ]
        return list(zip(centres, members, strict=True))

    def attend(head, member, i):
        query = q[head, member, i]
        ranked = sorted(clusters(head), key=lambda cluster: -(query @ cluster[0]))
        scanned = [j for _, members in ranked for j in members][: o["scan"] * o["top_k"]]
        found = [scanned[j] for j in best(k[head, scanned] @ query, o["top_k"])]
        read = [j for j in range(i + 1) if j not in far or j in found]
        return (k[head, read] @ query).softmax(0) @ v[head, read]

    return attend


def inf_llm(o, b, q, k, v, rope):
    starts = range(o["sinks"], b - o["window"] - o["unit"] + 1, o["unit"])
    units = [list(range(start, start + o["unit"])) for start in starts]
    plain = turned(k, -torch.arange(k.shape[1]), rope)

    @cache
    def representative(head, index):
        unit = units[index]
        votes = [(q[head, :, j + 1 : j + 1 + o["window"]] @ k[head, j]).sum() for j in unit]
        return plain[head, [unit[j] for j in best(votes, o["representatives"])]].mean(0)

    def attend(head, member, i):
        moved = turned(q[head, :, i], o["window"] - i, rope)
        matches = [(moved @ representative(head, index)).sum() for index in range(len(units))]
        far = [*range(o["sinks"]), *(j for u in best(matches, o["units"]) for j in units[u])]
        near = list(range(units[-1][-1] + 1, i + 1))
        scores = torch.cat([plain[head, far] @ moved[member], k[head, near] @ q[head, member, i]])
        return scores.softmax(0) @ v[head, far + near]

    return attend


def shadowkv(o, b, q, k, v, rope):
    size, positions = o["page"], torch.arange(b)
    pages = [list(range(s, s + size)) for s in range(0, b - o["window"] - size + 1, size)]
    plain = turned(k[:, :b], -positions, rope).transpose(0, 1).flatten(1)
    u, s, vh = torch.linalg.svd(plain.double(), full_matrices=False)
    low = (u[:, : o["rank"]] * s[: o["rank"]] @ vh[: o["rank"]]).float()
    shadow = turned(low.unflatten(1, (len(k), -1)).transpose(0, 1), positions, rope)

    @cache
    def split(head):
        fits = [torch.cosine_similarity(k[head, p], k[head, p].mean(0)[None]).min() for p in pages]
        outliers = best([-fit for fit in fits], o["outliers"])
        rest = [page for index, page in enumerate(pages) if index not in outliers]
        return rest, torch.stack([k[head, page].mean(0) for page in rest])

    def attend(head, member, i):
        (rest, landmarks), query = split(head), q[head, member, i]
        weights = (q[head, :, i] @ landmarks.T).softmax(1).amax(0)
        far = [j for index in best(weights, o["budget"] // size) for j in rest[index]]
        near = sorted(set(range(i + 1)).difference(*rest))
        scores = torch.cat([shadow[head, far], k[head, near]]) @ query
        return scores.softmax(0) @ v[head, far + near]

    return attend


def for_layer(policies, *layer):
    if policies.get("retr_attn", {}).get("index"):
        return indexed(policies["retr_attn"], *layer)
    for policy in (inf_llm, shadowkv):
        if policy.__name__ in policies:
            return policy(policies[policy.__name__], *layer)
    return None
