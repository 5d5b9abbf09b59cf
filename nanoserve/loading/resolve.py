"""Resolves options, model and device into settings or a refusal, before any weight is loaded.

A refusal names both sides of the conflict, and the fix. docs/compatibility.md lists them all.
"""

from collections.abc import Sequence
from dataclasses import replace
from logging import ERROR, INFO, WARNING

import torch

from nanoserve.backends.base import Backend
from nanoserve.config import DTYPES, EngineConfig
from nanoserve.families.llama import Llama
from nanoserve.loading.checkpoint import Checkpoint
from nanoserve.loading.geometry import Geometry
from nanoserve.loading.resolved import Requirements, Resolved, Rule
from nanoserve.model.config import ModelConfig

FP8 = torch.float8_e4m3fn
FP16 = torch.float16
BF16 = torch.bfloat16


def rules(resolved: Resolved) -> list[Rule]:
    """The table of what combines. Each feature in use adds its own rows to these."""
    config = resolved.config
    model = resolved.model
    gpu = resolved.gpu
    traits = resolved.backend.traits
    length = config.max_model_len or 0
    size = resolved.layout.block_size
    head_size = max(spec.head_size for spec in model.layers)
    backend = f"backend={resolved.backend.name!r}"
    use_triton = "use backend='triton'"
    return [
        Rule(
            length > resolved.checkpoint_model.max_length,
            f"max_model_len={length} is more than the {resolved.checkpoint_model.max_length} "
            "tokens that the model supports; lower it",
        ),
        Rule(
            length > model.max_length,
            f"with disable_sliding_window=True, max_model_len={length} cannot be more than the "
            f"model's window of {model.max_length} tokens; lower it, or keep the window",
        ),
        Rule(
            gpu and gpu < traits.capability,
            f"{backend} needs compute capability {traits.capability}, not {gpu}; use 'triton'",
        ),
        Rule(
            gpu and gpu < (8, 0) and BF16 in (resolved.dtype, resolved.kv_dtype),
            f"a GPU of compute capability {gpu} has no bfloat16; use the type 'auto'",
        ),
        Rule(
            gpu and resolved.dtype == FP16 and model.overflows_float16,
            "this model's activations overflow float16; use dtype='bfloat16' or 'float32'",
        ),
        Rule(
            gpu and config.compute_dtype == "float32" and resolved.dtype != torch.float32,
            f"a GPU computes in the weights' type, so compute_dtype='float32' cannot go with "
            f"dtype={config.dtype!r}; leave dtype out",
        ),
        Rule(
            gpu and gpu < (8, 9) and resolved.kv_dtype == FP8,
            f"kv_cache_dtype='fp8' needs compute capability (8, 9), not {gpu}; leave it out",
        ),
        Rule(
            size < traits.min_block_size,
            f"{backend}, as installed, needs block_size={traits.min_block_size}, not {size}; "
            f"leave block_size out, or {use_triton}",
        ),
        Rule(
            traits.half_only and resolved.dtype not in (FP16, BF16),
            f"{backend} has no {resolved.dtype}; use dtype='bfloat16' or backend='triton'",
        ),
        Rule(
            traits.half_only and resolved.kv_dtype != resolved.dtype,
            f"{backend} needs the cache in the model's {resolved.dtype}, not {resolved.kv_dtype}; "
            f"leave kv_cache_dtype out, or {use_triton}",
        ),
        Rule(
            head_size not in traits.head_sizes,
            f"{backend} has no kernel for head size {head_size}; "
            f"use backend={'triton' if traits.half_only else 'reference'!r}",
        ),
        Rule(
            not traits.alibi and any(spec.alibi_slopes for spec in model.layers),
            f"{backend}, as installed, lacks the model's ALiBi; {use_triton}",
        ),
        Rule(
            not traits.attention_extras and model.attention_extras,
            f"{backend} cannot compute this model's {model.attention_extras}; {use_triton}",
        ),
        Rule(
            config.batch_invariant and not traits.invariant,
            f"{backend} cannot give the same bits in every batch; leave batch_invariant out, or "
            "use backend='auto'",
        ),
        Rule(
            config.dtype == config.compute_dtype == "auto"
            and resolved.dtype != resolved.stored_dtype,
            f"This GPU has no bfloat16, so the model runs in {resolved.dtype}.",
            WARNING,
        ),
        Rule(
            config.gpu_memory_utilization
            and (not gpu or config.num_blocks or config.kv_cache_memory_bytes),
            "gpu_memory_utilization has no effect on a CPU, or on a pool of a given size.",
            WARNING,
        ),
        Rule(
            model.layers != resolved.checkpoint_model.layers,
            f"The sliding window is disabled, and max_model_len is {model.max_length}.",
            INFO,
        ),
        Rule(
            model.ropes != resolved.checkpoint_model.ropes, "LongRoPE uses its long factors.", INFO
        ),
        Rule(any(rope.beyond for rope in model.ropes), "LongRoPE uses its short factors.", INFO),
    ]


def resolve(
    config: EngineConfig,
    checkpoint: Checkpoint,
    family: Llama,
    stored_dtype: torch.dtype,
    backend: Backend,
    gpu: tuple[int, int] | None,
    features: Sequence[Requirements] = (),
) -> tuple[Resolved, list[Rule]]:
    """A pure function. Returns the settings, and the rules whose messages should be logged."""
    stated = family.config
    dtype = stored_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    if config.dtype == "auto" and dtype == BF16 and gpu and gpu < (8, 0):
        dtype = torch.float32 if stated.overflows_float16 else FP16
    if config.dtype == "auto" and gpu and config.compute_dtype == "float32":
        dtype = torch.float32  # a GPU computes in the weights' type
    kv_dtype = dtype if gpu else FP16
    if backend.traits.integers and not any(feature.float_cache for feature in features):
        kv_dtype = torch.int16
    if config.kv_cache_dtype != "auto":
        kv_dtype = FP8 if config.kv_cache_dtype == "fp8" else getattr(torch, config.kv_cache_dtype)

    # A recurrent state is saved at the end of every block, and is larger than many tokens' KV.
    min_block_size = max(256 if stated.is_recurrent else 16, backend.traits.min_block_size)
    needs = [Requirements(rules=rules, min_block_size=min_block_size), *features]
    model = _choose_length(config, stated)
    local = model
    for feature in needs:
        local = feature.adapt_model(local)
    block_size = config.block_size or max(feature.min_block_size for feature in needs)
    group_sizes = [f.max_layers_per_block for f in needs if f.max_layers_per_block]
    max_group_size = min(group_sizes, default=None)
    geometry = Geometry.of(local.layers, backend, kv_dtype, block_size, max_group_size)

    float_width = min(dtype.itemsize, 3) if backend.traits.integers else dtype.itemsize
    widths = [feature.bytes_per_weight for feature in needs if feature.bytes_per_weight]
    weight_bytes = model.num_parameters * (widths[0] if widths else float_width)
    resolved = Resolved(
        config=config,
        checkpoint=checkpoint,
        family=family,
        needs=features,
        backend=backend,
        gpu=gpu,
        model=model,
        local_model=replace(local, layers=geometry.layers),
        stored_dtype=stored_dtype,
        dtype=dtype,
        kv_dtype=kv_dtype,
        geometry=geometry,
        weight_bytes=int(weight_bytes / config.tensor_parallel_size),
        token_budget=config.max_num_batched_tokens or default_budget(8192 if gpu else 512, needs),
    )
    found = [rule for feature in needs for rule in feature.rules(resolved) if rule.applies]
    for rule in found:
        if rule.level == ERROR:
            raise ValueError(rule.message)
    extra_bytes = sum(feature.extra_bytes(resolved) for feature in needs)
    return replace(resolved, extra_bytes=extra_bytes), found


def default_budget(least: int, features: Sequence[Requirements]) -> int:
    """Tokens in a step. Larger steps would gain little, and make running streams wait."""
    return max([least, *(2 * feature.min_token_budget for feature in features)])


def dtype_named(name: str) -> torch.dtype:
    """bfloat16, if the name is not that of a type."""
    dtype: torch.dtype = getattr(torch, name) if name in DTYPES and name != "auto" else BF16
    return dtype


def _choose_length(config: EngineConfig, model: ModelConfig) -> ModelConfig:
    # LongRoPE's factors are chosen once. Switching later would make the cached keys wrong.
    short = [rope.beyond[0] for rope in model.ropes if rope.beyond]
    length = config.max_model_len or min([model.default_length or model.max_length, *short])
    ropes = tuple(
        rope.beyond[1] if rope.beyond and length > rope.beyond[0] else rope for rope in model.ropes
    )
    if config.disable_sliding_window:
        length = min([length, *(spec.window for spec in model.layers if spec.window)])
        model = replace(model, layers=tuple(replace(spec, window=None) for spec in model.layers))
    return replace(model, ropes=ropes, max_length=length, default_length=None)
