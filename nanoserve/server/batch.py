"""`nanoserve batch`: reads a file of requests and writes a file of results, resumably.

The output file is also the record of progress: each result is one line, whose `id` holds the number
of its input line. A second file beside it records which input and settings the results came from.
docs/batch.md describes both formats.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout
from tqdm import tqdm

import nanoserve
from nanoserve.config import EngineConfig
from nanoserve.server.protocol import (
    MAX_BODY,
    ApiError,
    ApiRequest,
    parse_request,
    present,
    read_object,
)
from nanoserve.server.replies import Json, Reply
from nanoserve.server.tracker import RequestTracker
from nanoserve.support.checks import brief
from nanoserve.support.log import logger

if TYPE_CHECKING:
    from nanoserve.engine import Engine

RESUME_VERSION = 1
_ID = "batch_req_"
_URLS = ("/v1/completions", "/v1/chat/completions")


def run_batch(source: Path, target: Path, model: str, options: dict[str, Any]) -> None:
    config = EngineConfig.from_keywords(options)
    if not source.is_file():
        raise FileNotFoundError(f"{source} is not a file; a pipe would not do, as it is read twice")
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise ValueError(f"the output must be a file in a folder that exists, and {target} is not")
    try:
        lock = FileLock(f"{target}.lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another batch is writing {target}") from None
    with lock:
        pending = bytearray(map(bool, _lines(source)))  # for each line: does it lack a result?
        total, origin = sum(pending), _origin(source, model, options)
        errors = _resume(target, origin, pending)
        if any(pending):
            lines = compress(enumerate(_lines(source), 1), pending)
            with (
                nanoserve.Engine(model, **options) as engine,
                target.open("ab") as file,
                tqdm(total=total, initial=total - sum(pending), unit="line", smoothing=0) as bar,
            ):
                for record in _results(engine, model, config, lines):
                    file.write(json.dumps(record).encode() + b"\n")
                    file.flush()
                    errors += record["error"] is not None
                    bar.update()
    logger.info(f"The output has all {total} results; {errors} of them are errors.")


def _lines(source: Path) -> Iterator[str]:
    """The file's lines, stripped, and cut just past the limit so that none can fill the memory."""
    with source.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))  # UTF-8, or as Windows tools save it
    with source.open(encoding=encoding, errors="surrogateescape") as file:
        while line := (rest := file.readline(MAX_BODY + 1)):
            while rest and not rest.endswith("\n"):
                rest = file.readline(MAX_BODY)
            too_long = len(line.removesuffix("\n")) > MAX_BODY
            yield line if too_long else line.removeprefix("\ufeff").strip()


def _origin(source: Path, model: str, options: dict[str, Any]) -> Json:
    """What the results depend on. A run can resume only if this is unchanged."""
    digest = hashlib.sha256()
    with source.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return {
        "version": RESUME_VERSION,
        "input_sha256": digest.hexdigest(),
        "model": os.path.realpath(model) if os.path.isdir(model) else model,
        "options": options,
    }


def _resume(target: Path, origin: Json, pending: bytearray) -> int:
    """Mark the lines that have results as done in `pending`, and return how many are errors.

    If the output cannot be resumed, this raises and changes no file.
    """
    note, advice = Path(f"{target}.resume"), "To start afresh, delete it or name another output"
    if not target.exists() or target.stat().st_size == 0:
        with note.open("w", encoding="utf-8") as file:
            print(json.dumps(origin), file=file, flush=True)
            os.fsync(file.fileno())
        target.touch()
        return 0
    try:
        stored = read_object(note.read_bytes(), note.name)
    except (FileNotFoundError, ApiError) as error:
        raise ValueError(f"{target} exists, and cannot be resumed: {error}. {advice}") from None
    for key, value in origin.items():
        if stored.get(key) != value:
            change = f"{key} was {stored.get(key)}, and is now {value}"
            raise ValueError(f"{target} cannot be resumed: {change}. {advice}")
    errors = kept = 0
    with target.open("r+b") as results:
        for number, line in enumerate(results, 1):
            if not line.endswith(b"\n"):  # the process was killed while writing this line
                results.truncate(kept)
                break
            try:
                record = json.loads(line)
                pending[int(record["id"].removeprefix(_ID)) - 1] = False
                errors += record["error"] is not None
            except (ValueError, LookupError, TypeError, AttributeError):
                raise ValueError(f"{target} has no result on line {number}. {advice}") from None
            kept += len(line)
    return errors


def _results(
    engine: "Engine", model: str, config: EngineConfig, lines: Iterator[tuple[int, str]]
) -> Iterator[Json]:
    """Yield results as they finish. Lines are read only when the engine has room for them."""
    tracker, records, load, warned = RequestTracker(engine), dict[ApiRequest, Json](), 0, False
    while True:
        while load < 2 * config.max_num_seqs and (numbered := next(lines, None)):
            number, text = numbered
            record: Json = {"id": f"{_ID}{number}", "custom_id": str(number)}
            try:
                line = _read_line(text)
                record["custom_id"] = str(line.pop("custom_id", number))
                body, chat = _read_body(line)
                if not warned and (warned := body.get("model", model) != model):
                    asked = f"Line {number} asks for the model {brief(body['model'])}"
                    logger.warning(f"{asked}. {model} answers every line; --model sets another.")
                request = _seeded(parse_request(engine, body, chat=chat), f"{config.seed} {number}")
                tracker.add(request)
                records[request], load = record, load + request.size
            except ApiError as error:
                cause = {"code": error.code or "invalid_request", "message": str(error)}
                yield {**record, "response": None, "error": cause}
        if not records:
            return
        for request, progress in tracker.step().items():
            if progress.outputs:
                body, load = (
                    Reply(engine, model, request).whole(progress.outputs),
                    load - request.size,
                )
                response = {"status_code": 200, "request_id": body["id"], "body": body}
                yield {**records.pop(request), "response": response, "error": None}


def _read_line(text: str) -> Json:
    if len(text) > MAX_BODY:
        raise ApiError(413, f"the line is over the limit of {MAX_BODY:,} characters")
    try:
        line = read_object(text.encode(), "the line")
    except UnicodeEncodeError as error:
        raise ApiError(400, f"the line is not UTF-8 text, at character {error.start}") from None
    if type(line.get("custom_id", "")) not in (str, int):
        raise ApiError(400, f"custom_id must be a string, not {brief(line['custom_id'])}")
    return line


def _read_body(line: Json) -> tuple[Json, bool]:
    """The line's request body, and whether it is a chat request."""
    body = present(line["body"], "body") if "body" in line else line
    if "body" in line and (extra := line.keys() - {"method", "url", "body"}):
        raise ApiError(400, f"the field {brief(min(extra))} does not belong beside body")
    url = line.get("url", _URLS["messages" in body])
    if url not in _URLS or line.get("method", "POST") != "POST":
        raise ApiError(400, f"method must be POST, and url {' or '.join(_URLS)}")
    return body, url == _URLS[1]


def _seeded(request: ApiRequest, place: str) -> ApiRequest:
    """Give a request that has no seed one that is derived from `place`.

    The engine's own seeds depend on the order of arrival, which a resumed run does not repeat.
    """
    if request.params.seed is not None:
        return request
    seed = int.from_bytes(hashlib.sha256(place.encode()).digest()[:8], "big")
    return replace(request, params=replace(request.params, seed=seed))
