import random

from benchmarks.internals import worker_of  # noqa: F401 (for the tests)
from nanoserve import SamplingParams
from nanoserve.features.kv_policies.schedule import PolicySchedule


def greedy(max_tokens=8, **settings):
    return SamplingParams(
        **{"temperature": 0, "ignore_eos": True, **settings}, max_tokens=max_tokens
    )


def random_ids(count, seed=0, below=100):
    rng = random.Random(seed)
    return [rng.randrange(below) for _ in range(count)]


def run(engine, prompts, params):
    return engine.generate(prompts, params, use_tqdm=False)


def answer(output):
    """All of an output that must not depend on how it was computed."""
    return output.prompt_logprobs, output.outputs


def assert_idle(engine):
    assert not engine.has_unfinished_requests()
    assert engine.stats.kv_bytes_used == 0


def blocks_to_finish(engine, prompts, params):
    """The fewest of the pool's blocks in which each of these requests can finish alone."""
    requests = [group.requests[0] for group in engine.session.inputs.prompt_groups(prompts, params)]
    layout = engine.session.limits.layout
    plans = [(r, plan) for r in requests for plan in (layout, r.attachments.get(PolicySchedule))]
    return max(plan.blocks_to_run(request.max_length) for request, plan in plans if plan)


def evict_all(engine):
    """Empty an idle engine's pool, as other traffic would."""
    pool = engine.session.scheduler.blocks.pool
    for block in [pool.take() for _ in range(pool.num_free)]:
        pool.release(block)
