"""A model's files, from a folder or the Hugging Face Hub. Each is fetched only when asked for."""

import json
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from nanoserve.support.checks import brief
from nanoserve.support.log import logger

HUB_PATIENCE = 1  # seconds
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


class ModelFiles:
    """A cached model works offline. The hub is asked for news only of a named branch or tag."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        cache: str | None = None,
        anchor: str = "config.json",  # the file whose version all the others must have
    ) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise TypeError(f"model must be a hub id or a folder, not {brief(model)}")
        self.name, self.cache, self._anchor = os.fspath(model), cache, anchor
        self.folder = Path(os.path.expanduser(self.name))
        self._on_hub = isinstance(model, str) and not self.folder.exists()
        self._unreachable: set[str] = set()  # files that the hub could not be asked for
        self._downloaded = False  # whether the weights were in the cache from the start
        if self._on_hub:
            depth = anchor.count("/")  # of the anchor, in the repository
            if cached := self._cached_anchor(revision):
                self.folder = cached.parents[depth]
            if not cached or (revision not in (None, self.folder.name) and self._hub_answers):
                self.folder = self._download_anchor(revision).parents[depth]
            if cached and cached.parents[depth] == self.folder:
                self._downloaded = anchor != "config.json" or any(self.folder.glob("*.safetensors"))
        elif not self.folder.is_dir():
            raise FileNotFoundError(f"{self.name} is not a folder; give the one with {anchor}")
        elif revision is not None:
            raise ValueError(f"revision is for hub models, and {self.name} is a folder")

    def find(self, filename: str) -> Path | None:
        path = self.folder / filename
        if path.is_file():
            return path
        return self._download(filename) if self._on_hub else None

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.missing(filename)
        return path

    def missing(self, filename: str, advice: str = "") -> FileNotFoundError:
        if filename in self._unreachable:
            return FileNotFoundError(self._not_fetched(filename))
        for pattern, fix in _INSTEAD.get(filename, {}).items():
            if found := max(self.folder.glob(pattern), default=None):
                advice = f", but it has {found.relative_to(self.folder)}. {fix}"
                break
        return FileNotFoundError(f"{self.name} has no {filename}{advice}")

    def text(self, filename: str) -> str | None:
        path = self.find(filename)
        if path is None:
            if filename in self._unreachable and not self._downloaded:
                logger.warning(f"{self._not_fetched(filename)}; going on as if it had none.")
            return None
        data = path.read_bytes()
        try:
            return data.decode(json.detect_encoding(data))  # UTF-8, or as Windows tools save it
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text: {error}") from None

    def json(self, filename: str) -> dict[str, Any]:
        """The file's object; empty if there is no such file."""
        text = self.text(filename)
        try:
            content = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.folder / filename} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{self.folder / filename} must hold a JSON object")
        return content

    def _cached_anchor(self, revision: str | None) -> Path | None:
        import huggingface_hub as hub

        try:
            found = hub.try_to_load_from_cache(self.name, self._anchor, self.cache, revision)
        except ValueError:
            return None  # not a hub id; the download says so
        return Path(found) if isinstance(found, str) else None

    def _download_anchor(self, revision: str | None) -> Path:
        import huggingface_hub as hub
        from huggingface_hub import errors

        try:
            return Path(
                hub.hf_hub_download(
                    self.name, self._anchor, revision=revision, cache_dir=self.cache
                )
            )
        except errors.GatedRepoError as error:
            raise self._gated() from error
        except errors.HFValidationError:
            raise FileNotFoundError(f"{self.name!r} is neither a folder nor a hub id") from None
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{self.name} has no revision {revision!r}") from error
        except errors.RemoteEntryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} has no {self._anchor}. If it holds GGUF files, name one, as in "
                f"{self.name}:Q4_K_M"
            ) from error
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.name} is not a folder, is not in the cache, and could not be fetched from "
                "the hub. Check the name and the connection; for a private or gated model, log in "
                "with `hf auth login` or set HF_TOKEN"
            ) from error

    def _download(self, filename: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        commit = self.folder.name  # so that all files are of one version
        if hub.try_to_load_from_cache(self.name, filename, self.cache, commit) is not None:
            return None  # the cache remembers that the file does not exist
        if self._downloaded and not self._hub_answers:
            self._unreachable.add(filename)
            return None
        try:
            return Path(
                hub.hf_hub_download(self.name, filename, revision=commit, cache_dir=self.cache)
            )
        except errors.GatedRepoError as error:
            raise self._gated() from error
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            response = getattr(error.__cause__, "response", None)
            if response is None or response.status_code != 404:  # mirrors send a plain 404
                self._unreachable.add(filename)
            return None
        except Exception as error:  # of the HTTP library, or of the disk
            raise OSError(
                f"fetching {filename} of {self.name} failed: {error}. Try again"
            ) from error

    @cached_property
    def _hub_answers(self) -> bool:
        """One quick try. A cached model must not wait for files that it probably never had."""
        import huggingface_hub as hub

        url = hub.hf_hub_url(self.name, self._anchor, revision=self.folder.name)
        try:
            hub.get_hf_file_metadata(url, timeout=HUB_PATIENCE)
        except Exception:  # no network, no token, or any other error of the HTTP library
            return False
        return True

    def _not_fetched(self, filename: str) -> str:
        return f"{filename} of {self.name} is not in the cache, and the hub cannot be reached"

    def _gated(self) -> PermissionError:
        return PermissionError(
            f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
            "then log in with `hf auth login` or set HF_TOKEN"
        )


def file_version(path: Path) -> tuple[int, ...]:
    """A value that changes when the file is written or replaced. OSError if there is no file.

    `mv` and `cp -p` can keep the size and the time of modification. The first gives another inode,
    and the second another ctime, which no program can set back. Windows gives the time of creation
    as the ctime, so there only the size and the time of modification show a write in place.
    """
    facts = path.stat()
    return facts.st_size, facts.st_mtime_ns, facts.st_ino, facts.st_ctime_ns


class Unchanged:
    """Weights are read piece by piece, and again after an update, always from the same files."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._versions = {path: file_version(path) for path in set(paths)}

    def check(self, path: Path) -> None:
        if not path.exists() or file_version(path) != self._versions[path]:
            raise ValueError(
                f"{path} has changed since the engine started to read it, so the weights that it "
                "held are gone. Start a new engine once the file is complete. A running engine can "
                "also take a whole state_dict() through update_weights"
            )
