"""The last exercise's run: a real model answers on the learner's code, and is timed."""

import statistics
import time
import timeit
from typing import Any

import torch

from course import prediction
from course.check import Verdict
from course.compare import explain_error
from course.exercises import CourseError
from course.graft import Graft
from course.supervision import supervised
from nanoserve import CompletionOutput, SamplingParams, TokensPrompt
from nanoserve.builder import open_checkpoint
from nanoserve.engine import Engine
from nanoserve.families.registry import family_for
from nanoserve.step import common_length
from nanoserve.support.host import usable_cores

# The first repeats itself, so that drafts are made.
PROMPTS = ["One fish, two fish. One fish, two fish. One fish,", "The sky is blue because"]
NEAR_TIE = 1e-3  # of log-probabilities. Another order of sums may then choose another token
BATCH_SIZES = (1, 8)
CONTEXT = 8
TIMED_STEPS = 8
HISTORIES_OF_TIME = 60  # the run may take as long as so many of a grader's histories
PROBE_BYTES = 2**29  # far more than a processor's caches hold


def run(model: str, graft: Graft, seconds: float) -> Verdict:
    seconds *= HISTORIES_OF_TIME
    options = {"max_num_batched_tokens": 8, "num_speculative_tokens": 3}
    with _open(model, speculative_model="ngram", **options) as engine:
        ours = _answers(engine)
        engine.reset_prefix_cache()
        try:
            with graft.applied(), supervised(seconds, aloud=False):
                yours = _answers(engine)
        except Exception as error:
            raise CourseError("\n".join(explain_error(error, graft.folder))) from None
    for prompt, your_answer, our_answer in zip(PROMPTS, yours, ours, strict=True):
        print(f"\n{prompt!r} -> {your_answer.text!r}")
        if difference := _first_difference(your_answer, our_answer):
            return Verdict("failed", "the answer differs from ours", difference)

    with _open(model, speculative_model="none") as engine, graft.applied():
        _predict_and_measure(model, engine, seconds)
    return Verdict("passed", "the real model gives our answers on your code")


def _open(model: str, **options: Any) -> Engine:
    """In float32 throughout, so that no step spends time on converting weights."""
    options |= {"device": "cpu", "backend": "reference", "use_tqdm_on_load": False}
    options |= {"dtype": "float32", "kv_cache_dtype": "float32"}
    try:
        return Engine(model, block_size=4, num_blocks=64, max_model_len=128, **options)
    except (OSError, ValueError) as error:
        raise CourseError(f"The model could not be loaded: {error}") from None


def _answers(engine: Engine) -> list[CompletionOutput]:
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=2)
    return [output.outputs[0] for output in engine.generate(PROMPTS, params, use_tqdm=False)]


def _first_difference(yours: CompletionOutput, ours: CompletionOutput) -> str | None:
    if yours.token_ids == ours.token_ids:
        return None
    index = common_length(yours.token_ids, ours.token_ids)
    if ours.logprobs and index < len(ours.logprobs):
        scores = sorted(entry.logprob for entry in ours.logprobs[index].values())
        if scores[-1] - scores[-2] < NEAR_TIE:
            return None
    return f"Token {index} of the answer differs.\n  yours: {yours.text!r}\n  ours:  {ours.text!r}"


def _predict_and_measure(model: str, engine: Engine, seconds: float) -> None:
    config = family_for(model, open_checkpoint(model).config).config
    spec = config.layers[0]
    bandwidth = _bandwidth()
    print(f"\nThis machine reads {bandwidth / 1e9:.1f} GB of memory in a second.")
    print(f"The model has {config.active_parameters:,} parameters of 4 bytes.\n")
    print("            tokens a second\nrequests  predicted   measured   share")
    for requests in BATCH_SIZES:
        with supervised(seconds, aloud=False):
            predicted = prediction.tokens_per_second(
                bandwidth=bandwidth,
                parameters=config.active_parameters,
                bytes_per_number=4,
                layers=len(config.layers),
                kv_heads=spec.kv_heads,
                head_size=spec.head_size,
                requests=requests,
                context=CONTEXT + TIMED_STEPS // 2,
            )
            measured = requests / _seconds_per_decode(engine, requests)
        share = measured / predicted
        print(f"{requests:8} {predicted:10.1f} {measured:10.1f} {share:7.0%}", flush=True)
    print()


def _bandwidth() -> float:
    """Bytes a second, with the threads that the engine uses."""
    torch.set_num_threads(usable_cores())
    memory = torch.ones(PROBE_BYTES // 4)
    return PROBE_BYTES / min(timeit.repeat(memory.sum, number=1, repeat=5))


def _seconds_per_decode(engine: Engine, requests: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=1 + TIMED_STEPS, ignore_eos=True)
    for index in range(requests):
        engine.add_request(TokensPrompt(prompt_token_ids=[index] * CONTEXT), params)
    engine.step()  # the prefill
    times = []
    while engine.has_unfinished_requests():
        began = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - began)
    return statistics.median(times)
