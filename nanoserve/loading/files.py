"""A model's files, from a folder or the Hugging Face Hub. Each is fetched only when asked for.

A cached model must start offline, and must not give other answers because a file is missing. Both
hold when the cache knows which files the repository has (see hub.py). `ModelFiles._find_unknown`
decides for a cache that does not know.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from nanoserve.support.checks import brief
from nanoserve.support.log import logger

if TYPE_CHECKING:
    from nanoserve.loading.hub import Snapshot

MODULES = "modules.json"  # of sentence-transformers
ADAPTER_CONFIG = "adapter_config.json"
MERGE_FIRST = (
    "Save the adapter with peft's save_pretrained() to a folder of its own, or merge it into its "
    "base model with merge_and_unload()"
)
_NOT_WEIGHTS = {"adapter_model.*": MERGE_FIRST, "*.gguf": "To load a GGUF file, give its path"}
# For a file that is missing: what a folder may hold in its place, and the fix.
_INSTEAD = {
    "config.json": {**_NOT_WEIGHTS, "*/config.json": "Give the folder that holds that file"},
    "model.safetensors": {
        **_NOT_WEIGHTS,
        "*-of-*.safetensors": "Shards need their model.safetensors.index.json",
        "*.safetensors": "If that holds the whole model, rename it",
    },
}
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Nearly every model has these, so a cache that lacks one is probably incomplete.
_EXPECTED = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")
# Overlooking one of these changes no answer: whatever needs it is refused without it.
_REFUSED_IF_NEEDED = (
    *(WEIGHTS, INDEX, ADAPTER_CONFIG, MODULES),
    *("quant_config.json", "chat_template.json"),
)
_SAMPLES = 16  # pieces of a file that `sampled_hash` reads
_SAMPLE_BYTES = 4096


class ModelFiles:
    """The files of one version of a model, of an adapter or of a tokenizer."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        cache: str | None = None,
        anchor: str = "config.json",  # the file whose version all the others must have
    ) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise TypeError(f"model must be a hub id or a folder, not {brief(model)}")
        self.name = os.fspath(model)
        self.cache = cache
        self.folder = Path(os.path.expanduser(self.name))
        self._snapshot: Snapshot | None = None
        self._has_warned = False
        if isinstance(model, str) and not self.folder.exists():
            self._snapshot = _open_on_hub(model, revision, cache, anchor)
            self.folder = self._snapshot.folder
        elif not self.folder.is_dir():
            raise FileNotFoundError(f"{self.name} is not a folder; give the one with {anchor}")
        elif revision is not None:
            raise ValueError(f"revision is for hub models, and {self.name} is a folder")

    def find(self, filename: str) -> Path | None:
        """None if the model has no such file. An error if it has one that cannot be fetched."""
        path = self.folder / filename
        if path.is_file():
            return path
        snapshot = self._snapshot
        if snapshot is None:  # a local folder
            return None
        exists = snapshot.has(filename)  # True, False, or None for unknown
        if exists is False:
            return None
        if exists or snapshot.answers():
            return snapshot.download(filename)
        return self._find_unknown(filename, snapshot)

    def require(self, filename: str) -> Path:
        path = self.folder / filename
        if path.is_file():
            return path
        snapshot = self._snapshot
        if snapshot is None or snapshot.has(filename) is False:
            raise self.missing(filename)
        downloaded = snapshot.download(filename)
        if downloaded is None:
            raise self.missing(filename)
        return path

    def missing(self, filename: str, advice: str = "") -> FileNotFoundError:
        for pattern, fix in _INSTEAD.get(filename, {}).items():
            found = max(self.folder.glob(pattern), default=None)
            if found:
                advice = f", but it has {found.relative_to(self.folder)}. {fix}"
                break
        return FileNotFoundError(f"{self.name} has no {filename}{advice}")

    def text(self, filename: str) -> str | None:
        """The content of a file that we do not parse ourselves, such as a chat template."""
        path = self.find(filename)
        if path is None:
            return None
        data = path.read_bytes()
        try:
            return data.decode(json.detect_encoding(data))  # UTF-8, or as Windows tools save it
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text: {error}") from None

    def json(self, filename: str) -> dict[str, Any]:
        """The file's object; empty if there is no such file."""
        path = self.find(filename)
        if path is None:
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return content

    def _find_unknown(self, filename: str, snapshot: "Snapshot") -> Path | None:
        """`find`, when the cache does not know if the file exists, and the hub does not answer."""
        if self._is_optional(filename, snapshot):
            if not self._could_change_answers(filename, snapshot):
                return None
            if not snapshot.is_busy:  # a hub that is only busy is worth waiting for
                self._warn_of_doubt(filename)
                return None
        try:
            return snapshot.download(filename)
        except FileNotFoundError as error:
            if filename not in _EXPECTED:
                raise
            raise FileNotFoundError(
                f"{error}. If the model has no such file, give {self.folder} as the model"
            ) from error

    def _is_optional(self, filename: str, snapshot: "Snapshot") -> bool:
        """Whether the cached files make a complete model without this one."""
        if (self.folder / ADAPTER_CONFIG).is_file():
            return filename != _ADAPTER_WEIGHTS  # the base model has all the rest
        if filename == WEIGHTS:
            return (self.folder / INDEX).is_file()
        if filename == INDEX:
            return False
        if filename == MODULES and "bert" in str(self.json("config.json").get("model_type")):
            return snapshot.was_downloaded_whole  # an encoder would fall back on mean pooling
        return filename not in _EXPECTED or snapshot.was_downloaded_whole

    def _could_change_answers(self, filename: str, snapshot: "Snapshot") -> bool:
        """Whether the repository may have this file, and overlooking it could change an answer."""
        if filename in _REFUSED_IF_NEEDED or snapshot.was_downloaded_whole:
            return False
        if filename.startswith("additional_chat_templates/"):
            return not snapshot.was_loaded_before  # transformers fetches all of those
        if filename == "quantize_config.json":  # it can only add to a quantization_config
            return "quantization_config" in self.json("config.json")
        return True

    def _warn_of_doubt(self, filename: str) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        logger.warning(
            f"The cache does not say whether {self.name} has optional files such as {filename}, "
            "and the hub does not answer. Only the cached files are used. One start with a "
            "connection settles it."
        )


def _open_on_hub(repo: str, revision: str | None, cache: str | None, anchor: str) -> "Snapshot":
    from nanoserve.loading import hub  # its library is slow to import, and a folder needs none

    # An adapter has no config.json, and a cached one must not wait for the hub to say so.
    if anchor == "config.json":
        cached = hub.cached_folder(repo, revision, cache)
        if cached and (cached / ADAPTER_CONFIG).is_file() and not (cached / anchor).is_file():
            anchor = ADAPTER_CONFIG
    return hub.Snapshot(repo, revision, cache, anchor)


def file_version(path: Path) -> tuple[int, ...]:
    """A value that changes when the file is written or replaced. OSError if there is no file.

    `mv` and `cp -p` can keep the size and the time of modification. The first gives another inode,
    and the second another ctime, which no program can set back. Windows gives the time of creation
    as the ctime, so there only the size and the time of modification show a write in place.
    """
    facts = path.stat()
    return facts.st_size, facts.st_mtime_ns, facts.st_ino, facts.st_ctime_ns


def sampled_hash(path: Path) -> int:
    """A hash of the whole of a small file, or of evenly spaced pieces of a large one."""
    digest = xxhash.xxh3_64()
    size = path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.intdigest()


class _FileState(NamedTuple):
    """A file as it was at one moment."""

    version: tuple[int, ...]
    access: tuple[int, ...]  # its permissions, owners and number of hard links
    samples: int  # a hash of pieces from all over it

    @classmethod
    def of(cls, path: Path) -> "_FileState":
        version = file_version(path)
        facts = path.stat()
        access = (facts.st_mode, facts.st_uid, facts.st_gid, facts.st_nlink)
        return cls(version, access, sampled_hash(path))

    def differs_only_in_access(self, other: "_FileState") -> bool:
        """`chmod`, `chown` and `ln` change no content, but do change the ctime, `version[-1]`."""
        return (
            self.access != other.access
            and self.version[:-1] == other.version[:-1]
            and self.samples == other.samples  # `cp -p` may bring new permissions too
        )


class Unchanged:
    """Checks that files stay as they were. Weights are read piece by piece, and some much later."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._seen = {path: _FileState.of(path) for path in set(paths)}

    def check(self, path: Path) -> None:
        if not path.exists() or not self._is_same(path):
            raise ValueError(
                f"{path} has changed since the engine started to read it, so the weights that it "
                "held may be gone. Start a new engine once the file is complete. A running engine "
                "can also take a whole state_dict() through update_weights"
            )

    def _is_same(self, path: Path) -> bool:
        before = self._seen[path]
        if file_version(path) == before.version:
            return True
        now = _FileState.of(path)
        if not now.differs_only_in_access(before):
            return False
        self._seen[path] = now
        return True
