"""Where a model comes from: safetensors files, read one tensor at a time, or random values."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from nanoserve.loading.files import MERGE_FIRST, ModelFiles
from nanoserve.loading.safetensors_file import FLOATS as FLOATS
from nanoserve.loading.safetensors_file import SafetensorsFile
from nanoserve.loading.shards import locate_tensors, weight_files
from nanoserve.loading.tokenizer import load_tokenizer
from nanoserve.model.weights import Weights
from nanoserve.support.checks import brief
from nanoserve.support.log import logger
from nanoserve.text.tokenizer import Tokenizer

# Tensors that hold no weights: tables that follow from config.json, records of tools, and scales
# for rounding activations and KV, which is not done the checkpoint's way.
_NOT_WEIGHTS = re.compile(
    r"(inv_freq|rotary_emb\.freqs|(cos|sin)_cached|masked_bias|_extra_state|weight_shape"
    r"|\.(input|output|act|activation|prob|[qkv]|kv)_(scale|zero_point))$"
)

Rename = Callable[[str], str | None]  # from a stored tensor's name to the family's name for it


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A model in any file format, described in transformers' terms."""

    name: str
    path: Path  # another process can open the same version from here
    config: dict[str, Any]  # as config.json holds it
    generation_config: dict[str, Any]
    read_tokenizer: Callable[[], Tokenizer | None]
    open_weights: Callable[[Rename], Weights]
    weight_files: Callable[[], list[Path]] = list  # downloads any that are missing
    files: ModelFiles | None = None  # if the checkpoint is a folder
    quantization: str | None = None  # the method, by vLLM's name for it
    bytes_per_weight: float | None = None  # if it is quantised
    adapter: ModelFiles | None = None  # if the user named an adapter, of which this is the base
    embeds: bool = False  # its sentence-transformers files pool its hidden states


def open_folder(files: ModelFiles) -> Checkpoint:
    files.require("config.json")
    return Checkpoint(
        name=files.name,
        path=files.folder.absolute(),
        config=files.json("config.json"),
        generation_config=files.json("generation_config.json"),
        read_tokenizer=partial(load_tokenizer, files),
        open_weights=partial(StoredWeights, files),
        weight_files=partial(weight_files, files),
        files=files,
    )


def find_name(name: str, known: Container[str]) -> str | None:
    """A base class saves its tensors without `model.`, and a wrapper with it twice."""
    forms = (name, name.removeprefix("model."), f"model.{name}")
    return next((form for form in forms if form in known), None)


class DummyWeights(Weights):
    """Random, but the same in every run, and scaled so that activations stay near 1."""

    def __init__(self, stored_dtype: torch.dtype, device: torch.device) -> None:
        self.stored_dtype = stored_dtype
        self.device = device if device.type == "cuda" else None  # a CPU would take minutes

    def __contains__(self, name: str) -> bool:
        return False

    def tensor(self, name: str, *shape: int) -> Tensor:
        seed = xxhash.xxh32_intdigest(name.encode())
        generator = torch.Generator(self.device).manual_seed(seed)
        bound = (3 / shape[-1]) ** 0.5
        values = torch.empty(shape, dtype=self.dtype or self.stored_dtype, device=self.device)
        values.uniform_(-bound, bound, generator=generator)
        is_norm = len(shape) == 1 and name.endswith("weight")
        return values + 1 if is_norm else values


class StoredWeights(Weights):
    def __init__(self, files: ModelFiles, rename: Rename) -> None:
        self.source = files.name
        adapters = ("adapter_model.safetensors", "adapter_model.bin")
        if files.find("adapter_config.json") and any(map(files.find, adapters)):
            raise ValueError(f"{files.name} holds both a model and an adapter. {MERGE_FIRST}")
        # For each tensor, by the family's name for it: its file, and its name in that file.
        self.homes: dict[str, tuple[SafetensorsFile, str]] = {}
        for stored, shard in locate_tensors(files).items():
            if ".lora_" in stored:
                raise ValueError(f"{shard.path} holds an adapter's {stored}. {MERGE_FIRST}")
            name = rename(stored)
            if name in self.homes:
                other = self.homes[name][1]
                raise ValueError(f"{files.name} has one weight twice, as {other} and as {stored}")
            if name:
                self.homes[name] = shard, stored
        entries = [shard.tensors[stored] for shard, stored in self.homes.values()]
        self.stored_bytes = sum(entry.bytes for entry in entries)

        def weights_in(dtype: torch.dtype) -> int:
            return sum(entry.count for entry in entries if entry.dtype == dtype)

        self.stored_dtype = max(FLOATS.values(), key=weights_in)
        self.unread = set(self.homes)

    def check_all_read(self) -> None:
        """Refuse an unread tensor in a module that runs: config.json must have left it out.

        Other unread tensors, such as a value head or a further layer, only get a warning.
        """
        running = {"lm_head", *map(_module_of, self.homes.keys() - self.unread)}
        unread = sorted(name for name in self.unread if not _NOT_WEIGHTS.search(name))
        for name in unread:
            # Some tools store a bias of zeros for a layer that has none.
            is_zero_bias = name.endswith(".bias") and not self.stored(name).any()
            if _module_of(name) in running and not is_zero_bias:
                raise ValueError(
                    f"{self.source} has the tensor {self.homes[name][1][:200]}, which would change "
                    "its answers, and the model that config.json describes has no place for it"
                )
        idle = [name for name in unread if _module_of(name) not in running]
        if idle:
            logger.warning(f"config.json has no use for {len(idle)} tensors: {brief(idle)}")

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def _find(self, name: str) -> str | None:
        return find_name(name, self.homes)

    def stored(self, name: str) -> Tensor:
        """The tensor as the file has it."""
        found = self._find(name)
        if found is None:
            advice = self._advice_for_missing(name)
            raise ValueError(f"{self.source} lacks the tensor {name}; {advice}")
        shard, stored = self.homes[found]
        tensor = shard.read(stored)
        self.unread.discard(found)
        return tensor

    def _advice_for_missing(self, name: str) -> str:
        if self._find(name.removesuffix("weight") + "qweight"):
            return "it is quantised, so its config.json needs a quantization_config"
        for other in self.homes:
            if other.endswith(f".{name}"):
                return f"it has {other}, so save the model without its wrapper"
        return "is the checkpoint complete?"

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self.stored(name)
        if tensor.dtype not in FLOATS.values():
            raise ValueError(
                f"{name} in {self.source} is {tensor.dtype}, and must be bfloat16, float16 or "
                "float32. Quantised tensors need a quantization_config that describes them"
            )
        if tensor.shape != shape:
            raise ValueError(
                f"{name} in {self.source} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor.to(self.dtype or tensor.dtype)


def _module_of(name: str) -> str:
    """A tensor's whole layer, such as `layers.3`; or outside the layers, a module like `norm`."""
    name = re.sub(r"^(model\.)+", "", name)
    layer = re.match(r".*?\.\d+(?=\.)", name)
    return layer[0] if layer else name.partition(".")[0]
