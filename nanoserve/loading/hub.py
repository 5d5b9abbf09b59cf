"""One version of a repository on the Hugging Face Hub, and what the cache knows about its files.

A commit never changes, so what the hub has said about it once stays true. The cache keeps three
kinds of answers: the files themselves, a record for each file that was asked for and does not
exist, and the list of all the commit's files. With that list, the hub is asked nothing more.
"""

import glob
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from tqdm.auto import tqdm

# Seconds to connect, and seconds to answer. A machine with no network gives up after the first,
# and a slow hub gets the second.
PATIENCE = (1, 5)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class Snapshot:
    """A cached version is used as it is. The hub is asked for news only of a named revision."""

    def __init__(self, repo: str, revision: str | None, cache: str | None, anchor: str) -> None:
        """`anchor` is the first file to fetch. All the others will be of the same commit."""
        self.repo = repo
        self._cache = cache
        self._anchor = anchor
        self._answers: bool | None = None  # whether the hub answers; None until it is tried
        self.is_busy = False  # the hub can be reached, but is slow or asks us to wait
        folder = cached_folder(repo, revision, cache)
        if folder is None or not (folder / anchor).is_file():
            folder = self._download_anchor(revision)
        is_branch_or_tag = revision not in (None, folder.name)
        if is_branch_or_tag and self._answers is None:  # it may have moved since it was cached
            self._ask(revision)
            if self._answers:
                folder = self._download_anchor(revision)
        self.folder = folder
        self._commit = folder.name

    def answers(self) -> bool:
        """Whether the hub serves this version. It gets one try, with no retries."""
        if self._answers is None:
            self._ask(self._commit)
        return bool(self._answers)

    def has(self, filename: str) -> bool | None:
        """Whether the repository has a file that is not cached, or None if that is not known."""
        if hub.try_to_load_from_cache(self.repo, filename, self._cache, self._commit) is not None:
            return False  # it is not cached, so this is the record that it does not exist
        if self.filenames is not None:
            return filename in self.filenames
        if self._note_of_404(filename).exists() and not self.answers():
            return False
        return None

    @cached_property
    def filenames(self) -> set[str] | None:
        """All the repository's files, or None if neither the cache nor the hub lists them."""
        listed = self._cached_list()
        if listed is not None or not self.answers():
            return listed
        try:
            # This is the call that saves the list in the cache. The anchor is there already.
            hub.snapshot_download(
                self.repo,
                revision=self._commit,
                cache_dir=self._cache,
                allow_patterns=glob.escape(self._anchor),
                tqdm_class=_NoBar,
            )
        except Exception:  # a mirror may serve files and no lists; each file is then asked for
            return None
        return self._cached_list()

    @property
    def was_downloaded_whole(self) -> bool:
        """Every repository has a .gitattributes, which only a download of all files fetches."""
        return (self.folder / ".gitattributes").is_file()

    @property
    def was_loaded_before(self) -> bool:
        """Only a program that looks for optional files leaves records of the absent ones."""
        return (self.folder.parents[1] / ".no_exist" / self._commit).is_dir()

    def download(self, filename: str) -> Path | None:
        """None only if the hub says that there is no such file."""
        try:
            path = hub.hf_hub_download(
                self.repo, filename, revision=self._commit, cache_dir=self._cache
            )
        except Exception as error:  # of the hub, the HTTP library or the disk
            is_gone = isinstance(
                error, errors.RevisionNotFoundError | errors.RepositoryNotFoundError
            )
            if _status(error) != 404 or is_gone:
                raise _explain(error, self.repo, self._commit, filename) from error
            note = self._note_of_404(filename)
            with suppress(OSError):  # the cache may be read-only
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
            return None
        return Path(path)

    def _note_of_404(self, filename: str) -> Path:
        """Our own record of a mirror's plain 404, which the library ignores. It is read offline."""
        return self.folder.parents[1] / ".nanoserve_404" / self._commit / filename

    def _download_anchor(self, revision: str | None) -> Path:
        try:
            path = hub.hf_hub_download(
                self.repo, self._anchor, revision=revision, cache_dir=self._cache
            )
        except errors.RemoteEntryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.repo} has no {self._anchor}. If it holds GGUF files, name one, as in "
                f"{self.repo}:Q4_K_M"
            ) from error
        except Exception as error:  # of the hub, the HTTP library or the disk
            raise _explain(error, self.repo, revision, self._anchor) from error
        self._answers = True
        return Path(path).parents[self._anchor.count("/")]

    def _ask(self, revision: str | None) -> None:
        """Try the hub once, and note whether it answers."""
        url = hub.hf_hub_url(self.repo, self._anchor, revision=revision)
        try:
            hub.get_hf_file_metadata(url, timeout=PATIENCE)  # type: ignore[arg-type]
            self._answers = True
        except Exception as error:  # no network, no token, or any other error of the HTTP library
            self._answers = False
            self.is_busy = _status(error) == 429 or type(error).__name__ == "ReadTimeout"

    def _cached_list(self) -> set[str] | None:
        try:
            files = hub.get_cached_repo_tree(
                self.repo, revision=self._commit, cache_dir=self._cache
            )
        except errors.CachedRepoTreeNotFoundError:
            return None
        return {file.path for file in files}


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


def cached_folder(repo: str, revision: str | None, cache: str | None) -> Path | None:
    """The cache's folder for this revision, however few of the files it holds."""
    try:
        folder = hub.snapshot_download(
            repo, revision=revision, cache_dir=cache, local_files_only=True
        )
    except errors.IncompleteSnapshotError as error:
        return Path(error.snapshot_path)
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None
    return Path(folder)


def list_files(repo: str, revision: str | None, wanted: str) -> list[str]:
    """The files that the revision has on the hub. An error says that `wanted` is not cached."""
    try:
        return hub.list_repo_files(repo, revision=revision)
    except Exception as error:  # of the hub, or of its HTTP library
        raise _explain(error, repo, revision, wanted) from error


def _explain(error: Exception, repo: str, revision: str | None, wanted: str) -> OSError:
    """The error to raise when `wanted` is not in the cache, and fetching it has failed."""
    status = _status(error)
    page = f"https://huggingface.co/{repo}"
    if isinstance(error, errors.HFValidationError):
        return FileNotFoundError(f"{repo!r} is neither a folder nor a hub id")
    if isinstance(error, errors.RevisionNotFoundError):
        return FileNotFoundError(f"{repo} has no revision {revision!r}")
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(
            f"{repo} is gated (HTTP {status}). Accept its terms at {page}, then {_LOG_IN}"
        )
    if status in (401, 403):
        refusal = (
            f"the hub refused {wanted} of {repo} (HTTP {status}). If the model is gated, accept "
            f"its terms at {page}. If it is gated or private, {_LOG_IN}, with a token that may "
            "read it"
        )
        if isinstance(error, errors.RepositoryNotFoundError):
            return FileNotFoundError(
                f"{refusal}. Check the name too: an unknown one gets the same answer"
            )
        return PermissionError(refusal)
    if status == 404:
        return FileNotFoundError(
            f"{repo} is not a folder, and the hub has no {wanted} for it (HTTP 404). Check the "
            f"name; for a private model, {_LOG_IN}"
        )
    cause = f"HTTP {status}" if status else str(error.__cause__ or error)
    if status or isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        return FileNotFoundError(
            f"{wanted} of {repo} is not in the cache, and the hub cannot be reached ({cause}). "
            "Check the name and the connection"
        )
    return OSError(f"fetching {wanted} of {repo} failed: {error}. Try again")


def _status(error: Exception) -> int | None:
    """The library wraps most HTTP errors in one that says only that the file is not cached."""
    for candidate in (error, error.__cause__):
        if isinstance(candidate, errors.HfHubHTTPError):
            return int(candidate.response.status_code)
    return None
