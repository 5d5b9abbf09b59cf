"""How well `retr_attn:index=true` finds the keys that an exact search would, on real text."""

from collections import defaultdict
from dataclasses import replace
from pydoc_data.topics import topics
from statistics import mean
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from nanoserve import Engine, SamplingParams
from nanoserve.policies import View
from nanoserve.policies.key_index import KeyIndex
from nanoserve.policies.retriever import Archive, Recalled

LENGTHS = (2000, 8000)
TOP_K = 64
SCANS = (4, 16)
QUERIES = 16


def index_quality(model: str, options: dict[str, Any]) -> dict[str, float]:
    """Means over layers, heads, and the text's next QUERIES tokens."""
    recall = KeyIndex.recall
    found = defaultdict(list)

    def measuring(index: KeyIndex, view: View, query: Tensor, archive: Archive[Tensor]) -> Recalled:
        keys, _, centres, _ = archive.host
        exact = torch.einsum("hgd,hkd->hgk", query.cpu(), keys.float())
        best = exact.topk(min(TOP_K, keys.shape[1])).values
        for scan in SCANS:
            products = recall(replace(index, scan=scan), view, query, archive).products
            scanned = centres.shape[1] + min(scan * TOP_K, keys.shape[1])
            weights = [(x * view.scale).logsumexp(2) for x in (products, best)]
            figures: dict[str, Any] = {
                "share of the keys scanned, centres included": scanned / keys.shape[1],
                f"recall of the best {TOP_K}": (products >= best[..., -1:] - 1e-3).float().mean(),
                "share of their attention found": (weights[0] - weights[1]).exp().mean(),
            }
            for what, value in figures.items():
                found[f"index at {length:,} tokens, scan={scan}: {what}"].append(float(value))
        return recall(index, view, query, archive)

    policy = f"retr_attn:index=true,top_k={TOP_K},sinks=16,window=64"
    with Engine(model, **options, kv_policy=policy) as engine:
        ids = engine.get_tokenizer().encode("\n".join(topics[name] for name in sorted(topics)))
        for length in sorted({min(n, engine.max_model_len - QUERIES - 1) for n in LENGTHS}):
            prompt = {"prompt_token_ids": ids[: length + QUERIES], "kv_boundary": length}
            with mock.patch.object(KeyIndex, "recall", measuring):
                engine.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
    return {name: mean(values) for name, values in found.items()}
