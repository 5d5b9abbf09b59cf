"""Caching, budgets and preemption through the public API, on a tiny model with blocks of 4."""

import pytest

from nanoserve import SamplingParams
from tests.helpers import answer, assert_idle, greedy, random_ids, run

PARAMS = greedy(logprobs=1)


@pytest.fixture
def reference(make_engine):
    engine = make_engine(enable_prefix_caching=False)
    return lambda prompt, params=PARAMS: answer(run(engine, [prompt], params)[0])


def reports(engine):
    result = []
    while engine.has_unfinished_requests():
        result.append(engine.step())
    return result


@pytest.mark.parametrize(("length", "hit"), [(4, 0), (7, 4), (8, 4), (9, 8)])
def test_a_repeated_prompt_hits_short_of_its_end(make_engine, reference, length, hit):
    engine, prompt = make_engine(), list(range(1, length + 1))
    outputs = [run(engine, prompt, PARAMS)[0] for _ in range(2)]
    assert [out.num_cached_tokens for out in outputs] == [0, hit]
    assert [answer(out) for out in outputs] == [reference(prompt)] * 2


def test_equal_tokens_under_another_parent_are_another_block(make_engine, reference):
    engine, prompt = make_engine(), [4, 3, 2, 1, 9, 9, 9, 9, 5]
    run(engine, [[1, 2, 3, 4, 9, 9, 9, 9, 5], [4, 3, 2, 1, 7, 7, 7, 7, 5]], PARAMS)
    (out,) = run(engine, prompt, PARAMS)
    assert (out.num_cached_tokens, answer(out)) == (4, reference(prompt))


def test_an_overwritten_block_is_not_hit(make_engine, reference):
    engine, params = make_engine(num_blocks=3), greedy(1, logprobs=1)
    for length in (9, 11, 9):
        (again,) = run(engine, random_ids(length, seed=length), params)
        assert (
            len(engine.session.scheduler.blocks.pool.index) == 2
        )  # its full blocks, and none that they replaced
    assert (again.num_cached_tokens, answer(again)) == (0, reference(random_ids(9, seed=9), params))


def test_generated_blocks_are_cached_too(make_engine, reference):
    engine = make_engine()
    follow_up = [1, 2, 3, *run(engine, [1, 2, 3], greedy(10))[0].token_ids, 50]
    (out,) = run(engine, follow_up, PARAMS)
    assert (out.num_cached_tokens, answer(out)) == (12, reference(follow_up))


def test_a_cached_prompt_is_still_scored_in_full(make_engine):
    engine = make_engine(block_size=32)
    first, second = (run(engine, random_ids(33), greedy(0, prompt_logprobs=1))[0] for _ in range(2))
    assert len(first.prompt_logprobs) == 33 and answer(first) == answer(second)
    assert (first.token_ids, first.finish_reason) == ([], "length")
    assert run(engine, random_ids(33), PARAMS)[0].num_cached_tokens == 32


@pytest.mark.parametrize("budget", [100, 8192])
def test_a_cold_batch_computes_a_shared_prefix_once(make_engine, reference, budget):
    engine, params = make_engine(max_num_batched_tokens=budget), greedy(1, logprobs=1)
    prompts = [[*random_ids(592), 100 + i, 1] for i in range(50)]
    for prompt in prompts:
        engine.add_request(prompt, params)
    steps = reports(engine)
    assert sum(report.plan.num_tokens for report in steps) == 592 + 50 * 2
    assert answer(steps[-1].finished[-1]) == reference(prompts[-1], params)


def test_salts_and_resets_keep_prefixes_apart(make_engine):
    engine = make_engine()

    def hit(**salt):
        return run(engine, {"prompt_token_ids": random_ids(9), **salt}, PARAMS)[0].num_cached_tokens

    assert [hit(), hit(cache_salt="a"), hit(cache_salt="b"), hit(cache_salt="a"), hit()] == [
        0,
        0,
        0,
        8,
        8,
    ]
    engine.reset_prefix_cache()
    assert [hit(), hit()] == [0, 8]


@pytest.mark.parametrize("temperature", [0, 1])
def test_preemption_changes_no_output(make_engine, reference, temperature):
    engine = make_engine(num_blocks=6)
    params = greedy(12, temperature=temperature, seed=7, logprobs=1)
    prompts = [random_ids(8, seed) for seed in (1, 2)]
    outputs = run(engine, prompts, params)
    assert [out.metrics.preemptions for out in outputs] == [0, 1]
    assert [answer(out) for out in outputs] == [reference(prompt, params) for prompt in prompts]
    assert (engine.stats.prompt_tokens, engine.stats.generated_tokens) == (16, 24)
    assert_idle(engine)


def test_a_resumed_request_hits_the_blocks_that_it_left(make_engine):
    engine = make_engine(num_blocks=6)
    for seed in (1, 2):
        engine.add_request(random_ids(8, seed), greedy(12))
    kinds = [e.kind for report in reports(engine) for e in report.events if e.request_id == "1"]
    assert kinds.index("preempted") < kinds.index("cache_hit")


def test_prefill_never_stalls_a_decoding_request(make_engine):
    engine = make_engine(max_num_batched_tokens=8)
    decoding = engine.add_request([1], greedy(20))
    for step in range(20):
        engine.add_request(random_ids(32, seed=step), greedy(1))
        report = engine.step()
        assert report.plan.num_tokens <= 8 and len(report.plan.chunks) >= 2
        assert [len(d.token_ids) for d in report.deltas if d.request_id == decoding] == [1]


def test_a_request_that_can_never_fit_is_refused_and_one_that_outgrows_the_pool_ends(make_engine):
    engine = make_engine(num_blocks=2)
    with pytest.raises(ValueError, match="too long: 9 tokens"):
        engine.add_request(random_ids(9))
    for length in (2, 6):
        (out,) = run(engine, random_ids(length), greedy(10))
        assert (len(out.token_ids), out.finish_reason) == (8 - length, "length")
    assert engine.stats.preemptions == 0


def test_events_say_what_happened_and_why(make_engine):
    engine = make_engine(num_blocks=6, max_num_batched_tokens=12)
    for prompt in (random_ids(8, 1), random_ids(8, 2), random_ids(8, 2)):
        engine.add_request(prompt, greedy(12))
    events = [event for report in reports(engine) for event in report.events]
    kinds = {"admitted", "chunked", "waiting", "cache_hit", "preempted", "evicted", "finished"}
    assert {event.kind for event in events} == kinds
    chunked = next(event for event in events if event.kind == "chunked")
    assert (chunked.request_id, chunked.reason) == ("1", "4 of 8 tokens fit the token budget")


def test_completions_of_one_prompt_share_it_and_differ(make_engine):
    engine, params = make_engine(), SamplingParams(n=3, seed=1, max_tokens=6, ignore_eos=True)
    engine.add_request(random_ids(17), params)
    steps = reports(engine)
    assert steps[0].plan.num_tokens == 17 + 1 + 1
    (out,) = steps[-1].finished
    assert [completion.index for completion in out.outputs] == [0, 1, 2]
    assert len({tuple(completion.token_ids) for completion in out.outputs}) == 3
    params.n = 1
    assert run(engine, random_ids(17), params)[0].token_ids == out.token_ids


class NewestFirst:
    def __init__(self):
        self.candidates = []

    def add(self, block):
        self.candidates.append(block.id)

    def remove(self, block_id):
        self.candidates.remove(block_id)

    def evict(self):
        return self.candidates.pop()


def hits(engine, *seeds):
    return [run(engine, random_ids(5, seed), greedy(1))[0].num_cached_tokens for seed in seeds]


def test_a_users_eviction_order_is_obeyed(make_engine):
    assert hits(make_engine(num_blocks=3), 1, 2, 3, 1) == [0, 0, 0, 0]
    assert hits(make_engine(num_blocks=3, prefix_cache_eviction=NewestFirst()), 1, 2, 3, 1) == [
        0,
        0,
        0,
        4,
    ]


@pytest.mark.parametrize(
    ("method", "fault"), [("add", None), ("remove", None), ("evict", lambda: -1)]
)
def test_a_faulty_eviction_order_is_reported_and_leaks_nothing(make_engine, caplog, method, fault):
    order = NewestFirst()
    engine = make_engine(num_blocks=3, prefix_cache_eviction=order)
    setattr(order, method, fault)
    assert hits(engine, 1, 1, 2, 3, 3, 1) == [0, 4, 0, 0, 4, 0]
    assert caplog.text.count("LRU is used from now on") == 1
    assert_idle(engine)
