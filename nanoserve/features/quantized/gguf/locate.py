"""Finds the files that a name such as `model.gguf` or `org/repo:Q4_K_M` stands for."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from nanoserve.loading.files import ModelFiles

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(
    r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*|B?F(?:16|32)|MXFP4\w*))(?=[-.]|$)", re.IGNORECASE
)
# llama.cpp takes a file with one of these in its name for a model's companion: a vision encoder,
# the statistics that guided the rounding, or a drafter.
_COMPANIONS = ("mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")


def locate(model: str, revision: str | None, cache: str | None) -> list[Path]:
    """The paths of all parts, in order. Those on the hub are downloaded."""
    path = Path(model).expanduser()
    if os.path.isfile(path) or (model.lower().endswith(".gguf") and ":" not in model[2:]):
        folder = path.parent
        name = path.name
    else:
        source, _, tag = model.rpartition(":")
        folder = Path(source).expanduser()
        if not folder.is_dir():
            return _download(source, tag, revision, cache)
        if (found := _choose(source, _files_in(folder), tag)) is None:
            raise _no_such_tag(source, _files_in(folder), tag)
        name = found
    if revision is not None:
        raise ValueError(f"revision is for hub models, and {model} is on this machine")
    parts = [folder / part for part in _parts(name)]
    for part in parts:
        if not part.is_file():
            whole = f", which is one of the {len(parts)} parts of {model}" if parts[1:] else ""
            whole = whole or "; a file on the hub is named like org/repo:Q4_K_M"
            raise FileNotFoundError(f"there is no file {part}{whole}")
    return parts


def _parts(name: str) -> list[str]:
    if (split := SPLIT.search(name)) is None or not int(split[2]):
        return [name]
    return [SPLIT.sub(f"-{i:05}-of-{split[2]}", name) for i in range(1, int(split[2]) + 1)]


def _files_in(folder: Path) -> list[str]:
    """Large models keep the parts of each type in a folder of their own."""
    return [p.relative_to(folder).as_posix() for p in (*folder.glob("*"), *folder.glob("*/*"))]


def _first_parts(files: Iterable[str]) -> list[str]:
    return sorted({_parts(name)[0] for name in files if name.lower().endswith(".gguf")})


def _stem(name: str) -> str:
    return PurePosixPath(SPLIT.sub("", name)).stem


def _tag_of(name: str) -> str:
    tags: list[str] = _TAG.findall(_stem(name))
    return tags[-1] if tags else _stem(name)


def _is_companion(name: str) -> bool:
    return "mmproj" in name.lower() or any(word in _stem(name) for word in _COMPANIONS)


def _models(files: Iterable[str]) -> list[str]:
    """The first part of each model."""
    names = _first_parts(files)
    if models := [name for name in names if not _is_companion(name)]:
        return models
    # With nothing for them to accompany, the word is a part of the model's name: `m-imatrix-Q4_0`.
    names = [name for name in names if "mmproj" not in name.lower()]
    return [name for name in names if not _stem(name).startswith(_COMPANIONS)]


def _is_called(name: str, wanted: str) -> bool:
    return wanted.lower() in (name.lower(), PurePosixPath(name).name.lower())


def _ends_with_own_tag(name: str, tag: str) -> bool:
    return _tag_of(name).lower() == tag.lower() and _stem(name).lower().endswith(tag.lower())


def _choose(source: str, files: list[str], tag: str) -> str | None:
    """The file with this name, or else the model whose name has the tag in the plainest way."""
    models = _models(files)
    at_end = re.compile(rf"[-._]{re.escape(tag)}$", re.IGNORECASE)
    anywhere = re.compile(rf"(^|[-._/]){re.escape(tag)}[-.]", re.IGNORECASE)
    found = (
        [name for name in _first_parts(files) if _is_called(name, tag)]
        or [name for name in models if _ends_with_own_tag(name, tag)]  # m-Q4_K_M
        or [name for name in models if at_end.search(_stem(name))]  # m-UD-Q4_K_M
        or [name for name in models if anywhere.search(SPLIT.sub("", name))]  # m-Q4_K_M-imat
    )
    if len(found) > 1:
        raise ValueError(
            f"{source} has several files for {tag}: {', '.join(found[:8])}. "
            f"Name one, as in {source}:{os.path.basename(found[0])}"
        )
    return found[0] if found else None


def _no_such_tag(source: str, files: Iterable[str], tag: str) -> FileNotFoundError:
    tags = ", ".join(sorted({_tag_of(name) for name in _models(files)})[:40]) or "none"
    return FileNotFoundError(f"{source} has no GGUF file for {tag}; it has {tags}")


def _download(repo: str, tag: str, revision: str | None, cache: str | None) -> list[Path]:
    """As with other models, a cached file is used as it is, unless a revision is named."""
    from nanoserve.loading import hub  # its library is slow to import, and a file needs none

    folder = hub.cached_folder(repo, revision, cache)
    cached = _files_in(folder) if folder else []
    name = _choose(repo, cached, tag)
    if name is None:
        listed = hub.list_files(repo, revision, f"a GGUF file for {tag}")
        if (name := _choose(repo, listed, tag)) is None:
            raise _no_such_tag(repo, listed, tag)
    elif not _is_called(name, tag) and (_is_companion(name) or not _ends_with_own_tag(name, tag)):
        # The repository may have a better match than the cache has.
        present = next(part for part in _parts(name) if part in cached)
        listed = list(hub.Snapshot(repo, revision, cache, present).filenames or cached)
        if (name := _choose(repo, listed, tag)) is None:
            raise _no_such_tag(repo, listed, tag)
    files = ModelFiles(repo, revision, cache, anchor=name)
    return [files.require(part) for part in _parts(name)]
