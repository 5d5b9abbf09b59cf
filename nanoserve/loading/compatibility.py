"""The rules about which models, back ends, cards and options go together.

They are checked before any weight is loaded. Each refusal names both sides and the way out.
Features keep their own rules; docs/compatibility.md lists them all.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from nanoserve.backends.base import Backend
from nanoserve.config import EngineConfig
from nanoserve.models.config import ModelConfig
from nanoserve.support.log import logger

FP8 = torch.float8_e4m3fn
HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True, kw_only=True)
class Formats:
    """What the options leave open, settled."""

    dtype: torch.dtype  # of the weights
    kv_dtype: torch.dtype
    block_size: int


def adapt_model(config: EngineConfig, model: ModelConfig) -> ModelConfig:
    """The model as this engine runs it: its length, windows and ropes are fixed from here on."""
    asked, windows = config.max_model_len, [spec.window for spec in model.layers if spec.window]
    if asked and asked > model.max_length:
        raise ValueError(
            f"max_model_len={asked} is more than the {model.max_length} tokens that the model "
            "supports; lower it"
        )
    # A rope that changed in mid-request would make cached keys depend on the later length.
    short = [rope.beyond[0] for rope in model.ropes if rope.beyond]
    length = asked or min([model.default_length or model.max_length, *short])
    ropes = tuple(r.beyond[1] if r.beyond and length > r.beyond[0] else r for r in model.ropes)
    if short:
        logger.info(f"LongRoPE uses its {'long' if length > min(short) else 'short'} factors.")
    if config.disable_sliding_window and windows:
        if asked and asked > min(windows):
            raise ValueError(
                f"with disable_sliding_window=True, max_model_len={asked} cannot be more than the "
                f"model's window of {min(windows)} tokens; lower it, or keep the window"
            )
        length = min(length, *windows)
        logger.info(f"The window of {min(windows)} is disabled, and max_model_len is {length}.")
        model = replace(model, layers=tuple(replace(spec, window=None) for spec in model.layers))
    return replace(model, ropes=ropes, max_length=length, default_length=None)


def settle(
    config: EngineConfig, model: ModelConfig, backend: Backend, stored: torch.dtype, block_size: int
) -> Formats:
    on_gpu = backend.device.type != "cpu"
    card = torch.cuda.get_device_capability(backend.device) if on_gpu else None
    dtype = stored if config.dtype == "auto" else getattr(torch, config.dtype)
    if config.dtype == "auto" and dtype == torch.bfloat16 and card and card < (8, 0):
        dtype = torch.float32 if model.overflows_float16 else torch.float16
        logger.warning(f"This card has no bfloat16, so the model runs in {dtype}.")
    kv_dtype = dtype if on_gpu else torch.float16
    if config.kv_cache_dtype != "auto":
        kv_dtype = FP8 if config.kv_cache_dtype == "fp8" else getattr(torch, config.kv_cache_dtype)
    block_size = config.block_size or max(block_size, backend.traits.min_block_size)
    formats = Formats(dtype=dtype, kv_dtype=kv_dtype, block_size=block_size)

    for conflict in _conflicts(model, backend, formats, card):
        raise ValueError(conflict)
    if config.gpu_memory_utilization and (
        not on_gpu or config.num_blocks or config.kv_cache_memory_bytes
    ):
        logger.warning(
            "gpu_memory_utilization has no effect on a CPU, or on a pool of a given size."
        )
    return formats


def _conflicts(
    model: ModelConfig,
    backend: Backend,
    formats: Formats,
    card: tuple[int, int] | None,
) -> Iterator[str]:
    traits, chosen = backend.traits, f"backend={backend.name!r}"
    if card and card < traits.capability:
        yield f"{chosen} needs compute capability {traits.capability}, not {card}; use 'triton'"
    if card and card < (8, 0) and torch.bfloat16 in (formats.dtype, formats.kv_dtype):
        yield f"a card of compute capability {card} has no bfloat16; leave the type out"
    if card and formats.dtype == torch.float16 and model.overflows_float16:
        yield "this model's activations overflow float16; use dtype='bfloat16' or 'float32'"
    if card and card < (8, 9) and formats.kv_dtype == FP8:
        yield f"kv_cache_dtype='fp8' needs compute capability (8, 9), not {card}; leave it out"
    if formats.block_size < traits.min_block_size:
        yield (
            f"{chosen}, as installed, needs block_size={traits.min_block_size}, "
            f"not {formats.block_size}; leave block_size out, or use backend='triton'"
        )
    if traits.half_only and formats.dtype not in HALVES:
        yield f"{chosen} has no {formats.dtype}; use dtype='bfloat16' or backend='triton'"
    if traits.half_only and formats.kv_dtype != formats.dtype:
        yield (
            f"{chosen} needs the cache in the model's {formats.dtype}, not {formats.kv_dtype}; "
            "leave kv_cache_dtype out, or use backend='triton'"
        )
    for spec in set(model.layers):
        if spec.head_size > traits.max_head_size or spec.head_size % traits.head_multiple:
            yield f"{chosen} has no kernel for head size {spec.head_size}; use backend='reference'"
        if spec.alibi_slopes and not traits.alibi:
            yield f"{chosen}, as installed, lacks the model's ALiBi; use backend='triton'"
