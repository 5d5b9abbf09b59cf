"""Retrievers keep most of their KV in host memory, within the budget that the host tier has."""

import pytest

from tests.helpers import answer, assert_idle, evict_all, greedy, random_ids, run
from tests.policies import cases
from tests.policies.cases import short

LONG = random_ids(400)
RETRIEVERS = [cases.INDEX, cases.INF_LLM, cases.SHADOW]


def kept_on_host(engine):
    """The bytes of the tensors that the runner really holds."""
    contexts = engine.session.scheduler.blocks._memory.kept.values()
    archives = (own for c in contexts for own in c.values() if isinstance(own, list))
    return sum(tensor.untyped_storage().nbytes() for own in archives for tensor in own)


@pytest.mark.parametrize("policy", RETRIEVERS, ids=short)
def test_most_kv_is_on_the_host_until_the_request_ends(make_engine, deep, policy):
    dense = run(make_engine(deep), LONG, greedy(2))[0].metrics.kv_bytes_final
    engine = make_engine(deep, kv_policy=policy)
    engine.add_request(LONG, greedy(2))
    while not engine.step().deltas:
        pass
    stats = engine.stats
    assert stats.kv_bytes_used < 0.35 * dense and stats.kv_bytes_used < stats.host_bytes_used
    assert stats.host_bytes_used == kept_on_host(engine)
    assert engine.step().finished[0].metrics.kv_bytes_final < 0.35 * dense
    assert engine.stats.host_bytes_used == kept_on_host(engine) == 0


def test_requests_take_turns_in_a_small_host_and_push_cached_blocks_out(make_engine, deep):
    prompts = [{"prompt_token_ids": random_ids(200, i), "kv_boundary": 199} for i in range(3)]
    roomy = make_engine(deep, kv_policy=cases.INDEX)
    expected = run(roomy, prompts, greedy())
    capacity = roomy.stats.host_bytes_used // 2  # for one and a half of the three
    engine = make_engine(
        deep, kv_policy=cases.INDEX, num_blocks=200, kv_offloading_size=capacity / 2**30
    )
    run(engine, LONG[:150], greedy(1))
    evict_all(engine)
    run(engine, [1], greedy(1))
    assert engine.stats.host_bytes_used > capacity / 3  # these are cached blocks
    used, reasons = [], set()

    def watch(report, _):
        used.append(engine.stats.host_bytes_used)
        reasons.update(event.reason for event in report.events)

    engine.session.watchers.append(watch)
    assert list(map(answer, run(engine, prompts, greedy()))) == list(map(answer, expected))
    assert "host memory has no room for its KV" in reasons and max(used) <= capacity
    assert 0 < kept_on_host(engine) <= engine.stats.host_bytes_used
    with pytest.raises(ValueError, match=r"of host memory.*raise kv_offloading_size"):
        run(engine, LONG, greedy())
    assert_idle(engine)
    engine.close()
    assert engine.stats.host_bytes_used == kept_on_host(engine) == 0


def test_a_context_that_lost_its_blocks_frees_its_host_memory(make_engine, deep):
    engine = make_engine(deep, kv_policy=cases.INF_LLM, num_blocks=60)
    run(engine, {"prompt_token_ids": LONG[:99], "kv_boundary": 90}, greedy(1))
    assert engine.stats.host_bytes_used > 0
    evict_all(engine)
    run(engine, [1], greedy(1))
    assert engine.stats.host_bytes_used == kept_on_host(engine) == 0


def test_the_cap_holds_without_a_prefix_cache(make_engine, deep):
    options = {"kv_offloading_size": 1e-4, "enable_prefix_caching": False}
    with pytest.raises(ValueError, match="of host memory"):
        run(make_engine(deep, kv_policy=cases.INF_LLM, **options), LONG, greedy())
