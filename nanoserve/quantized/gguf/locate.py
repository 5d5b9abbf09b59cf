"""Finds the files that a name such as `model.gguf` or `org/repo:Q4_K_M` stands for."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from nanoserve.loading.files import ModelFiles

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*|B?F(?:16|32)|MXFP4\w*))$", re.IGNORECASE)


def locate(model: str, revision: str | None, cache: str | None) -> list[Path]:
    """The paths of all parts, in order. Those on the hub are downloaded."""
    path = Path(model).expanduser()
    if os.path.isfile(path) or (model.lower().endswith(".gguf") and ":" not in model[2:]):
        folder, name = path.parent, path.name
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


def _models(files: Iterable[str]) -> dict[str, str]:
    """The first part of each model, and its tag. A `mmproj` file holds a vision encoder."""
    found = {}
    for name in sorted(files):
        if name.lower().endswith(".gguf") and "mmproj" not in name.lower():
            stem = PurePosixPath(SPLIT.sub("", name)).stem
            found[_parts(name)[0]] = tag[1] if (tag := _TAG.search(stem)) else stem
    return found


def _choose(source: str, files: Iterable[str], tag: str) -> str | None:
    """The file with this tag or name, or else one whose name ends with the tag."""
    models, wanted = _models(files), tag.lower()
    found = [
        name
        for name, own in models.items()
        if wanted in (own.lower(), name.lower(), os.path.basename(name).lower())
    ]
    found = found or [name for name, own in models.items() if own.lower().endswith(f"-{wanted}")]
    if len(found) > 1:
        raise ValueError(
            f"{source} has several files for {tag}: {', '.join(found[:8])}. "
            f"Name one, as in {source}:{os.path.basename(found[0])}"
        )
    return found[0] if found else None


def _no_such_tag(source: str, files: Iterable[str], tag: str) -> FileNotFoundError:
    tags = ", ".join(sorted(set(_models(files).values()))[:40]) or "none"
    return FileNotFoundError(f"{source} has no GGUF file for {tag}; it has {tags}")


def _download(repo: str, tag: str, revision: str | None, cache: str | None) -> list[Path]:
    """As with other models, a cached file is used as it is, unless a revision is named."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    name = None
    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        cached = hub.snapshot_download(
            repo, revision=revision, cache_dir=cache, local_files_only=True
        )
        listed = _files_in(Path(cached))
        name = _choose(repo, listed, tag)
    # A file whose tag only ends with this one may not be the hub's best match.
    if name is None or _models([name])[name].lower().endswith(f"-{tag.lower()}"):
        try:
            listed = hub.list_repo_files(repo, revision=revision)
        except Exception as error:  # of the hub, or of its HTTP library
            if name is None:
                raise FileNotFoundError(
                    f"{repo} is not a folder, has no {tag} in the cache, and could not be listed "
                    "on the hub. Check the name, the revision and the connection; for a private or "
                    "gated model, log in with `hf auth login` or set HF_TOKEN"
                ) from error
        if (name := _choose(repo, listed, tag)) is None:
            raise _no_such_tag(repo, listed, tag)
    files = ModelFiles(repo, revision, cache, anchor=name)
    return [files.require(part) for part in _parts(name)]
