"""The one kernel for all layers, against the separate kernels; and how it shares out its work."""

import numpy as np
import pytest

from nanoserve.backends.cpu import attention, layers
from nanoserve.families.registry import FAMILIES
from nanoserve.support.host import usable_cores
from tests import checkpoints
from tests.helpers import answer, greedy, random_ids, run, runner_of

PROMPTS = [random_ids(300), [1], random_ids(20, 1)]
PARAMS = [greedy(4, logprobs=3), greedy(4, logprobs=3), greedy(4, prompt_logprobs=1)]


@pytest.mark.parametrize("cache", ["float32", "auto"])  # and with it, the arithmetic
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)
def test_fused_layers_give_the_bits_of_separate_ones(make_engine, tmp_path, family, cache):
    model = checkpoints.save_family(tmp_path, family, layers=6)
    fused = make_engine(model, kv_cache_dtype=cache, num_threads=usable_cores())
    separate = make_engine(model, kv_cache_dtype=cache)
    assert runner_of(fused).model.fused
    runner_of(separate).model.fused = None
    assert list(map(answer, run(fused, PROMPTS, PARAMS))) == list(
        map(answer, run(separate, PROMPTS, PARAMS))
    )


def test_work_cut_for_sixteen_cores_gives_the_same_bits_on_fewer(make_engine):
    """A stage waits for its jobs and not for threads, so they may as well run one after another."""
    many = make_engine(num_threads=usable_cores())
    model = runner_of(many).model
    model.fused.threads = model.head.threads = 16
    assert list(map(answer, run(many, PROMPTS, PARAMS))) == list(
        map(answer, run(make_engine(), PROMPTS, PARAMS))
    )


@pytest.mark.parametrize(("chunks", "size", "context"), [(1, 1, 4096), (32, 1, 200), (1, 512, 512)])
def test_attention_has_jobs_for_sixteen_cores(chunks, size, context):
    queries, cache = np.empty((chunks * size, 9, 64)), np.empty((1, 3, 2, 1024))
    starts, lengths = np.arange(chunks + 1) * size, np.full((1, chunks), context)
    with pytest.MonkeyPatch.context() as patch:  # as plain Python
        for name in ("ceil_div", "_cut_spans", "matrix"):
            patch.setattr(attention, name, getattr(attention, name).py_func)
        plan = attention.plan.py_func(queries, cache, chunks, starts, lengths, 16)
    assert len(plan.spans) * 3 * plan.splits >= 48


def test_the_last_layer_finishes_only_the_rows_that_are_read(make_engine, monkeypatch):
    engine, forward, finished = make_engine(max_num_batched_tokens=30), layers.forward, []

    def counting(first, table, step, *rest):
        finished.append(len(table) * len(step.x) * step.finishes)
        forward(first, table, step, *rest)

    monkeypatch.setattr(layers, "forward", counting)
    run(engine, random_ids(50), greedy(1))  # in two chunks, through two layers
    assert sum(finished) == 50 + 1
