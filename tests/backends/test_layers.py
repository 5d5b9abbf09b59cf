"""The one kernel for all layers, against the separate kernels; and how it shares out its work."""

import numpy as np
import pytest
import torch

from nanoserve.backends.cpu import attention, layers
from nanoserve.backends.cpu.segments import score_rule
from nanoserve.families.registry import FAMILIES
from nanoserve.model.config import AttentionSpec
from nanoserve.support.host import usable_cores
from tests import checkpoints
from tests.helpers import answer, greedy, random_ids, run, worker_of

pytestmark = pytest.mark.kernels

PROMPTS = [random_ids(300), [1], random_ids(20, 1)]
FUSED = [family for family in FAMILIES if not family.model_type.startswith(("gemma4", "qwen3_5"))]
PARAMS = [greedy(4, logprobs=3), greedy(4, logprobs=3), greedy(4, prompt_logprobs=1)]


@pytest.mark.parametrize("cache", ["float32", "auto"])  # and with it, the arithmetic
@pytest.mark.parametrize("family", FUSED, ids=lambda family: family.model_type)
def test_fused_layers_give_the_bits_of_separate_ones(make_engine, tmp_path, family, cache):
    model = checkpoints.save_family(tmp_path, family, layers=6)
    fused = make_engine(model, kv_cache_dtype=cache, num_threads=usable_cores())
    separate = make_engine(model, kv_cache_dtype=cache)
    assert worker_of(fused).model.fused
    worker_of(separate).model.fused = None
    assert list(map(answer, run(fused, PROMPTS, PARAMS))) == list(
        map(answer, run(separate, PROMPTS, PARAMS))
    )


def test_work_cut_for_sixteen_cores_gives_the_same_bits_on_fewer(make_engine):
    """A stage waits for its jobs and not for threads, so they may as well run one after another."""
    many = make_engine(num_threads=usable_cores())
    model = worker_of(many).model
    model.fused.threads = model.head.threads = 16
    assert list(map(answer, run(many, PROMPTS, PARAMS))) == list(
        map(answer, run(make_engine(), PROMPTS, PARAMS))
    )


def plan_for(tables, size, context, threads):
    """For a model with three KV heads, and a chunk of this size for each table."""
    queries, cache = np.empty((len(tables) * size, 9, 64)), np.empty((1, 3, 2, 1024))
    starts, lengths = np.arange(len(tables) + 1) * size, np.full((1, len(tables)), context)
    rule = score_rule(AttentionSpec(9, 3, 64, scale=1, block_size=16))
    with pytest.MonkeyPatch.context() as patch:  # as plain Python
        for name in ("ceil_div", "_cut_spans", "_read_together", "matrix"):
            patch.setattr(attention, name, getattr(attention, name).py_func)
        return attention.plan.py_func(queries, cache, tables, starts, lengths, threads, rule)


@pytest.mark.parametrize(
    ("chunks", "size", "context", "shared_blocks"),
    [(1, 1, 4096, 0), (32, 1, 200, 0), (1, 512, 512, 0), (32, 1, 600, 37)],
)
def test_attention_has_jobs_for_sixteen_cores(chunks, size, context, shared_blocks):
    tables = np.arange(chunks * 256).reshape(chunks, 256)
    tables[:, :shared_blocks] = tables[0, :shared_blocks]
    plan = plan_for(tables, size, context, 16)
    assert len(plan.spans) * 3 * plan.splits >= 48


def test_requests_with_a_common_prefix_are_one_span():
    tables = np.arange(9 * 40).reshape(9, 40)
    tables[2:7, :16] = tables[2, :16]
    tables[7, :15] = tables[2, :15]  # a block short of a segment
    spans = plan_for(tables, 1, 600, 2).spans
    assert spans.tolist() == [[8, 9], [7, 8], [2, 7], [1, 2], [0, 1]]


@pytest.mark.parametrize("cache", ["float32", "auto"])
@pytest.mark.parametrize("window", [None, 300, 40])
def test_reading_a_prefix_together_changes_no_bit(make_engine, tmp_path, window, cache):
    settings = {"sliding_window": window, "max_position_embeddings": 900}
    model = checkpoints.save(tmp_path, "mistral", **settings)
    prefix, cuts = random_ids(800), [(530, 3), (520, 250), (260, 1), (255, 0), (800, 9), (512, 20)]
    prompts = [prefix[:shared] + random_ids(own, own + 1) for shared, own in cuts]
    options, params = {"kv_cache_dtype": cache, "num_blocks": 1000}, greedy(5, logprobs=2)
    apart = make_engine(model, enable_prefix_caching=False, **options)
    expected = list(map(answer, run(apart, prompts, params)))
    for threads, budget in [(1, 2000), (usable_cores(), 100)]:
        engine = make_engine(model, num_threads=threads, max_num_batched_tokens=budget, **options)
        assert list(map(answer, run(engine, prompts, params))) == expected


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_decoder_returns_only_rows_that_it_has_finished(make_engine, backend):
    engine, prompt = make_engine(backend=backend), random_ids(9)
    every_row = engine.hidden_states(prompt)
    model = worker_of(engine).model
    forward, returned = model.forward, []
    model.forward = lambda *arguments: returned.append(forward(*arguments)) or returned[-1]
    engine.reset_prefix_cache()
    run(engine, prompt, greedy(1))
    torch.testing.assert_close(model.norm(torch.cat(returned)), every_row[-1:])


def test_the_last_layer_finishes_only_the_rows_that_are_read(make_engine, monkeypatch):
    engine, forward, finished = make_engine(max_num_batched_tokens=30), layers.forward, []

    def counting(first, table, step, *rest):
        finished.append(len(table) * len(step.x) * step.finishes)
        forward(first, table, step, *rest)

    monkeypatch.setattr(layers, "forward", counting)
    run(engine, random_ids(50), greedy(1))  # in two chunks, through two layers
    assert sum(finished) == 50 + 1
