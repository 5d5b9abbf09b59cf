"""Tells what kind of checkpoint a model's name stands for, and where its tokenizer comes from."""

import os
import re
from collections.abc import Callable
from contextlib import suppress

from nanoserve.config import EngineConfig
from nanoserve.loading.checkpoint import Checkpoint
from nanoserve.loading.files import ADAPTER_CONFIG, INDEX, WEIGHTS, ModelFiles
from nanoserve.loading.tokenizer import load_tokenizer
from nanoserve.text.tokenizer import Tokenizer

_GGUF_NAME = re.compile(r"(\.gguf|..:[\w.-]+)$", re.IGNORECASE)  # a file, or org/repo:Q4_K_M
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")  # of early GPTQ and AWQ tools

ModelName = str | os.PathLike[str]
OpenCheckpoint = Callable[[ModelName, str | None, str | None], Checkpoint]  # revision, then cache


def is_gguf(model: object) -> bool:
    """By its name; or by its first bytes, since Ollama's files have no suffix."""
    path = os.path.expanduser(str(model))
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(4) == b"GGUF":
                return True
    return bool(_GGUF_NAME.search(path)) and not os.path.isdir(path)


def model_or_adapter_files(model: ModelName, revision: str | None, cache: str | None) -> ModelFiles:
    """On the hub, an adapter has no config.json."""
    try:
        return ModelFiles(model, revision, cache)
    except FileNotFoundError:
        with suppress(OSError):
            return ModelFiles(model, revision, cache, ADAPTER_CONFIG)
        raise


def is_adapter(files: ModelFiles) -> bool:
    return bool(files.find(ADAPTER_CONFIG)) and not (files.find(WEIGHTS) or files.find(INDEX))


def is_quantized(checkpoint: Checkpoint, files: ModelFiles) -> bool:
    levels = [checkpoint.config, checkpoint.config.get("text_config") or {}]
    says_so = any(level.get(key) for level in levels for key in _QUANTIZATION_KEYS)
    return says_so or any(files.find(name) for name in _QUANTIZATION_FILES)


def check_format(checkpoint: Checkpoint, asked: str) -> None:
    found = "gguf" if checkpoint.quantization == "gguf" else "safetensors"
    if asked not in ("auto", "dummy", found):
        raise ValueError(
            f"load_format={asked!r}, but {checkpoint.name} is in the format {found!r}. Leave it "
            "out, and name a GGUF file by its path, or like org/repo:Q4_K_M"
        )


def choose_tokenizer(
    checkpoint: Checkpoint, config: EngineConfig, open_checkpoint: OpenCheckpoint
) -> Tokenizer | None:
    """The model's own, unless the options name another or want none."""
    if config.skip_tokenizer_init:
        return None
    name = config.tokenizer or checkpoint.name
    revision = config.tokenizer_revision
    if name == checkpoint.name and not revision:
        return checkpoint.read_tokenizer()
    if _GGUF_NAME.search(name):
        return open_checkpoint(name, revision, config.download_dir).read_tokenizer()
    files = ModelFiles(name, revision, config.download_dir, "tokenizer.json")
    if files.folder.absolute() != checkpoint.path:
        files.require("tokenizer.json")
    return load_tokenizer(files)
