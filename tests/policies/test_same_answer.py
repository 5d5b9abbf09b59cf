"""Under a policy, the bits do not depend on how a request was served."""

from dataclasses import replace

import pytest

from nanoserve import SamplingParams
from nanoserve.support.host import usable_cores
from tests.helpers import answer, assert_idle, blocks_to_finish, random_ids, run
from tests.policies import cases
from tests.policies.cases import CHUNKS, IDS, POLICIES, options, short

pytestmark = pytest.mark.kernels

PARAMS = SamplingParams(seed=1, max_tokens=24, logprobs=2, ignore_eos=True)
PROMPTS = [
    {"chunks": CHUNKS},
    {"chunks": [CHUNKS[1], CHUNKS[0], CHUNKS[1], [7]]},
    {"prompt_token_ids": IDS, "kv_boundary": 48},
    [*IDS[:40], *random_ids(26, 9)],  # it leaves the first in the middle of a span
    [5],
    {"prompt_token_ids": [*IDS[:53], 8], "kv_boundary": 53},
    {"prompt_token_ids": [*IDS[:53], 9, 9], "kv_boundary": 53},  # it shares that one's context
]


def check(make_engine, model, policy):
    def engine(**others):
        return make_engine(model, **options(policy, **others))

    def same(engine):
        outputs = run(engine, PROMPTS, PARAMS)
        assert list(map(answer, outputs)) == alone
        assert_idle(engine)
        return engine.stats

    plain = engine(enable_prefix_caching=False, max_num_seqs=1)
    alone = list(map(answer, run(plain, PROMPTS, PARAMS)))

    warm = engine(block_size=32, num_threads=min(2, usable_cores()))
    assert same(warm).cached_tokens < same(warm).cached_tokens
    least = 35 if "minference" in policy else 5
    same(engine(max_num_batched_tokens=least, async_scheduling=True))
    stats = same(engine(speculative_model=model, num_speculative_tokens=3))
    assert 0 < stats.accepted_tokens <= stats.draft_tokens

    # The smallest pool in which each request can finish alone.
    blocks = blocks_to_finish(plain, PROMPTS, PARAMS)
    groups = len(plain.snapshot().windows)
    tight = engine(num_blocks=max(-(-blocks // groups), 112 // plain.snapshot().block_size))
    requeued = []

    def requeue_all_once(report, snapshot):
        """A request whose cache hardly grows is never preempted, but a failed step requeues it."""
        if not requeued and any(len(r.token_ids) == r.prompt_length + 20 for r in snapshot.running):
            requeued.append(tight.session.scheduler.roll_back())

    tight.session.watchers.append(requeue_all_once)
    same(tight)
    assert requeued


@pytest.mark.parametrize("policy", POLICIES, ids=short)
@pytest.mark.sampled("*+*", "fading")
def test_batch_cache_budget_overlap_drafts_and_preemption_change_nothing(make_engine, deep, policy):
    check(make_engine, deep, policy)


@pytest.mark.parametrize(
    "policy", [cases.ROLLING, cases.H2O, cases.INF_LLM, POLICIES[-2]], ids=short
)
def test_nor_do_they_with_window_layers(make_engine, mixed, policy):
    check(make_engine, mixed, policy)


def test_completions_of_one_prompt_equal_those_computed_apart(make_engine, deep):
    params, policy = replace(PARAMS, n=3), f"blend+{cases.SNAP}"
    shared, apart = (make_engine(deep, **options(policy, max_num_seqs=n)) for n in (3, 1))
    assert answer(run(shared, PROMPTS[0], params)[0]) == answer(run(apart, PROMPTS[0], params)[0])
