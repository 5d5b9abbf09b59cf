"""One launch of each GPU kernel at a real shape, and PyTorch's best for the same work."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import Contestant
from nanoserve.backends.base import SamplingBatch
from nanoserve.backends.select import select_backend
from nanoserve.config import EngineConfig
from nanoserve.features.quantized.rounding import QuantizeInt4, round_to_int8
from nanoserve.model.config import AttentionSpec
from nanoserve.model.formats import Affine
from nanoserve.runner.batch import build_batch
from nanoserve.step import Chunk

Launch = Callable[[], Tensor]
Rivals = dict[str, Launch]  # by name, with ours first. All give the same result, but for rounding

BLOCK_SIZE = 16
HEAD_SIZE = 128
PYTORCH_ATTENTION = {
    "PyTorch's flash attention": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "PyTorch's efficient attention": SDPBackend.EFFICIENT_ATTENTION,
}


class Cases:
    """In a dry run, every size is cut down to what Triton's interpreter can do in a moment."""

    def __init__(self, who: Contestant, *, invariant: bool = False) -> None:
        self.backend: Any = select_backend(
            EngineConfig(backend="triton", batch_invariant=invariant)
        )
        self.device = self.backend.device
        self._dry_run = who.dry_run
        self.gpu = vars(self.backend)["gpu"]
        has_bfloat16 = self.gpu.capability >= (8, 0) and not who.dry_run
        self.dtype = torch.bfloat16 if has_bfloat16 else torch.float16

    def microseconds(self, launch: Launch) -> float:
        """A graph leaves out Python's time, and `do_bench` empties the L2 cache for each replay."""
        from triton.testing import do_bench

        launch()
        if self._dry_run:
            return 0.0
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            launch()
        return float(do_bench(graph.replay, warmup=5, rep=30, return_mode="median")) * 1e3

    def attention(self, heads: int, requests: int, cached: int, new: int) -> Rivals:
        """Either `cached` is 0 or `new` is 1. There are eight KV heads."""
        kv_heads = self._cut(8, 1)
        heads = heads * kv_heads // 8
        requests = self._cut(requests, 1)
        cached = self._cut(cached, 20)
        new = self._cut(new, 20)
        length = cached + new
        depth = -(-length // BLOCK_SIZE)
        cache = self._random(requests * depth, 2, BLOCK_SIZE, kv_heads, HEAD_SIZE)
        tables = torch.randperm(len(cache)).view(requests, depth)
        chunks = [
            Chunk(str(i), cached, new, (0,) * new, (tuple(table),), (), None)
            for i, table in enumerate(tables.tolist())
        ]
        context = build_batch(chunks, BLOCK_SIZE, self.device).context(0)
        context = context._replace(longest_context=2**17)  # as a graph freezes it
        queries = self._random(requests * new, heads, HEAD_SIZE)
        spec = AttentionSpec(heads, kv_heads, HEAD_SIZE, HEAD_SIZE**-0.5)
        ours = partial(self.backend.attention(spec, None).attend, queries, cache, context)

        q = queries.unflatten(0, (requests, new)).transpose(1, 2)
        gathered = cache[tables.to(self.device)].permute(2, 0, 4, 1, 3, 5).flatten(3, 4)
        k, v = gathered[..., :length, :].contiguous()  # [requests, KV heads, slots, size]

        def pytorch(kind: SDPBackend) -> Tensor:
            with sdpa_kernel(kind):
                y = F.scaled_dot_product_attention(q, k, v, is_causal=new > 1, enable_gqa=True)
            return y.transpose(1, 2)

        return {"ours": ours} | {n: partial(pytorch, x) for n, x in PYTORCH_ATTENTION.items()}

    def gate_and_up(self, rows: int, hidden: int, width: int, form: str = "floats") -> Rivals:
        from nanoserve.backends.gpu.elementwise import activate

        x = self._random(self._cut(rows, 2), self._cut(hidden, 256))
        gate, up = (self._layer(self._cut(width, 16), x.shape[1], form) for _ in range(2))
        ours = partial(self.backend.linear(up, gate=gate, activation="silu"), x)
        floats = gate.stack(up).matrix.dense().to(self.dtype)
        return {"ours": ours, "cuBLAS": lambda: activate(F.linear(x, floats), "silu", gated=True)}

    def down(self, rows: int, hidden: int, width: int, form: str = "floats") -> Rivals:
        x = self._random(self._cut(rows, 2), self._cut(width, 256))
        layer = self._layer(self._cut(hidden, 16), x.shape[1], form)
        floats = layer.matrix.dense().to(self.dtype)
        ours = partial(self.backend.linear(layer), x)
        return {"ours": ours, "cuBLAS": partial(F.linear, x, floats)}

    def experts(self, tokens: int, form: str = "floats") -> Rivals:
        """The routing and the gate of Qwen3-30B-A3B: 8 of 128 experts, from 2,048 to 768."""
        from nanoserve.backends.gpu import elementwise, grouped
        from nanoserve.families.experts.gpu import route

        count = self._cut(128, 2)
        x = self._random(self._cut(tokens, 40), self._cut(2048, 256))
        stack = self._layer(count * self._cut(768, 16), x.shape[1], form)
        scores = torch.randn(len(x), count, device=self.device)
        product = stack.matrix.kernel_for("triton, grouped") or grouped.product

        def ours() -> Tensor:
            _, groups = route(scores, min(8, count))
            y: Tensor = product(self.gpu, x, stack, groups, None, elementwise.form_of(None))
            return y

        return {"ours": ours}

    def sampling(self, rows: int, top_k: int, top_p: float) -> Rivals:
        """Over Qwen's vocabulary."""
        logits = 3 * self._random(self._cut(rows, 2), self._cut(151_936, 100)).float()
        ones = logits.new_ones(len(logits))
        keys = torch.randint(2**32, (len(logits), 2), device=self.device)
        settings = SamplingBatch(0.7 * ones, top_p * ones, 0 * ones, top_k * ones.long(), keys)
        return {"ours": partial(self.backend.sample, logits, settings)}

    def _cut(self, size: int, in_dry_run: int) -> int:
        return min(size, in_dry_run) if self._dry_run else size

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def _layer(self, outputs: int, inputs: int, form: str) -> Affine:
        weight = self._random(outputs, inputs) / inputs**0.5
        if form == "int8":
            return Affine(round_to_int8(weight, self.device))
        site: Any = SimpleNamespace(role="up")
        layer = Affine(weight)
        return QuantizeInt4(self.device).transform(layer, site) if form == "int4" else layer
