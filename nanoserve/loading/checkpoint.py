"""Where a model comes from: safetensors files, read one tensor at a time, or random values."""

import math
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nanoserve.loading.files import MERGE_FIRST, ModelFiles, Unchanged
from nanoserve.loading.tokenizer import load_tokenizer
from nanoserve.models.weights import Weights
from nanoserve.support.checks import brief
from nanoserve.support.log import logger
from nanoserve.text.tokenizer import Tokenizer

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

Rename = Callable[[str], str | None]  # a family's name for a stored tensor


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A model in any file format, described in transformers' terms."""

    name: str
    path: Path  # with which another process opens the same version
    config: dict[str, Any]  # as config.json holds it
    generation_config: dict[str, Any]
    read_tokenizer: Callable[[], Tokenizer | None]
    open_weights: Callable[[Rename], Weights]
    quantization: str | None = None  # its method, in vLLM's words
    bytes_per_weight: float | None = None  # if it is quantised
    adapter: ModelFiles | None = None  # if the user named an adapter, of which this is the base


def open_folder(files: ModelFiles) -> Checkpoint:
    files.require("config.json")
    return Checkpoint(
        name=files.name,
        path=files.folder.absolute(),
        config=files.json("config.json"),
        generation_config=files.json("generation_config.json"),
        read_tokenizer=partial(load_tokenizer, files),
        open_weights=partial(StoredWeights, files),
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
        generator = torch.Generator(self.device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
        bound = (3 / shape[-1]) ** 0.5
        values = torch.empty(shape, dtype=self.dtype or self.stored_dtype, device=self.device)
        values.uniform_(-bound, bound, generator=generator)
        return values + 1 if len(shape) == 1 and name.endswith("weight") else values


class StoredWeights(Weights):
    def __init__(self, files: ModelFiles, rename: Rename) -> None:
        self.source = files.name
        adapters = ("adapter_model.safetensors", "adapter_model.bin")
        if files.find("adapter_config.json") and any(map(files.find, adapters)):
            raise ValueError(f"{files.name} holds both a model and an adapter. {MERGE_FIRST}")
        sizes = dict.fromkeys(FLOATS, 0)
        self.homes: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        paths = [path.absolute() for path in _shards(files)]
        self._unchanged = Unchanged(paths)
        for path in paths:
            with opened_safetensors(path) as shard:
                for stored in shard.keys():  # noqa: SIM118 (it is no dict)
                    if ".lora_" in stored:
                        raise ValueError(f"{path} holds an adapter's {stored}. {MERGE_FIRST}")
                    header = shard.get_slice(stored)
                    if name := rename(stored):
                        self.homes[name] = path, stored
                    if header.get_dtype() in sizes:
                        sizes[header.get_dtype()] += math.prod(header.get_shape())
        self.stored_dtype = FLOATS[max(sizes, key=sizes.__getitem__)]
        self.unread = set(self.homes)

    def check_all_read(self) -> None:
        if self.unread:
            names = brief(sorted(self.unread))
            logger.warning(f"config.json has no use for {len(self.unread)} tensors: {names}")

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def _find(self, name: str) -> str | None:
        return find_name(name, self.homes)

    def stored(self, name: str) -> Tensor:
        """The tensor as the file has it."""
        if (found := self._find(name)) is None:
            similar = next((other for other in self.homes if other.endswith(f".{name}")), None)
            advice = f"it has {similar}, so save the model without its wrapper" if similar else None
            if self._find(name.removesuffix("weight") + "qweight"):
                advice = "it is quantised, so its config.json needs a quantization_config"
            raise ValueError(
                f"{self.source} lacks the tensor {name}; {advice or 'is the checkpoint complete?'}"
            )
        # Opened anew each time: the pages of a file that stays mapped would count as our memory.
        path, stored = self.homes[found]
        self._unchanged.check(path)
        with opened_safetensors(path) as shard:
            tensor: Tensor = shard.get_tensor(stored)
        self.unread.discard(found)
        return tensor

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


@contextmanager
def opened_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}); fetch it again") from None


def _shards(files: ModelFiles) -> list[Path]:
    single, index = "model.safetensors", "model.safetensors.index.json"
    if chosen := files.json("config.json").get("transformers_weights"):
        if not _is_filename(chosen) or not chosen.endswith((".safetensors", ".index.json")):
            raise ValueError(f"transformers_weights of {files.name} must name a safetensors file")
        return _listed(files, chosen) if chosen.endswith(".json") else [files.require(chosen)]
    if found := files.find(single):
        return [found]
    if files.find(index):
        return _listed(files, index)
    raise files.missing(
        single,
        f" or {index}. Pickled weights (.bin, .pt, .pth) can run code and are never loaded: "
        "convert them to safetensors",
    )


def _listed(files: ModelFiles, index: str) -> list[Path]:
    shard_of = files.json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(map(_is_filename, shard_of.values())):
        raise ValueError(f"{index} of {files.name} must map tensors to files in its own folder")
    return [files.require(name) for name in sorted(set(shard_of.values()))]


def _is_filename(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name
