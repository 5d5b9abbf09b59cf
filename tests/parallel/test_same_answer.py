"""Several ranks answer as one does.

A process takes seconds to start, so most of these run their gloo ranks as threads.
"""

import subprocess
import threading
from contextlib import suppress
from dataclasses import replace
from io import BytesIO

import pytest

from nanoserve import SamplingParams
from nanoserve.families.registry import FAMILIES
from nanoserve.features.parallel import feature
from nanoserve.features.parallel.ranks import Ranks
from tests import checkpoints
from tests.helpers import answer, assert_idle, evict_all, greedy, random_ids, run, worker_of
from tests.policies import cases

SEEDED = SamplingParams(seed=3, max_tokens=12, ignore_eos=True, logprobs=2, frequency_penalty=1)
PROMPTS = [random_ids(17), [*random_ids(17)[:13], 7], random_ids(9, 1)]
PARAMS = [greedy(12, logprobs=2, prompt_logprobs=1), SEEDED, replace(SEEDED, n=2, top_p=0.9)]


class ThreadAsWorker(BytesIO):
    def __init__(self, command, **_):
        self.stdin, self.numbers = self, map(int, command[-3:])

    def write(self, startup_args):
        def work():
            with suppress(SystemExit):
                feature.work(*self.numbers, startup_args)

        self.thread = threading.Thread(target=work, daemon=True)
        self.thread.start()

    def poll(self):
        return None if self.thread.is_alive() else 1

    def kill(self):
        """It ends by itself, when rank 0 disconnects."""

    wait = poll


@pytest.fixture
def in_threads(make_engine, monkeypatch):
    """The CPU kernels run for one thread at a time, so these use the reference back end."""
    monkeypatch.setattr(subprocess, "Popen", ThreadAsWorker)
    # A thread cannot be killed, so it would report the end as an error, to a store that is gone.
    monkeypatch.setattr(Ranks, "report", lambda ranks, error: print(repr(error)))
    monkeypatch.setattr(feature.logger, "setLevel", lambda _: None)
    monkeypatch.setattr(feature, "FAMILIES", [])
    return lambda *model, **options: make_engine(*model, backend="reference", **options)


def assert_close(sharded, single, prompts=PROMPTS, params=PARAMS):
    for ours, theirs in zip(
        run(sharded, prompts, params), run(single, prompts, params), strict=True
    ):
        assert ours.num_cached_tokens == theirs.num_cached_tokens
        assert [c.token_ids for c in ours.outputs] == [c.token_ids for c in theirs.outputs]
        rows = [out.logprobs + (out.prompt_logprobs or [])[1:] for out in (ours, theirs)]
        for row, expected in zip(*rows, strict=True):
            assert row.keys() == expected.keys()
            assert all(abs(row[token].logprob - expected[token].logprob) < 1e-4 for token in row)
    if (
        sharded.session.limits.layout == single.session.limits.layout
    ):  # else a state takes other blocks
        assert sharded.stats == single.stats
    assert_idle(sharded)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)
@pytest.mark.sampled("llama", "gpt2", "bloom", "gemma4_text", "gpt_oss", "qwen3_5_moe_text")
def test_every_family_with_chunks_hits_overlap_and_preemption(
    make_engine, in_threads, tmp_path, family
):
    model = checkpoints.save_family(tmp_path, family, layers=2)
    options = {"max_num_batched_tokens": 7, "num_blocks": 9, "async_scheduling": True}
    with in_threads(model, tensor_parallel_size=2, **options) as sharded:
        assert_close(sharded, make_engine(model, **options))
        assert sharded.stats.preemptions and sharded.stats.cached_tokens


@pytest.mark.processes
def test_a_draft_model_and_policies_in_real_processes_with_the_same_bits_in_any_batch(
    make_engine, tiny
):
    policy = f"{cases.MINFERENCE}+{cases.PYRAMID}+{cases.QUEST}"
    options = {"kv_policy": policy, "speculative_model": tiny, "num_speculative_tokens": 2}
    with make_engine(tensor_parallel_size=2, **options) as sharded:
        assert_close(sharded, make_engine(**options), [cases.IDS] * 2, SEEDED)
        assert 0 < sharded.stats.accepted_tokens < sharded.stats.draft_tokens
        together = answer(run(sharded, [*PROMPTS, cases.IDS], SEEDED)[-1])
        sharded.reset_prefix_cache()
        assert answer(run(sharded, cases.IDS, SEEDED)[0]) == together


def test_int8_weights_whose_groups_stay_whole(in_threads, tmp_path):
    model = checkpoints.save(tmp_path, intermediate_size=128)
    with in_threads(model, tensor_parallel_size=2, quantization="int8") as sharded:
        assert_close(sharded, in_threads(model, quantization="int8"))


def test_more_ranks_than_kv_heads(make_engine, in_threads):
    with in_threads(tensor_parallel_size=4) as sharded:
        assert_close(sharded, make_engine())


def test_a_rank_holds_half_and_a_cold_batch_computes_its_prefix_once(in_threads):
    def held(engine):
        model = worker_of(engine).model
        parts = [model.embedding, model.head]
        parts += [
            part
            for x in model.layers
            for part in (x.attention.qkv, x.attention.out, x.mlp.gate_up, x.mlp.down)
        ]
        weights = sum(getattr(part, "part", part).layer.weight.numel() for part in parts)
        return weights, engine.session.limits.block_bytes

    single = in_threads()
    with in_threads(tensor_parallel_size=2) as sharded:
        assert held(sharded) == pytest.approx([size / 2 for size in held(single)], rel=0.01)
        run(sharded, [[*random_ids(592), i] for i in range(50)], greedy(1))
        assert sharded.stats.cached_tokens == 49 * 592


def test_all_ranks_get_their_blocks_back_from_host_and_disk(in_threads, tmp_path):
    prompt, params = random_ids(21), greedy(4, logprobs=2)
    options = {"kv_cache_dir": tmp_path, "kv_offloading_size": 0.01, "num_blocks": 16}
    with in_threads(tensor_parallel_size=2, **options) as sharded:
        run(sharded, prompt, params)
        expected = answer(run(sharded, prompt, params)[0])
        evict_all(sharded)
        run(sharded, random_ids(60, 1), greedy(1))
        assert answer(run(sharded, prompt, params)[0]) == expected
        assert sharded.stats.host_hit_tokens == 20
    with in_threads(tensor_parallel_size=2, **options) as sharded:
        assert answer(run(sharded, prompt, params)[0]) == expected
        assert sharded.stats.disk_hit_tokens == 20
    assert run(in_threads(**options), prompt, params)[0].num_cached_tokens == 0


def test_int4_rounds_the_same_weights_on_any_number_of_ranks(make_engine, in_threads, tmp_path):
    model = checkpoints.save(tmp_path, hidden_size=128, intermediate_size=384)
    with in_threads(model, tensor_parallel_size=2, quantization="int4") as sharded:
        assert_close(sharded, make_engine(model, quantization="int4"))
