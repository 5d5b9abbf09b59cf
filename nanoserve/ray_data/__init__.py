"""Batch jobs on Ray Data: one engine in each actor of a pool. docs/scaling.md has an example."""

import os
from collections.abc import Mapping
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

__all__ = ["generate", "start_ray"]

_INPUTS = ("prompt", "prompt_token_ids", "messages")
_OUTPUTS = pa.schema(
    {
        "generated_text": pa.string(),
        "generated_token_ids": pa.list_(pa.int64()),
        "finish_reason": pa.string(),
        "error": pa.string(),
    }
)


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
    config = EngineConfig.from_keywords(engine_options)
    if not isinstance(sampling_params, SamplingParams | None):
        raise TypeError(
            f"sampling_params must be SamplingParams, not {checks.brief(sampling_params)}"
        )
    if not isinstance(lora_request, LoRARequest | None):
        raise TypeError(f"lora_request must be a LoRARequest, not {checks.brief(lora_request)}")
    if lora_request:
        engine_options.setdefault("enable_lora", True)
    if "seed" in engine_options:
        raise ValueError("rows reach the actors in no fixed order; give the seed in SamplingParams")
    p = sampling_params
    if p and (p.n != 1 or p.logprobs is not None or p.prompt_logprobs is not None):
        raise ValueError("a row gets one completion and no log-probabilities; leave those out")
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
    return dataset.map_batches(
        _Actor,
        fn_constructor_args=(model, sampling_params, lora_request, engine_options | placement),
        batch_format="pyarrow",
        batch_size=checks.integer("batch_size", batch_size, 1),
        compute=ActorPoolStrategy(size=checks.integer("actors", actors, 1)),
        **resources,
    )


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
        inputs = [name for name in _INPUTS if name in batch.column_names]
        if not inputs:
            raise ValueError(f"the dataset needs a column named {' or '.join(_INPUTS)}")
        if taken := set(_OUTPUTS.names) & set(batch.column_names):
            raise ValueError(f"the dataset has a column {min(taken)!r} already; rename or drop it")
        results: list[dict[str, Any]] = [{} for _ in range(len(batch))]
        waiting = {}
        for row, result in zip(batch.select(inputs).to_pylist(), results, strict=True):
            try:
                prompt = replace(self._prompt(row), adapter=self.adapter)
                waiting[self.engine.add_request(prompt, self.params)] = result
            except (TypeError, ValueError) as error:
                result["error"] = str(error).removeprefix("prompt 0: ")
        while self.engine.has_unfinished_requests():
            for out in self.engine.step().finished:
                waiting[out.request_id].update(_columns(out))
        for field in _OUTPUTS:
            values = pa.array([result.get(field.name) for result in results], field.type)
            batch = batch.append_column(field, values)
        return batch

    def _prompt(self, row: dict[str, Any]) -> TokenizedPrompt:
        given = {name: value for name, value in row.items() if value is not None}
        if len(given) != 1:
            raise ValueError(f"a row needs exactly one of {', '.join(_INPUTS)}")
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
