"""Finds a folder's safetensors files, and decides which file each tensor is read from."""

from pathlib import Path
from typing import Any

from nanoserve.loading.files import INDEX, WEIGHTS, ModelFiles
from nanoserve.loading.safetensors_file import SafetensorsFile
from nanoserve.support.checks import brief


def weight_files(files: ModelFiles) -> list[Path]:
    """The paths of all the shards, and of their index if there is one."""
    entry = _entry_file(files)
    names = {entry, *_read_index(files, entry).values()}
    return [files.require(name).absolute() for name in sorted(names)]


def locate_tensors(files: ModelFiles) -> dict[str, SafetensorsFile]:
    """Each tensor's file. The index decides, because an old shard may hold a stale copy."""
    entry = _entry_file(files)
    index = _read_index(files, entry)
    located: dict[str, SafetensorsFile] = {}
    stale: set[str] = set()
    for filename in sorted(set(index.values()) or [entry]):
        path = files.require(filename).absolute()
        shard = SafetensorsFile(path)
        for name in shard.tensors:
            if index.get(name, path.name) != path.name:
                stale.add(name)
                continue
            if name in located:
                raise ValueError(
                    f"{located[name].path.name} and {path.name} of {files.name} both hold "
                    f"{brief(name)}, and {entry} does not say which is meant"
                )
            located[name] = shard
    misplaced = stale - located.keys()
    if misplaced:
        name = min(misplaced)
        raise ValueError(
            f"{entry} of {files.name} says that {index[name]} holds {brief(name)}, but only "
            "another shard does; fetch the model again"
        )
    return located


def _entry_file(files: ModelFiles) -> str:
    """The name of the one file with all the weights, or of the index of several."""
    chosen = files.json("config.json").get("transformers_weights")
    if chosen:
        if not _is_filename(chosen) or not chosen.endswith((".safetensors", ".index.json")):
            raise ValueError(f"transformers_weights of {files.name} must name a safetensors file")
        return str(chosen)
    for name in (WEIGHTS, INDEX):
        if files.find(name):
            return name
    base = files.json("quantize_config.json").get("model_file_base_name")  # AutoGPTQ's own name
    for name in (f"{base}.safetensors", f"{base}.safetensors.index.json"):
        if base and _is_filename(name) and files.find(name):
            return name
    raise files.missing(
        WEIGHTS,
        f" or {INDEX}. Pickled weights (.bin, .pt, .pth) can run code and are never loaded: "
        "convert them to safetensors",
    )


def _read_index(files: ModelFiles, index: str) -> dict[str, str]:
    """Each tensor's file. Empty if `index` is a safetensors file itself."""
    if not index.endswith(".json"):
        return {}
    shard_of: Any = files.json(index).get("weight_map")
    is_filled = isinstance(shard_of, dict) and shard_of
    if not is_filled or not all(map(_is_filename, shard_of.values())):
        raise ValueError(f"{index} of {files.name} must map tensors to files in its own folder")
    return dict(shard_of)


def _is_filename(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name
