"""Tells whether a batch's model is still the one that gave its first results.

A name does not tell: a trainer may save over a folder, and the hub may get a new version. Nor do
sizes and dates, which change when a folder is copied. So the files' contents are hashed.
"""

import json
from pathlib import Path

import xxhash

from nanoserve.config import EngineConfig
from nanoserve.loading.files import MODULES, ModelFiles, Unchanged
from nanoserve.server.batch_output import POOLING_PREFIX

# Beside the weights, these decide the answers. `.resume` files name them, so the list is fixed.
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
# With each module's config.json, these decide how hidden states become a vector or a score.
_POOLING_SETTINGS = (MODULES, "config_sentence_transformers.json", "sentence_bert_config.json")


class ModelDigests:
    """Make it before the engine starts, and call `check_unchanged` once it has."""

    def __init__(self, model: str, config: EngineConfig) -> None:
        self._paths = _model_files(model, config)
        self._unchanged = Unchanged(self._paths.values())
        self.by_name = {name: _digest(path) for name, path in self._paths.items()}

    def check_unchanged(self) -> None:
        for path in self._paths.values():
            self._unchanged.check(path)


def _model_files(model: str, config: EngineConfig) -> dict[str, Path]:
    from nanoserve.builder import open_checkpoint
    from nanoserve.loading.sources import is_gguf

    checkpoint = open_checkpoint(model, config.revision, config.download_dir)
    weights = [] if config.load_format == "dummy" else checkpoint.weight_files()
    paths = {path.name: path for path in weights}
    folders = {"": checkpoint.files, "adapter/": checkpoint.adapter}
    name = config.tokenizer or checkpoint.name
    if is_gguf(name) and name != checkpoint.name:
        other = open_checkpoint(name, config.tokenizer_revision, config.download_dir)
        paths["tokenizer/gguf"] = other.path
    elif name != checkpoint.name or config.tokenizer_revision:
        place = name, config.tokenizer_revision, config.download_dir
        folders["tokenizer/"] = ModelFiles(*place, anchor="tokenizer.json")
    for prefix, files in folders.items():
        if files is None:
            continue
        templates = files.folder.glob("additional_chat_templates/*.jinja")
        for setting in [*_SETTINGS, *(f"{path.parent.name}/{path.name}" for path in templates)]:
            if path := files.find(setting):
                paths[prefix + setting] = path
    if checkpoint.files:
        paths |= _pooling_files(checkpoint.files)
    return paths


def _pooling_files(files: ModelFiles) -> dict[str, Path]:
    """Opening the checkpoint has checked modules.json, and fetched the files that are read."""
    listed = files.text(MODULES)
    if listed is None:
        return {}
    folders = [module["path"] for module in json.loads(listed) if module.get("path")]
    names = [*_POOLING_SETTINGS, *(f"{folder}/config.json" for folder in folders)]
    paths = {POOLING_PREFIX + name: files.folder / name for name in names}
    return {name: path for name, path in paths.items() if path.is_file()}


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return digest.hexdigest()
