"""The output of `nanoserve batch`, which is also the record of its progress.

Each result is one line, whose `id` holds the number of its input line. A `.resume` file beside it
records which input and settings the results came from. docs/batch.md describes both formats.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from nanoserve.server.errors import ApiError
from nanoserve.server.json_text import Json, present, read_object
from nanoserve.server.template_defaults import MODELS_OWN, TemplateDefaults
from nanoserve.support.log import logger
from nanoserve.support.terminal import harmless

RESUME_VERSION = 1
ID_PREFIX = "batch_req_"
POOLING_PREFIX = "pooling/"  # in `model_files`, before the files of sentence-transformers
_ADVICE = "To start afresh, add --restart, which keeps the old output under another name"


@dataclass(slots=True)
class ErrorLog:
    """Counts the results that are errors, and logs the cause of the first."""

    count: int = 0

    def note(self, record: Json) -> None:
        if record["error"] is None:
            return
        if not self.count:
            number = record["id"].removeprefix(ID_PREFIX)
            cause = record["error"]["message"]
            logger.warning(f"The first error is on line {number}: {harmless(cause)}")
        self.count += 1


@dataclass(frozen=True, slots=True)
class EarlierRun:
    adapters: Json  # the digest of each, by name
    model_files: Json  # likewise. A file may state none, and then they cannot be compared
    size: int  # of its whole lines, in bytes


def describe_origin(
    source: Path, model: str, options: dict[str, Any], template: TemplateDefaults = MODELS_OWN
) -> Json:
    """What the results depend on, beside adapters. A run can resume only if this is unchanged."""
    digest = hashlib.sha256()
    with source.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return {
        "version": RESUME_VERSION,
        "input_sha256": digest.hexdigest(),
        "model": _located(model),
        "options": options,
        # A file leaves out the keys that are None.
        "chat_template_sha256": _text_digest(template.template) if template.template else None,
        "chat_template_kwargs": template.variables or None,
    }


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _located(model: str) -> str:
    """A hub id as it is. A file, a folder, or the folder in `folder:Q4_K_M`, by its real path."""
    folder, _, tag = model.rpartition(":")
    if os.path.exists(model):
        return os.path.realpath(model)
    return f"{os.path.realpath(folder)}:{tag}" if os.path.isdir(folder) else model


def has_content(target: Path) -> bool:
    return target.exists() and target.stat().st_size > 0


def start(target: Path, origin: Json, adapters: Json) -> None:
    """Make an empty output. What the file held before is kept under another name."""
    if has_content(target):
        _set_aside(target)
    stated = present(origin | {"adapters": adapters or None}, "the origin")  # without its nulls
    with _resume_file(target).open("w", encoding="utf-8") as file:
        print(json.dumps(stated), file=file, flush=True)
        os.fsync(file.fileno())
    target.touch()


def read_earlier(target: Path, origin: Json, pending: bytearray, errors: ErrorLog) -> EarlierRun:
    """Mark the lines that have results as done in `pending`, and note their errors.

    This changes no file. It raises if the output has another origin, or is damaged.
    """
    note = _resume_file(target)
    try:
        stored = read_object(note.read_bytes(), note.name)
        adapters = present(stored.get("adapters", {}), f"adapters in {note.name}")
        model_files = present(stored.get("model_files") or {}, f"model_files in {note.name}")
    except (FileNotFoundError, ApiError) as error:
        raise ValueError(f"{target} exists, and cannot be resumed: {error}. {_ADVICE}") from None
    for key, value in origin.items():
        if stored.get(key) != value:
            change = f"{key} was {stored.get(key)}, and is now {value}"
            if key == "input_sha256":
                change = f"the input has changed ({change})"
            if key == "chat_template_sha256":
                change = f"--chat-template has changed ({change})"
            raise ValueError(f"{target} cannot be resumed: {change}. {_ADVICE}")
    kept = 0
    with target.open("rb") as results:
        for number, line in enumerate(results, 1):
            if not line.endswith(b"\n"):  # the process was killed while writing this line
                break
            try:
                record = json.loads(line)
                pending[int(record["id"].removeprefix(ID_PREFIX)) - 1] = False
                errors.note(record)
            except (ValueError, LookupError, TypeError, AttributeError):
                raise ValueError(f"{target} has no result on line {number}. {_ADVICE}") from None
            kept += len(line)
    return EarlierRun(adapters, model_files, kept)


def check_model(target: Path, earlier: EarlierRun, digests: Json) -> None:
    """Refuse to add another model's answers. A trainer may have saved over the folder."""
    if not earlier.model_files:
        return
    names = earlier.model_files.keys() | digests.keys()
    if not any(name.startswith(POOLING_PREFIX) for name in earlier.model_files):
        # An older version may have written the file, and those did not list them.
        names = {name for name in names if not name.startswith(POOLING_PREFIX)}
    for name in sorted(names):
        if earlier.model_files.get(name) != digests.get(name):
            raise ValueError(
                f"{target} cannot be resumed: the model has changed, in {harmless(name)}. {_ADVICE}"
            )


def resume(target: Path, earlier: EarlierRun, adapters: Json) -> None:
    """Make the output ready for more results, unless other adapters would give them."""
    for name in sorted(earlier.adapters.keys() | adapters.keys()):
        was = earlier.adapters.get(name)
        now = adapters.get(name)
        if was != now:
            which = f"the adapter {name!r}" if name else "the adapter given as --model"
            change = "has changed" if was and now else "is new" if now else "is no longer given"
            raise ValueError(f"{target} cannot be resumed: {which} {change}. {_ADVICE}")
    if target.stat().st_size > earlier.size:
        os.truncate(target, earlier.size)


def _resume_file(target: Path) -> Path:
    return Path(f"{target}.resume")


def _set_aside(target: Path) -> None:
    """The `.resume` file moves too, so the old run can still be finished under its new name."""
    names = (Path(f"{target}.old{number}") for number in count(1))
    old = next(name for name in names if not name.exists())
    target.rename(old)
    if _resume_file(target).exists():
        _resume_file(target).replace(_resume_file(old))
    logger.warning(f"Starting afresh. The old output is now {old}.")
