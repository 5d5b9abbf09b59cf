"""The one kernel for all layers, against the separate kernels; and how it shares out its work."""

import numpy as np
import pytest

from nanoserve.backends.cpu import attention
from nanoserve.families.registry import FAMILIES
from nanoserve.support.host import usable_cores
from tests import checkpoints
from tests.helpers import answer, greedy, random_ids, run, runner_of

PROMPTS, PARAMS = [random_ids(300), [1], random_ids(20, 1)], greedy(4, logprobs=3)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)
def test_fused_layers_give_the_bits_of_separate_ones(make_engine, tmp_path, family):
    model = checkpoints.save_family(tmp_path, family, layers=3)
    fused, separate = make_engine(model, num_threads=usable_cores()), make_engine(model)
    assert bool(runner_of(fused).model.fused) == ("gemma" not in family.model_type)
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
        for name in ("ceil_div", "_cut_spans"):
            patch.setattr(attention, name, getattr(attention, name).py_func)
        plan = attention.plan.py_func(queries, cache, chunks, starts, lengths, 16)
    assert len(plan.spans) * 3 * plan.splits >= 48
