"""`nanoserve batch`: answers a file of requests with a file of results, resumably.

`batch_input.py` reads the requests, and `batch_output.py` knows which of them have results already.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout
from tqdm import tqdm

import nanoserve
from nanoserve.config import EngineConfig
from nanoserve.outputs import RequestOutput
from nanoserve.prompts import LoRARequest
from nanoserve.server import batch_input, batch_output
from nanoserve.server.adapters import ServedModels, check_names
from nanoserve.server.batch_model import ModelDigests
from nanoserve.server.errors import ApiError
from nanoserve.server.json_text import Json, json_pieces
from nanoserve.server.pooling import PoolingRequest, parse_pooling
from nanoserve.server.protocol import ApiRequest, parse_request, prepare
from nanoserve.server.replies import Reply
from nanoserve.server.template_defaults import MODELS_OWN, TemplateDefaults
from nanoserve.session.jobs import Job
from nanoserve.support.checks import brief
from nanoserve.support.log import logger

if TYPE_CHECKING:
    from nanoserve.engine import Engine


@dataclass(frozen=True, slots=True)
class _OpenLine:
    """A line that the engine is working on."""

    record: Json  # the ids of its result
    parts: list[Job]
    answer: Callable[[list[RequestOutput]], Json]  # makes its body, from each part's first output
    outputs: dict[Job, RequestOutput] = field(default_factory=dict)  # of the finished parts


def run_batch(
    source: Path,
    target: Path,
    model: str,
    options: dict[str, Any],
    lora_modules: Sequence[LoRARequest] = (),
    *,
    restart: bool = False,
    template: TemplateDefaults = MODELS_OWN,
) -> None:
    # The seed has a fixed default, so that a resumed run draws what a whole one would have.
    engine_options = {"seed": 0} | options
    config = EngineConfig.from_keywords(engine_options)
    check_names(model, lora_modules)
    _check_paths(source, target)
    with _lock(target):
        pending = batch_input.survey(source)  # for each line: does it lack a result?
        total = sum(pending)
        errors = batch_output.ErrorLog()
        origin = batch_output.describe_origin(source, model, options, template)
        resuming = batch_output.has_content(target) and not restart
        earlier = batch_output.read_earlier(target, origin, pending, errors) if resuming else None
        # Only an engine can tell whether the adapters are those of the earlier run.
        needed = any(pending) or lora_modules or (earlier and earlier.adapters)
        files = ModelDigests(model, config) if any(pending) else None
        digests = files.by_name if files else None
        if earlier and digests is not None:
            batch_output.check_model(target, earlier, digests)
        # The model loads first, so that a mistake in its name leaves an old output where it is.
        with nanoserve.Engine(model, **engine_options) if needed else nullcontext() as engine:
            if files:
                files.check_unchanged()
            if engine:
                template.check(engine)
            models = ServedModels(engine, model, lora_modules) if engine else None
            adapters = models.digests() if models else {}
            if earlier:
                batch_output.resume(target, earlier, adapters)
            else:
                batch_output.start(target, origin | {"model_files": digests}, adapters)
            if engine and models:
                lines = compress(batch_input.numbered_lines(source), pending)
                results = _results(engine, models, template, config, lines)
                _append(target, results, errors, done=total - sum(pending), total=total)
    logger.info(f"The output has all {total} results; {errors.count} of them are errors.")


def _check_paths(source: Path, target: Path) -> None:
    if not source.is_file():
        raise FileNotFoundError(f"{source} is not a file; a pipe would not do, as it is read twice")
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise ValueError(f"the output must be a file in a folder that exists, and {target} is not")
    if target.exists() and target.samefile(source):
        raise ValueError(f"{target} is the input; name another file as the output")


def _lock(target: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(f"{target}.lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another batch is writing {target}") from None


def _append(
    target: Path, results: Iterator[Json], errors: batch_output.ErrorLog, *, done: int, total: int
) -> None:
    with (
        target.open("a", encoding="utf-8", newline="") as file,
        tqdm(total=total, initial=done, unit="line", smoothing=0) as bar,
    ):
        for record in results:
            file.writelines(json_pieces(record))  # whole, it could take gigabytes
            file.write("\n")
            file.flush()
            errors.note(record)
            bar.update()


def _results(
    engine: "Engine",
    models: ServedModels,
    template: TemplateDefaults,
    config: EngineConfig,
    lines: Iterator[tuple[int, str]],
) -> Iterator[Json]:
    """Yield results as they finish. Lines are read only when the engine has room for them."""
    load = 0
    warned = False
    owners: dict[Job, _OpenLine] = {}  # by unfinished part
    while True:
        while load < 2 * config.max_num_seqs and (numbered := next(lines, None)):
            number, text = numbered
            record: Json = {"id": f"{batch_output.ID_PREFIX}{number}", "custom_id": str(number)}
            try:
                record["custom_id"], fields = batch_input.read_line(number, text)
                body, url = batch_input.read_body(fields)
                # Without adapters there is no choice to get wrong, so any name will do.
                model = models.choose(body.get("model")) if models.adapters else models.model
                if not warned and (warned := body.get("model", model) != model):
                    asked = f"Line {number} asks for the model {brief(body['model'])}"
                    logger.warning(f"{asked}. {model} answers every line; --model sets another.")
                adapter = models.adapters.get(model)
                limited = template.for_body(len(text))
                if url in (batch_input.TEXT, batch_input.CHAT):
                    chat = url == batch_input.CHAT
                    request = parse_request(
                        engine, body, chat=chat, adapter=adapter, template=limited
                    )
                    parts = _prepare_all(engine, _seeded_parts(request, f"{config.seed} {number}"))
                    line = _OpenLine(record, parts, Reply(engine, model, request).whole)
                else:
                    pooling = parse_pooling(
                        engine, url, body, model=model, adapter=adapter, template=limited
                    )
                    parts = [Job(part.groups, fails_as_one=False) for part in pooling.parts]
                    line = _OpenLine(record, parts, partial(_pooled, pooling))
            except ApiError as error:
                yield _error(record, error)
                continue
            for part in parts:
                engine.session.submit(part)
                owners[part] = line
                load += part.size
        if not owners:
            return
        for part, progress in engine.session.step_jobs(fair=False).items():
            if progress.outputs:
                line = owners.pop(part)
                load = load - part.size
                line.outputs[part] = progress.outputs[0]
                if len(line.outputs) == len(line.parts):
                    yield _result(line)


def _seeded_parts(request: ApiRequest, place: str) -> list[ApiRequest]:
    """A request for each prompt. Where no seed is given, each gets its own, derived from `place`.

    The engine's own seeds depend on the order of arrival, which a resumed run does not repeat.
    """
    parts = []
    for index, prompt in enumerate(request.prompts):
        params = request.params
        if params.seed is None:
            # The first prompt's seed depends on `place` alone, as resuming an older run requires.
            digest = hashlib.sha256((f"{place} {index}" if index else place).encode()).digest()
            params = replace(params, seed=int.from_bytes(digest[:8], "big"))
        boundaries = [request.boundaries[index]]
        parts.append(replace(request, prompts=[prompt], boundaries=boundaries, params=params))
    return parts


def _prepare_all(engine: "Engine", parts: list[ApiRequest]) -> list[Job]:
    """If one part is refused, the error has its number in the line."""
    prepared = []
    for index, part in enumerate(parts):
        try:
            prepared.append(prepare(engine, part))
        except ApiError as error:
            message = str(error).replace("prompt 0", f"prompt {index}", 1)
            raise ApiError(error.status, message, code=error.code) from None
    return prepared


def _pooled(request: PoolingRequest, _: list[RequestOutput]) -> Json:
    """Vectors and scores are kept by the request's parts, and not in the jobs' outputs."""
    for part in request.parts:
        request.reply.add(part)
    return request.reply.whole()


def _result(line: _OpenLine) -> Json:
    """The line's answer, or an error if the engine could not compute one of its choices."""
    try:
        body = line.answer([line.outputs[part] for part in line.parts])
    except ApiError as error:
        return _error(line.record, error)
    response = {"status_code": 200, "request_id": body["id"], "body": body}
    return {**line.record, "response": response, "error": None}


def _error(record: Json, error: ApiError) -> Json:
    cause = {"code": error.code or "invalid_request", "message": str(error)}
    return {**record, "response": None, "error": cause}
