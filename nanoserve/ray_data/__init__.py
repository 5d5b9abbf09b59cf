"""Batch jobs on Ray Data: one engine in each actor of a pool. docs/scaling.md has an example."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import nanoserve
from nanoserve.config import EngineConfig
from nanoserve.outputs import RequestOutput
from nanoserve.prompts import LoRARequest, TokenizedPrompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.support import checks

try:
    import pyarrow as pa
    from ray.data import ActorPoolStrategy, Dataset

    from nanoserve.ray_data.cluster import start_ray
except ImportError as error:
    raise ImportError("nanoserve.ray_data needs Ray: pip install 'nanoserve[ray]'") from error

__all__ = ["embed", "generate", "start_ray"]

_INPUTS = ("prompt", "prompt_token_ids", "messages")
_OUTPUTS = pa.schema(
    {
        "generated_text": pa.string(),
        "generated_token_ids": pa.list_(pa.int64()),
        "finish_reason": pa.string(),
        "error": pa.string(),
    }
)
_EMBEDDING_INPUTS = ("text", "prompt_token_ids")
_EMBEDDING_OUTPUTS = pa.schema({"embedding": pa.list_(pa.float32()), "error": pa.string()})


def generate(
    dataset: Dataset,
    model: str | os.PathLike[str],
    sampling_params: SamplingParams | None = None,
    *,
    actors: int = 1,
    batch_size: int = 256,
    actor_options: Mapping[str, Any] | None = None,
    lora_request: LoRARequest | None = None,
    **engine_options: Any,
) -> Dataset:
    """Add an answer or an error to each row of the dataset. Like all of Ray Data, it is lazy."""
    if not isinstance(sampling_params, SamplingParams | None):
        raise TypeError(
            f"sampling_params must be SamplingParams, not {checks.brief(sampling_params)}"
        )
    if "seed" in engine_options:
        raise ValueError("rows reach the actors in no fixed order; give the seed in SamplingParams")
    p = sampling_params
    if p and (p.n != 1 or p.logprobs is not None or p.prompt_logprobs is not None):
        raise ValueError("a row gets one completion and no log-probabilities; leave those out")
    options, pool = _settings(engine_options, lora_request, actors, batch_size, actor_options)
    arguments = model, sampling_params, lora_request, options
    return dataset.map_batches(_Actor, fn_constructor_args=arguments, **pool)


def embed(
    dataset: Dataset,
    model: str | os.PathLike[str],
    *,
    prompt_name: str | None = None,
    prompt: str | None = None,
    dimensions: int | None = None,
    truncate_prompt_tokens: int | None = None,
    actors: int = 1,
    batch_size: int = 256,
    actor_options: Mapping[str, Any] | None = None,
    lora_request: LoRARequest | None = None,
    **engine_options: Any,
) -> Dataset:
    """Add a vector or an error to each row of the dataset. It is lazy too."""
    keywords = {
        "prompt_name": prompt_name,
        "prompt": prompt,
        "dimensions": dimensions,
        "truncate_prompt_tokens": truncate_prompt_tokens,
        "lora_request": lora_request,
    }
    options, pool = _settings(engine_options, lora_request, actors, batch_size, actor_options)
    arguments = model, keywords, options
    return dataset.map_batches(_EmbeddingActor, fn_constructor_args=arguments, **pool)


def _settings(
    engine_options: dict[str, Any],
    lora_request: LoRARequest | None,
    actors: int,
    batch_size: int,
    actor_options: Mapping[str, Any] | None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of each actor's engine, and the keywords of `map_batches`. It also starts Ray."""
    config = EngineConfig.from_keywords(engine_options)
    if not isinstance(lora_request, LoRARequest | None):
        raise TypeError(f"lora_request must be a LoRARequest, not {checks.brief(lora_request)}")
    if lora_request:
        engine_options = {"enable_lora": True} | engine_options
    ranks = config.tensor_parallel_size
    threads = config.num_threads or 1
    on_gpu = config.device.startswith("cuda") or config.backend in ("triton", "flash", "flashinfer")
    resources = {"num_cpus": ranks * threads, "num_gpus": ranks * on_gpu, **(actor_options or {})}
    # An actor that has reserved no GPU may still see all of them, so tell it to use the CPU.
    placement = {
        "num_threads": threads,
        "device": config.device if resources["num_gpus"] else "cpu",
    }
    start_ray()  # or running the job could start Ray with its default settings
    return engine_options | placement, {
        "batch_format": "pyarrow",
        "batch_size": checks.integer("batch_size", batch_size, 1),
        "compute": ActorPoolStrategy(size=checks.integer("actors", actors, 1)),
        **resources,
    }


class _Actor:
    def __init__(
        self,
        model: str,
        params: SamplingParams | None,
        lora: LoRARequest | None,
        options: dict[str, Any],
    ) -> None:
        self.engine = nanoserve.Engine(model, **options)
        self.params = params
        # It is opened now, so that a bad adapter fails the whole job.
        self.adapter = self.engine.session.inputs.open_adapter(lora)

    def __call__(self, batch: pa.Table) -> pa.Table:
        results: list[dict[str, Any]] = [{} for _ in range(len(batch))]
        waiting = {}
        for row, result in zip(_rows(batch, _INPUTS, _OUTPUTS), results, strict=True):
            try:
                prompt = replace(self._prompt(row), adapter=self.adapter)
                waiting[self.engine.add_request(prompt, self.params)] = result
            except (TypeError, ValueError) as error:
                result["error"] = str(error).removeprefix("prompt 0: ")
        while self.engine.has_unfinished_requests():
            for out in self.engine.step().finished:
                waiting[out.request_id].update(_columns(out))
        return _with_results(batch, _OUTPUTS, results)

    def _prompt(self, row: dict[str, Any]) -> TokenizedPrompt:
        given = _only_input(row, _INPUTS)
        if "messages" not in given:
            return self.engine.session.inputs.prompts.tokenize(given, self.params)
        # Arrow gives every message the keys of all the others, with nulls.
        messages = [
            {k: v for k, v in message.items() if v is not None}
            if isinstance(message, dict)
            else message
            for message in checks.listed("messages", given["messages"])
        ]
        return self.engine.session.inputs.chats.tokenize(messages, self.params)


def _columns(out: RequestOutput) -> dict[str, Any]:
    """The new columns of a finished row. If the engine failed, only `error` is filled in."""
    if out.finish_reason == "error":
        return {"error": out.outputs[0].stop_reason}
    return {
        "generated_text": out.text,
        "generated_token_ids": out.token_ids,
        "finish_reason": out.finish_reason,
    }


class _EmbeddingActor:
    def __init__(self, model: str, keywords: dict[str, Any], options: dict[str, Any]) -> None:
        self.engine = nanoserve.Engine(model, **options)
        self.keywords = keywords
        # A model or a keyword that would fail every row fails the whole job instead.
        self.engine.session.inputs.pooling().embed([], **self.keywords)

    def __call__(self, batch: pa.Table) -> pa.Table:
        session = self.engine.session
        calls = session.inputs.pooling()
        rows = _rows(batch, _EMBEDDING_INPUTS, _EMBEDDING_OUTPUTS)
        results: list[dict[str, Any]] = [{} for _ in rows]
        waiting = []
        for row, result in zip(rows, results, strict=True):
            try:  # each row is a call of its own, since one bad text refuses a whole call
                call = calls.embed([_text_or_ids(row)], **self.keywords)
                waiting.append((call.start(0), result))
            except (TypeError, ValueError) as error:
                result["error"] = str(error).removeprefix("text 0: ")
        groups = [group for started, _ in waiting for group in started.groups]
        with session.queued(groups):
            session.wait_for(groups)
        for started, result in waiting:
            output = started.output()
            result.update(embedding=output.embedding, error=output.error)
        return _with_results(batch, _EMBEDDING_OUTPUTS, results)


def _text_or_ids(row: dict[str, Any]) -> str | list[Any]:
    given = _only_input(row, _EMBEDDING_INPUTS)
    if "text" in given:
        return checks.text("text", given["text"])
    return checks.listed("prompt_token_ids", given["prompt_token_ids"])


def _rows(batch: pa.Table, inputs: Sequence[str], outputs: pa.Schema) -> list[dict[str, Any]]:
    """Each row's values in the columns that can be inputs."""
    names = [name for name in inputs if name in batch.column_names]
    if not names:
        raise ValueError(f"the dataset needs a column named {' or '.join(inputs)}")
    if taken := set(outputs.names) & set(batch.column_names):
        raise ValueError(f"the dataset has a column {min(taken)!r} already; rename or drop it")
    rows: list[dict[str, Any]] = batch.select(names).to_pylist()
    return rows


def _only_input(row: dict[str, Any], inputs: Sequence[str]) -> dict[str, Any]:
    given = {name: value for name, value in row.items() if value is not None}
    if len(given) != 1:
        raise ValueError(f"a row needs exactly one of {', '.join(inputs)}")
    return given


def _with_results(batch: pa.Table, outputs: pa.Schema, results: list[dict[str, Any]]) -> pa.Table:
    for field in outputs:
        values = pa.array([result.get(field.name) for result in results], field.type)
        batch = batch.append_column(field, values)
    return batch
