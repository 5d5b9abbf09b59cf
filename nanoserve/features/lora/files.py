"""Reads an adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from nanoserve.features.lora.settings import MERGE, STACKED, AdapterSettings
from nanoserve.features.lora.versions import Version
from nanoserve.loading.checkpoint import Checkpoint
from nanoserve.loading.files import ADAPTER_CONFIG, ModelFiles
from nanoserve.loading.safetensors_file import SafetensorsFile
from nanoserve.loading.tokenizer import load_tokenizer
from nanoserve.support import checks
from nanoserve.text.tokenizer import Tokenizer

WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_EXPERTS = re.compile(r"(.+\.experts)((?:\.base_layer)*)")
_GATE_AND_UP = re.compile(r".+\.experts\.\d+\.gate_up_proj")


class Factors(NamedTuple):
    """A layer gains b @ a. The adapter's scale is in b."""

    a: Tensor  # [rank, inputs], float32
    b: Tensor  # [outputs, rank]


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str  # for messages
    modules: dict[str, Factors]  # by their names in transformers
    digest: str
    expert_counts: frozenset[int]  # of the layers whose experts it changes all at once

    @property
    def rank(self) -> int:
        """peft doubles the rank of an expert's gate_up_proj, which holds two layers."""
        return max(
            math.ceil(len(factors.a) / 2) if _GATE_AND_UP.fullmatch(name) else len(factors.a)
            for name, factors in self.modules.items()
        )


def weights_file(files: ModelFiles) -> Path:
    files.require(ADAPTER_CONFIG)
    if path := files.find(WEIGHTS):
        return path
    pickled = ". Pickled weights (.bin) can run code and are never loaded: save it again with peft"
    raise files.missing(WEIGHTS, pickled if any(files.folder.glob("*.bin")) else "")


def adapter_version(files: ModelFiles) -> Version:
    return Version.of([weights_file(files), files.folder / ADAPTER_CONFIG])


def read_adapter(files: ModelFiles, version: Version) -> Adapter:
    """The adapter that its files held at `version`, or an error."""
    version.wait_until_quiet()
    try:
        return _read(files)
    except (TypeError, ValueError, re.error) as error:
        raise ValueError(f"the adapter {files.name}: {error}") from None
    finally:
        if adapter_version(files) != version:  # this is also the cause of any error above
            raise ValueError(
                f"the adapter {files.name} changed while it was being read; try again once it has "
                "been saved"
            ) from None


def _read(files: ModelFiles) -> Adapter:
    settings = AdapterSettings(files.json(ADAPTER_CONFIG))
    modules: dict[str, Factors] = {}
    expert_counts = set()
    for name, stored in _stored_factors(weights_file(files)).items():
        if found := _EXPERTS.fullmatch(name):
            layer = found[1]
            part = _stacked_part(layer, found[2].count("."), settings)
            each = _each_expert(f"{layer}.{part}", stored, settings)
            expert_counts.add(len(each))
            new = {f"{layer}.{expert}.{part}": factors for expert, factors in enumerate(each)}
        else:
            new = {name: _scaled(name, stored, settings)}
        if repeated := new.keys() & modules.keys():
            raise ValueError(f"{min(repeated)} has two sets of weights")
        modules |= new
    digest = xxhash.xxh3_128()
    for name, (a, b) in modules.items():
        for piece in (f"{name} {a.shape} {b.shape}".encode(), a.numpy().data, b.numpy().data):
            digest.update(piece)
    return Adapter(files.name, modules, digest.hexdigest(), frozenset(expert_counts))


def with_base_model(files: ModelFiles, open_model: Callable[..., Checkpoint]) -> Checkpoint:
    """The checkpoint that an adapter was trained on, with the adapter's tokenizer if it has one."""
    weights_file(files)
    settings = files.json(ADAPTER_CONFIG)
    name = settings.get("base_model_name_or_path")
    revision = settings.get("revision")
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
    if (tokenizer := load_tokenizer(files, base.config)) is None:
        return base.read_tokenizer()
    if tokenizer.chat_template is None and (base_tokenizer := base.read_tokenizer()):
        tokenizer.chat_template = base_tokenizer.chat_template
    return tokenizer


def _stored_factors(path: Path) -> dict[str, Factors]:
    """By module, and without their scales."""
    file = SafetensorsFile(path)
    halves: dict[str, dict[str, Tensor]] = {}
    for key, entry in sorted(file.tensors.items()):
        if not (found := _FACTOR.fullmatch(key)):
            raise ValueError(f"{key} is no lora_A or lora_B weight of a linear layer; {MERGE}")
        if len(entry.shape) != 2 or not entry.dtype.is_floating_point:
            raise ValueError(f"{key} is not a matrix of floats")
        name, half = found.groups()
        if half in halves.setdefault(name, {}):
            raise ValueError(f"{name} has two sets of weights")
        halves[name][half] = file.read(key).to(torch.float32)
    if not halves:
        raise ValueError(f"{WEIGHTS} has no tensors")
    for name, pair in halves.items():
        if len(pair) < 2:
            raise ValueError(f"{name} needs both lora_A and lora_B")
    return {name: Factors(pair["A"], pair["B"]) for name, pair in halves.items()}


def _scaled(name: str, stored: Factors, settings: AdapterSettings) -> Factors:
    rank = settings.rank(name)
    if others := {len(stored.a), stored.b.shape[1]} - {rank}:
        raise ValueError(f"{name} has rank {max(others)}, and {ADAPTER_CONFIG} says {rank}")
    factors = Factors(stored.a, stored.b * settings.scale(name))
    if not all(factor.isfinite().all() for factor in factors):
        raise ValueError(f"{name} has weights that are not finite")
    return factors


def _stacked_part(layer: str, depth: int, settings: AdapterSettings) -> str:
    """peft wraps the experts once for each parameter. The inner wrapper is called base_layer."""
    from_outside = [x for x in reversed(STACKED) if settings.targets_parameter(f"{layer}.{x}")]
    if depth >= len(from_outside):
        raise ValueError(f"{layer} has weights that target_parameters does not account for")
    return from_outside[depth]


def _each_expert(name: str, stored: Factors, settings: AdapterSettings) -> list[Factors]:
    """In a, one expert's ranks follow another's. In b, the experts take turns."""
    rank = settings.rank(name)
    count, spare = divmod(len(stored.a), rank)
    if spare or not count or stored.b.shape[1] != len(stored.a):
        raise ValueError(f"{name} does not have rank {rank} for each expert")
    each_a = stored.a.unflatten(0, (count, rank))  # [experts, rank, inputs]
    each_b = stored.b.unflatten(1, (rank, count)).permute(2, 0, 1).contiguous()
    return [_scaled(name, Factors(a, b), settings) for a, b in zip(each_a, each_b, strict=True)]
