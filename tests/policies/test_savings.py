"""What a policy saves is real: blocks go back to the pool, and documents are not computed twice."""

import pytest

from tests.helpers import greedy, random_ids, run, worker_of
from tests.policies import cases
from tests.policies.cases import CHUNKS, options

LONG = random_ids(320)


def bytes_held(engine):
    (out,) = run(engine, LONG, greedy(1))
    return out.metrics.kv_bytes_final, out.metrics.kv_bytes_peak


@pytest.mark.parametrize(
    ("policy", "tokens"),
    [
        (cases.SNAP, 24),
        (cases.PYRAMID, (40 + 24 + 12) / 3),  # 39, 24 and 9 tokens, in blocks of 4
        (cases.ROLLING + ",rolling=false", 20),
        (cases.ROLLING, 8 + 12),
        # Packed, 85 tokens would fit a block of 16 in float32, and whole pages make that 80.
        (cases.KIVI, 4 * 16 + 16),
    ],
    ids=["snapkv", "pyramidkv", "cut", "rolling", "kivi"],
)
def test_a_compressed_request_holds_exactly_its_share(make_engine, deep, policy, tokens):
    dense, _ = bytes_held(make_engine(deep))
    assert bytes_held(make_engine(deep, **options(policy)))[0] == pytest.approx(
        dense * tokens / 320
    )


def test_rolling_lowers_the_peak_too(make_engine, deep):
    engine = make_engine(deep, num_blocks=12, **options(cases.ROLLING))
    assert bytes_held(engine)[1] <= bytes_held(make_engine(deep))[1] * 12 / 80


def test_freed_blocks_admit_more_requests(make_engine, deep):
    def most_running(**policy):
        engine, counts = make_engine(deep, num_blocks=130, **policy), []
        for seed in range(5):
            engine.add_request(random_ids(320, seed), greedy(16))
        while engine.has_unfinished_requests():
            counts.append(len(engine.step().plan.chunks))
        assert engine.stats.preemptions == 0
        return max(counts)

    assert (most_running(), most_running(kv_policy=cases.SNAP)) == (1, 5)


def test_packing_lets_a_request_run_to_the_pools_full_length(make_engine, deep):
    engine = make_engine(deep, num_blocks=16, **options("kivi:bits=2,group=16,residual=0"))
    assert len(run(engine, LONG[:20], greedy(None))[0].token_ids) == 256 - 20


@pytest.mark.parametrize(("boundary", "steps"), [(64, 1), (60, 2)])
def test_short_prompts_are_compressed_in_one_batch(make_engine, deep, boundary, steps):
    engine = make_engine(deep, kv_policy=cases.SNAP)
    prompts = [{"prompt_token_ids": random_ids(64, i), "kv_boundary": boundary} for i in range(8)]
    run(engine, prompts, greedy(1))
    assert engine.stats.steps == steps


def test_a_request_that_the_policy_leaves_alone_is_cached_whole(make_engine, deep):
    engine = make_engine(deep, kv_policy="snapkv")
    (first,) = run(engine, LONG[:10], greedy(31))
    assert run(engine, LONG[:10] + first.token_ids, greedy(1))[0].num_cached_tokens == 40


def test_blend_finds_documents_in_any_order(make_engine, deep):
    engine, (a, b, _, question) = make_engine(deep, kv_policy="blend"), CHUNKS
    outputs = [
        run(engine, {"chunks": c}, greedy(1))[0] for c in ([a, b, question], [b, a, question])
    ]
    assert [out.num_cached_tokens for out in outputs] == [0, 20 + 28]


@pytest.mark.parametrize("budget", [1, 7])
def test_blend_keeps_to_the_token_budget(make_engine, deep, monkeypatch, budget):
    engine = make_engine(deep, kv_policy="blend:ratio=0.5", max_num_batched_tokens=budget)
    table = worker_of(engine).model.embedding
    rows = []
    monkeypatch.setattr(table, "rows", lambda ids, f=table.rows: rows.append(len(ids)) or f(ids))
    engine.add_request([1], greedy(40))
    engine.add_request({"chunks": CHUNKS}, greedy(1))
    total = 0
    while engine.has_unfinished_requests():
        assert engine.step().plan.num_tokens == sum(rows) <= budget
        total += sum(rows)
        rows.clear()
    assert total == 40 + 64 + 64 + 32 + 6  # the first request, the three passes, and the question


def test_a_context_is_computed_once_for_all_its_questions(make_engine, deep):
    engine = make_engine(deep, kv_policy=cases.SNAP)
    prompts = [{"prompt_token_ids": [*LONG, q], "kv_boundary": 320} for q in range(3)]
    assert [run(engine, p, greedy(1))[0].num_cached_tokens for p in prompts] == [0, 320, 320]
    # With no boundary of its own, a prompt computes its last four queries again, to vote.
    assert run(engine, LONG, greedy(1))[0].num_cached_tokens == 316


def test_a_rolling_window_in_a_tiny_pool_states_the_length_that_it_can_serve(make_engine):
    """Five blocks of four do not hold two of sinks, three of window and two partly used ones."""
    small, enough = (
        make_engine(kv_policy="streamingllm:window=12,sinks=8", num_blocks=n) for n in (5, 7)
    )
    assert (small.max_model_len, enough.max_model_len) == (20, 1024)
    assert [len(run(e, [1] * 8, greedy(50))[0].token_ids) for e in (small, enough)] == [12, 50]
