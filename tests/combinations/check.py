"""Runs one case, and compares it with the plain run that has the same lossy settings."""

import math
import random
import tempfile
from contextlib import contextmanager
from functools import partial
from os.path import commonprefix

import pytest
import torch

from nanoserve import Engine, SamplingParams
from nanoserve.backends import reference
from nanoserve.families.registry import FAMILIES
from tests import checkpoints
from tests.combinations.cases import (
    FLASH,
    INTERPRETED,
    POLICIES,
    SAMPLING,
    SOME_WINDOWS,
    UNUSUAL,
    refusals,
)
from tests.gpu.device import triton_device
from tests.gpu.test_flash import install_stand_in
from tests.helpers import answer, assert_idle, blocks_to_finish, evict_all
from tests.lora import adapters
from tests.rounding import SharedRows, assert_rounded, float64_arithmetic
from tests.speculation.test_same_answer import Scripted

TOLERANCE = 1e-4  # of a log-probability, where a case need not match bit for bit
LOOP = [7, 7, 8, 8, 7]  # whichever of these follow, an n-gram matches


class Models:
    """Each family's tiny checkpoint, saved when it is first asked for."""

    def __init__(self, folder):
        self.folder = folder

    def get(self, name, layers=2):
        folder = self.folder / f"{name}-{layers}"
        if not folder.exists():
            family = next(family for family in FAMILIES if family.model_type == name)
            kinds = ["sliding_attention"] * (layers - 1) + ["full_attention"]
            changes = {
                "gemma3_text": {"layer_types": kinds},
                "qwen3": {"use_sliding_window": False, "layer_types": None},
                "smollm3": {"use_sliding_window": False},
                "qwen3_moe": {"use_sliding_window": False},
                **{name: {"sliding_window": None} for name in ("phi3", "mixtral", "ministral3")},
            }
            checkpoints.save_family(folder, family, layers)
            checkpoints.save_byte_tokenizer(folder)  # for grammars
            checkpoints.edit_json(folder / "config.json", **changes.get(name, {}))
        return folder

    def of(self, case):
        return self.get(case["family"], case.get("layers") or layers_for(case))

    def run(self, engine, case, prompts, params):
        """With adapters, the loop has one, and the prompt and its twin have another."""
        base, each = self.of(case), None
        if case["adapters"]:
            each = [adapters.random_for(base, seed=int(prompt == LOOP)) for prompt in prompts]
        if not case["priorities"]:
            return engine.generate(prompts, params, lora_request=each, use_tqdm=False)
        ids, finished = [], []
        for index, prompt in enumerate(prompts):  # the later ones outrank the first, which runs
            options = {"lora_request": each and each[index], "priority": int(index == 0)}
            ids.append(engine.add_request(prompt, params[index], **options))
            finished += engine.step().finished if index == 0 else []
        while engine.has_unfinished_requests():
            finished += engine.step().finished
        return sorted(finished, key=lambda output: ids.index(output.request_id))

    def pool(self, engine, case, prompts):
        """Numbers from the calls that sample nothing. They find the cache as `run` has left it."""
        if case["sampling"] != "pooled":
            return torch.empty(0)
        ids = joined(prompts[0])[:-2]
        adapter = adapters.random_for(self.of(case), seed=0) if case["adapters"] else None
        (choice,) = engine.choose(ids, ["a", "bc"], lora_request=adapter, use_tqdm=False)
        hidden = engine.hidden_states(ids, lora_request=adapter)
        return torch.cat([torch.tensor(list(choice.probabilities.values())), hidden.flatten()])


def joined(prompt):
    return [token for chunk in prompt["chunks"] for token in chunk]


def layers_for(case):
    """The fewest that leave the case its point. Blending is exact up to the second."""
    needs_two = case["family"] in SOME_WINDOWS | UNUSUAL or case["policy"] in (
        "tri_shape",
        "pyramidkv",
    )
    return 3 if case["policy"] == "blend" else 2 if needs_two or case["backend"] != "triton" else 1


def _normalize(x, norm, residual=None):
    return norm(x, residual)


def _activate(x, activation, *, gated):
    if gated:
        return reference._gated(activation, *x.chunk(2, 1))
    return reference._activate(activation, x)


@contextmanager
def libraries(backend):
    """Interpret only the kernels that a setting can reach, and each for one back end.

    Norms and activations see one row and no setting; tests/gpu runs them for every family.
    """
    with pytest.MonkeyPatch.context() as patch:
        if backend in INTERPRETED and triton_device() == "cpu":
            patch.setattr("nanoserve.backends.gpu.elementwise.normalize", _normalize)
            patch.setattr("nanoserve.backends.gpu.elementwise.activate", _activate)
        if backend in FLASH:
            from nanoserve.backends.gpu import backend as triton
            from nanoserve.backends.gpu import flash

            install_stand_in(patch, FLASH[backend])
            store = reference.PagedAttention.rotate_and_store
            patch.setattr(flash.Flash2Attention, "rotate_and_store", store)
            patch.setattr(flash.FlashBackend, "sample", reference.ReferenceBackend.sample)
            rows = triton.TritonLinear.rows  # int8 ones widen to the model's type only on a GPU
            patch.setattr(triton.TritonLinear, "rows", lambda *args: rows(*args).half())
        yield


@contextmanager
def same_rounding(backend):
    """Make the runs inside round alike, whatever their batches' shapes. See tests/rounding.py.

    The `cpu` back end promises that by itself. `flash` rounds every result to float16, so float64
    arithmetic is enough for it. The float32 back ends also share their queries, keys and values.
    """
    if backend == "cpu":
        yield
        return
    shared, store = SharedRows(), reference.PagedAttention.rotate_and_store

    def store_shared(attention, qkv, *rest):
        return store(attention, shared(qkv), *rest)

    def check_kernel_then_store_shared(attention, qkv, cos_sin, cache, slot_mapping):
        """Triton's kernel has last bits of its own, so the reference overwrites what it stored."""
        exact = torch.empty(cache.shape, dtype=torch.float32, device=cache.device)
        blocks, offsets = slot_mapping // cache.shape[2], slot_mapping % cache.shape[2]
        queries = kernel(attention, qkv, cos_sin, cache, slot_mapping)
        assert_rounded(queries, store(attention, qkv, cos_sin, exact, slot_mapping))
        assert_rounded(cache[blocks, :, offsets], exact[blocks, :, offsets])
        return store_shared(attention, qkv, cos_sin, cache, slot_mapping).contiguous()

    with float64_arithmetic(interpreter=backend in FLASH), pytest.MonkeyPatch.context() as patch:
        if backend == "triton":
            from nanoserve.backends.gpu.backend import TritonAttention

            kernel = TritonAttention.rotate_and_store
            patch.setattr(TritonAttention, "rotate_and_store", check_kernel_then_store_shared)
        if backend not in FLASH:
            patch.setattr(reference.PagedAttention, "rotate_and_store", store_shared)
        yield


def workload(case, rng):
    """A prompt that ends just short of a block's edge, a loop, and a twin of the first."""
    small, length, new = case["backend"] in INTERPRETED, 31, 18 if "kivi" in case["policy"] else 8
    if small:
        needs_a_block = case["cache"] or case["policy"] == "kivi" or case["budget"] == 17
        length, new = 19 if needs_a_block else 15, 3
    length, new = case.get("length", length), case.get("new", new)
    ids = [rng.randrange(100) for _ in range(length)]
    chunks = [ids[:-10], ids[-10:-2], ids[-2:]]
    prompts = [{"chunks": chunks}, LOOP, {"chunks": [*chunks[:2], [*ids[-2:-1], 100]]}]
    if "boundary" in case:
        prompts[2]["kv_boundary"] = min(case["boundary"], length)
    settings = SAMPLING[case["sampling"]] | {"max_tokens": new, "logprobs": 3, "n": case["n"]}
    settings["min_tokens"] = min(settings.get("min_tokens", 0), new)
    params = [SamplingParams(**settings, seed=rng.randrange(1000)) for _ in prompts]
    params[1].allowed_token_ids, params[1].structured_outputs = [7, 8], None
    params[1].logits_processors = None  # or it would take no drafts
    if case["proposer"] != "none":  # it outlasts the others, which leaves budget for its drafts
        params[1].max_tokens += 2 if small else 8 if case["budget"] > 5 else 40
    params[2].prompt_logprobs = None  # or it would not read the cache
    count = 3
    if small:
        params[0].n = params[2].n = 1
        count = 3 if case["cache"] else 2
    return prompts[:count], params[:count]


def build(models, case, backend=None, **options):
    """With the case's lossy settings."""
    backend = backend or case["backend"]
    device = triton_device() if backend in INTERPRETED else "cpu"
    policies = [POLICIES[name] for name in case["policy"].split("+") if name != "none"]
    return Engine(
        models.of(case),
        backend="flash" if backend in FLASH else backend,
        # The checkpoints are float32. The `cpu` back end multiplies integers unless an option says
        # float32, and its 16-bit cache then holds integers too, unless a policy reads it.
        dtype="float16" if case["backend"] in FLASH else "auto",
        kv_cache_dtype="auto" if (backend, case["kv"]) == ("cpu", "float16") else case["kv"],
        kv_policy=policies or None,
        quantization=None if case["weights"] == "plain" else case["weights"],
        enable_lora=case["adapters"],
        enforce_eager=True,
        scheduling_policy="priority" if case["priorities"] else "fcfs",
        **{"device": device, "num_blocks": 256, "num_threads": 1, "speculative_model": "none"}
        | options,
    )


def fewest_blocks(models, case, prompts, params):
    """The smallest pool in which each request can finish alone."""
    engine = build(models, case, "reference", block_size=case["block_size"])
    if case["sampling"] == "pooled":
        prompts, params = [*prompts, joined(prompts[0])], [*params, SamplingParams(max_tokens=0)]
    return -(
        -blocks_to_finish(engine, prompts, params) // len(engine.session.limits.layout.windows)
    )


def exact_options(models, case, plain, rng):
    """The settings that must not change the answer."""
    proposers = {
        "none": "none",
        "auto": "auto",
        "self": "self",
        "ngram": "ngram",
        "itself": models.of(case),
        "other": case["proposer"] == "other" and models.get("gemma2"),
        "scripted": Scripted(plain, lambda truth: [t ^ (rng.random() < 0.3) for t in truth]),
    }
    proposer = proposers[case["proposer"]]
    has_count = case["proposer"] not in ("none", "auto")
    return {
        "block_size": case["block_size"],
        "max_num_batched_tokens": case["budget"],
        "enable_prefix_caching": case["cache"],
        "kv_offloading_size": 0.1 if case["tier"] == "host" else None,
        "kv_cache_dir": tempfile.mkdtemp(dir=models.folder) if case["tier"] == "disk" else None,
        "async_scheduling": case["overlap"],
        "speculative_model": proposer,
        "num_speculative_tokens": case.get("drafts", 2) or None if has_count else None,
        "max_num_seqs": case.get("seqs"),
        "max_loras": case.get("slots"),
        "prefix_cache_eviction": case.get("eviction"),
        "num_threads": case.get("threads", 1),
    }


def watch(engine):
    """A set that gains the kinds of things that happen."""
    happened, take_events = set(), engine.session.scheduler.take_events

    def noting():
        events = take_events()
        for event in events:
            waits = event.kind == "waiting" and event.reason.startswith("it needs")
            happened.update([event.kind, "short of blocks"] if waits else [event.kind])
        happened.update(["overlapped"] if engine.session.core.in_flight else [])
        return events

    engine.session.scheduler.take_events = noting
    return happened


def gaps(outputs, plain):
    """Each position's largest difference in a log-probability, while the sequences are the same.

    It is infinite where the two report no token in common.
    """
    rows = []
    for ours, theirs in zip(outputs, plain, strict=True):
        rows += list(zip(ours.prompt_logprobs or [], theirs.prompt_logprobs or [], strict=True))[1:]
        for a, b in zip(ours.outputs, theirs.outputs, strict=True):
            same = len(commonprefix([a.token_ids, b.token_ids]))
            rows += zip(a.logprobs[: same + 1], b.logprobs, strict=False)
    for a, b in rows:
        differences = [abs(a[t].logprob - b[t].logprob) for t in a.keys() & b.keys()]
        assert not any(map(math.isnan, differences))
        yield max(differences, default=math.inf)


def distance(outputs, plain):
    return max(gaps(outputs, plain))


def tokens(outputs):
    return [(c.token_ids, c.finish_reason) for out in outputs for c in out.outputs]


def run_case(models, engine, case, prompts, params):
    """With a lower tier, the first prompt's twin can find its prefix only there."""
    run = partial(models.run, engine, case)
    if case.get("updated"):
        engine.update_weights({})
    if case["tier"] == "none":
        return run(prompts, params)
    first = run(prompts[:1], params[:1])
    evict_all(engine)
    if case["pool"] == "roomy":
        return first + run(prompts[1:], params[1:])
    *others, again = run([*prompts[1:], prompts[0]], [*params[1:], params[0]])  # a crowd
    return [again, *others]


def compute(models, case, seed):
    """The case's outputs, the plain run's, and what happened on the way."""
    rng = random.Random(seed)
    prompts, params = workload(case, rng)
    one_at_a_time = {"enable_prefix_caching": False, "max_num_seqs": 1}
    if case["backend"] == "triton":  # the reference is much quicker
        one_at_a_time |= {"backend": "reference", "device": triton_device()}
    with libraries(case["backend"]), same_rounding(case["backend"]):
        alone = build(models, case, **one_at_a_time)
        plain = models.run(alone, case, prompts, params)
        pooled = models.pool(alone, case, prompts)
        options = exact_options(models, case, plain, rng)
        if case["pool"] == "tight":
            fewest = fewest_blocks(models, case, prompts, params)
            options["num_blocks"] = fewest + case.get("spare", 0)
        with build(models, case, **options) as engine:
            happened, rounds = watch(engine), case.get("rounds", 1)
            outputs = [
                out
                for _ in range(rounds)
                for out in run_case(models, engine, case, prompts, params)
            ]
            tolerance = 0 if case["backend"] in ("cpu", *FLASH) else TOLERANCE
            also_pooled = models.pool(engine, case, prompts)
            torch.testing.assert_close(also_pooled, pooled, atol=tolerance, rtol=0)
            assert_idle(engine)
    return outputs, plain * rounds, happened


def check_refused(models, case, seed=0):
    rng = random.Random(seed)
    try:
        with libraries(case["backend"]):
            engine = build(models, case, **exact_options(models, case, [], rng))
            prompts, params = workload(case, rng)
            models.run(engine, case, prompts, params)
            models.pool(engine, case, prompts)
    except ValueError as refusal:
        assert any(words in str(refusal) for words in refusals(case)), refusal
    else:
        raise AssertionError(f"it was not refused with any of {refusals(case)}")


def check_same_answer(models, case, seed=0):
    """Returns what happened."""
    outputs, plain, happened = compute(models, case, seed)
    apart = distance(outputs, plain)
    assert apart < TOLERANCE, f"the answers differ by {apart}"
    assert tokens(outputs) == tokens(plain)
    if case["backend"] in ("cpu", *FLASH):
        assert list(map(answer, outputs)) == list(map(answer, plain)), "the answers' bits differ"
    return happened
