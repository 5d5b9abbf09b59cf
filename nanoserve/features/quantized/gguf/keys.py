"""The keys of a GGUF file's architecture. None that could change the answer is passed over.

`Keys` remembers which keys were read. Each of the others must be known to be harmless, or have
the value at which it does nothing.
"""

import re
from collections.abc import Mapping
from typing import Any

from nanoserve.model.config import Settings
from nanoserve.support.checks import brief

_HARMLESS = (
    # These describe encoders of images and sound, and the tokens that stand for their outputs.
    r"(vision|audio|mm)\..*",
    r"(image|video|audio|vision_start|vision_end)_token_(id|index)",
    r"spatial_merge_size|deepstack_mapping|n_deepstack_layers",
    # An image's token has several positions, which share RoPE's waves. For text they are equal.
    r"(rope\.)?mrope_(sections?|interleaved)|rope\.(dimension_sections|section_order)",
    # The tensors themselves show these, and one that is not used is refused.
    r"vocab_size|expert_shared_(count|feed_forward_length)",
    r"ssm\.(conv_kernel|state_size|group_count|inner_size|time_step_rank)",
    # Only GPT-NeoX has parallel residuals, and llama.cpp reads this key for no other model.
    r"use_parallel_residual",
    # Records that no next token depends on. Groups of experts need an expert_group_count too.
    r"tensor_data_layout|rope\.scaling\.finetuned|pooling_type|expert_group_used_count",
)
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.shared_kv_layers": 0,
    "attention.sliding_window": 0,
    "attention.temperature_scale": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "embedding_length_per_layer_input": 0,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "expert_weights_scale": 1,
    "leading_dense_block_count": 0,
    "nextn_predict_layers": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


def under(metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries whose keys start with the prefix, without it."""
    return {
        key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)
    }


class Keys:
    """Asking whether a key is present does not count as reading it."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._architecture = architecture
        self._settings = Settings(under(metadata, f"{architecture}."))
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._settings

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self._settings[key]

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._settings.get(key, default)

    def size(self, key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        self._read.add(key)
        return self._settings.size(key, default, most)

    def number(self, key: str, default: float | None = None) -> float:
        self._read.add(key)
        return self._settings.number(key, default)

    def require(self, key: str, supported: Any) -> None:
        self._read.add(key)
        self._settings.require(key, supported)

    def check_all_read(self, neutral: Mapping[str, Any]) -> None:
        """`neutral` has the values that do nothing in this model, beside those of all models."""
        neutral = {**_NEUTRAL, **neutral}
        for key, value in self._settings.items():
            if key in self._read or any(re.fullmatch(pattern, key) for pattern in _HARMLESS):
                continue
            if key not in neutral or value != neutral[key]:
                raise ValueError(
                    f"{self._architecture}.{key[:200]}={brief(value)} is not supported, and "
                    "ignoring it could change the model's answers"
                )
