"""Reads an adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from nanoserve.loading.checkpoint import Checkpoint, opened_safetensors
from nanoserve.loading.files import ADAPTER_CONFIG, ModelFiles
from nanoserve.loading.tokenizer import load_tokenizer
from nanoserve.support import checks
from nanoserve.text.tokenizer import Tokenizer

WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Settings that are used below, or that the tensors themselves tell, or that only training reads.
_KNOWN = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "ensure_weight_tying", "megatron_core", "qalora_group_size"),
    *("lora_dropout", "eva_config", "runtime_config", "enable_lora", "merge_weights"),
}
# Any other must be empty or have one of these values. PiSSA and the like change the base weights.
_ALLOWED: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


class Factors(NamedTuple):
    """A layer gains b @ a. The adapter's scale is in b."""

    a: Tensor  # [rank, inputs], float32
    b: Tensor  # [outputs, rank]


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str  # for messages
    modules: dict[str, Factors]  # by their names in transformers
    digest: str

    @property
    def rank(self) -> int:
        return max(len(factors.a) for factors in self.modules.values())


def weights_file(files: ModelFiles) -> Path:
    files.require(ADAPTER_CONFIG)
    if path := files.find(WEIGHTS):
        return path
    pickled = ". Pickled weights (.bin) can run code and are never loaded: save it again with peft"
    raise files.missing(WEIGHTS, pickled if any(files.folder.glob("*.bin")) else "")


def read_adapter(files: ModelFiles) -> Adapter:
    path, settings = weights_file(files), files.json(ADAPTER_CONFIG)
    try:
        _check_settings(settings)
        modules = {name: _scaled(name, pair, settings) for name, pair in _pairs(path).items()}
    except (TypeError, ValueError, re.error) as error:
        raise ValueError(f"the adapter {files.name}: {error}") from None
    digest = xxhash.xxh3_128()
    for name, (a, b) in modules.items():
        for part in (f"{name} {a.shape} {b.shape}".encode(), a.numpy().data, b.numpy().data):
            digest.update(part)
    return Adapter(files.name, modules, digest.hexdigest())


def with_base_model(files: ModelFiles, open_model: Callable[..., Checkpoint]) -> Checkpoint:
    """The checkpoint that an adapter was trained on, with the adapter's tokenizer if it has one."""
    weights_file(files)
    settings = files.json(ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    fix = "Give Engine the base model with enable_lora=True, and the adapter as a lora_request"
    if not name or not isinstance(name, str):
        raise ValueError(f"the adapter {files.name} does not name its base model. {fix}")
    if (Path(name) / WEIGHTS).exists():
        raise ValueError(f"the base model of the adapter {files.name} is an adapter. {fix}")
    if revision == "unsloth" or Path(name).exists():  # Unsloth has left its mark there
        revision = None
    try:
        base = open_model(name, revision, files.cache)
    except (FileNotFoundError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else FileNotFoundError
        at = f" at revision {checks.brief(revision)}" if revision else ""
        raise kind(f"the base of the adapter {files.name}{at}: {error}. {fix}") from None
    defaults = files.json("generation_config.json") or base.generation_config
    read_tokenizer = partial(_tokenizer, files, base)
    return replace(base, adapter=files, generation_config=defaults, read_tokenizer=read_tokenizer)


def _tokenizer(files: ModelFiles, base: Checkpoint) -> Tokenizer | None:
    if (own := load_tokenizer(files, base.config)) is None:
        return base.read_tokenizer()
    if own.chat_template is None and (usual := base.read_tokenizer()):
        own.chat_template = usual.chat_template
    return own


def _check_settings(settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        is_harmless = key in _KNOWN or key.startswith("unsloth_")
        if value and not is_harmless and value not in _ALLOWED.get(key, []):
            raise ValueError(
                f"{key}={checks.brief(value)} is not supported; merge the adapter into its base "
                "model with peft's merge_and_unload(), or remove the key if it is only a note"
            )


def _pairs(path: Path) -> dict[str, dict[str, Tensor]]:
    pairs: dict[str, dict[str, Tensor]] = {}
    with opened_safetensors(path) as file:
        for key in sorted(file.keys()):
            if not (found := _FACTOR.fullmatch(key)):
                raise ValueError(f"{key} is no lora_A or lora_B weight of a linear layer")
            tensor = file.get_tensor(key)
            if tensor.ndim != 2 or not tensor.is_floating_point():
                raise ValueError(f"{key} is not a matrix of floats")
            pairs.setdefault(found[1], {})[found[2]] = tensor.to(torch.float32, copy=True)
    if not pairs:
        raise ValueError(f"{WEIGHTS} has no tensors")
    return pairs


def _scaled(name: str, pair: dict[str, Tensor], settings: dict[str, Any]) -> Factors:
    if len(pair) < 2:
        raise ValueError(f"{name} needs both lora_A and lora_B")
    rank = checks.integer("r", _setting(name, settings, "r", "rank_pattern"), 1)
    alpha = checks.number("lora_alpha", _setting(name, settings, "lora_alpha", "alpha_pattern"), 0)
    if (ranks := {len(pair["A"]), pair["B"].shape[1]}) != {rank}:
        raise ValueError(f"{name} has rank {max(ranks - {rank})}, and {ADAPTER_CONFIG} says {rank}")
    scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    factors = Factors(pair["A"], pair["B"] * scale)
    if not all(factor.isfinite().all() for factor in factors):
        raise ValueError(f"{name} has weights that are not finite")
    return factors


def _setting(name: str, settings: dict[str, Any], usual: str, patterns: str) -> Any:
    """A pattern is a regular expression for the end of a module's name. The first match counts."""
    for pattern, value in dict(settings.get(patterns) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", name):
            return value
    return settings.get(usual, 8)  # PEFT's default for both
