"""When a proposer is asked, for how much, and what a draft model spends."""

from dataclasses import replace

import pytest

from nanoserve.features.quantized.matrix import QuantizedMatrix
from nanoserve.features.speculative import feature
from nanoserve.features.speculative.lengths import (
    PRIOR_ACCEPTANCE,
    Costs,
    MissEstimator,
    allow_lengths,
    choose_lengths,
)
from nanoserve.features.speculative.step_times import StepTimes
from tests import checkpoints
from tests.helpers import answer, assert_idle, greedy, random_ids, run, worker_of
from tests.speculation.test_same_answer import Scripted, wrong_at

SMALL_DRAFT = Costs(times=StepTimes(6), draft_step=0.1)


def with_small_draft(engine):
    engine.session.scheduler.drafters[-1].costs = SMALL_DRAFT
    engine.session.scheduler.drafters[-1].proposer._least_chance = SMALL_DRAFT.least_chance
    return engine


def draft_rows(engine):
    """A list that gains the rows of each step of the draft model."""
    draft, rows = engine.session.scheduler.drafters[-1].proposer, []
    compute = draft._compute
    draft._compute = lambda plan: rows.append(plan.num_tokens) or compute(plan)
    return rows


class Answering:
    def __init__(self, answer):
        self.answer, self.asked = answer, 0

    def propose(self, requests):
        self.asked += 1
        return self.answer(requests)

    def forget(self, request_id):
        pass


def test_the_length_follows_acceptance_and_load():
    lengths = [choose_lengths(SMALL_DRAFT, 1, [rate], [8]) for rate in (0.05, 0.5, 0.9)]
    assert lengths == [[0], [2], [5]]
    assert choose_lengths(SMALL_DRAFT, 2, [0.95, 0.1], [8, 8]) == [4, 0]
    assert choose_lengths(SMALL_DRAFT, 32, [0.9] * 32, [8] * 32) == [0] * 32


def test_a_draft_model_that_pays_may_go_further_within_the_free_rows():
    lengths = [allow_lengths(SMALL_DRAFT, 1, [rate], [8]) for rate in (0.05, 0.5, 0.9)]
    assert lengths == [[0], [3], [5]]
    assert allow_lengths(SMALL_DRAFT, 32, [0.9] * 32, [8] * 32) == [0] * 32


def test_doubts_count_for_as_much_as_they_have_foretold():
    chances = {}
    for missed in (False, True):
        estimator = MissEstimator()
        for _ in range(50):
            estimator.pending = [0.6]
            estimator.settle(accepted=1 - missed, missed=missed)
        estimator.pending = [0.6, 0.5]
        chances[missed] = estimator.chance()
    assert chances[False] > 0.9 and chances[True] == pytest.approx(0.4 * 0.5)


def test_a_draft_model_stops_when_in_doubt_and_learns_when_that_is_groundless(make_engine, tiny):
    engine = with_small_draft(make_engine(speculative_model=tiny))
    engine.add_request([1], greedy(99, temperature=5, seed=1))
    drafts = []
    while engine.has_unfinished_requests():
        drafts += [chunk.size - 1 for chunk in engine.step().plan.chunks]
    drafts = list(filter(None, drafts))
    assert drafts[0] <= 2 and drafts[-2] >= 5
    assert engine.stats.accepted_tokens == sum(drafts)


@pytest.fixture(scope="module")
def deep_and_shallow(tmp_path_factory):
    """A target, and an unrelated draft that is small beside it."""
    return [
        checkpoints.save(tmp_path_factory.mktemp("model"), num_hidden_layers=n) for n in (16, 1)
    ]


def test_an_engine_lets_its_draft_go_further_and_the_draft_learns_from_misses(
    make_engine, deep_and_shallow
):
    target, small = deep_and_shallow
    engine = make_engine(target, speculative_model=small)
    speculation, asked = engine.session.scheduler.drafters[-1], []
    draft, propose = speculation.proposer, speculation.proposer.propose
    draft.propose = lambda requests: asked.extend(requests) or propose(requests)
    engine.add_request([1], greedy(99))
    engine.step()
    (chunk,) = engine.step().plan.chunks
    (usual,) = choose_lengths(speculation.costs, 1, [PRIOR_ACCEPTANCE], [8])
    assert asked[0].max_drafts > usual > chunk.size - 1 > 0
    while len(asked) < 2:
        engine.step()
    assert engine.stats.accepted_tokens == 0
    assert draft._states["0"].estimator.misses == MissEstimator().misses + 1


@pytest.mark.kernels
def test_only_a_small_draft_on_the_cpu_back_end_is_held_in_int8(
    make_engine, deep_and_shallow, monkeypatch
):
    target, small = deep_and_shallow

    def is_int8(head):
        if hasattr(head, "packed"):  # the cpu back end's
            return head.packed.weights.quantized.multiply != 0
        return isinstance(head.layer.matrix, QuantizedMatrix)

    def start(draft, **options):
        engine = make_engine(target, speculative_model=draft, num_speculative_tokens=3, **options)
        runners = worker_of(engine), engine.session.scheduler.drafters[-1].proposer._compute.args[0]
        return engine, [is_int8(runner.model.head) for runner in runners]

    assert start(small)[1] == [False, False]  # it fits in a cache
    monkeypatch.setattr(feature, "CACHED_WEIGHTS", 0)
    assert start(target)[1] == start(small, backend="reference")[1] == [False, False]
    (engine, rounded), params = start(small), greedy(30, logprobs=2, temperature=3, seed=1)
    assert rounded == [False, True]
    assert answer(run(engine, [1], params)[0]) == answer(run(make_engine(target), [1], params)[0])
    assert engine.stats.accepted_tokens > 0


def test_reading_a_prompt_must_pay_for_a_requests_own_share_of_the_steps():
    pays = [SMALL_DRAFT.catch_up_pays(150, rows, so_far=8, allowed=32) for rows in (1, 4)]
    assert pays == [True, False]
    assert not replace(SMALL_DRAFT, draft_step=0.4).catch_up_pays(150, 1, so_far=8, allowed=32)


def test_a_hit_spares_the_draft_its_reading_only_in_its_own_cache(make_engine, tiny):
    engine, prompt = with_small_draft(make_engine(speculative_model=tiny)), random_ids(700)
    rows = draft_rows(engine)
    assert [run(engine, prompt, greedy(8))[0].num_cached_tokens for _ in range(2)] == [0, 696]
    assert not rows
    run(engine, prompt, greedy(100))
    rows.clear()
    run(engine, prompt, greedy(8))
    assert 0 < sum(rows) < 20


def test_a_proposer_that_is_always_wrong_is_seldom_asked(make_engine):
    plain = run(make_engine(), [1], greedy(300))
    engine = with_small_draft(make_engine(speculative_model=Scripted(plain, wrong_at(0))))
    run(engine, [1], greedy(300))
    assert 5 < engine.stats.draft_tokens < 50


def test_a_busy_batch_asks_nobody(make_engine):
    proposer = Answering(lambda requests: [[1]] * len(requests))
    run(make_engine(speculative_model=proposer), [[i] for i in range(6)], greedy(20))
    assert proposer.asked == 0


def test_steps_overlap_while_the_proposer_has_no_guess(make_engine):
    proposer = Answering(lambda requests: [[]] * len(requests))
    run(make_engine(speculative_model=proposer, async_scheduling=True), [1], greedy(200))
    assert 3 < proposer.asked < 25  # it can be asked only in a step that does not overlap


def test_an_empty_guess_leaves_the_budget_to_others(make_engine):
    proposer = Answering(lambda asked: [[4] * 4 * (r.token_ids[0] == 4) for r in asked])
    engine = make_engine(
        speculative_model=proposer, num_speculative_tokens=4, max_num_batched_tokens=6
    )
    run(engine, [[1], [4]], greedy(21, allowed_token_ids=[4]))
    assert engine.stats.accepted_tokens == 16


def test_a_long_prompt_is_read_only_for_a_long_answer_and_a_little_at_a_time(make_engine, tiny):
    engine = with_small_draft(make_engine(speculative_model=tiny, max_num_batched_tokens=16))
    rows, prompt = draft_rows(engine), random_ids(700)
    stop = run(make_engine(), prompt, greedy(3))[0].token_ids[-1:]
    run(engine, {"prompt_token_ids": prompt, "cache_salt": "a"}, greedy(200, stop_token_ids=stop))
    assert not rows
    engine.add_request(prompt, greedy(100))
    by_step = []
    while engine.has_unfinished_requests():
        engine.step()
        by_step.append(sum(rows) - sum(by_step))
    assert sum(rows) > 700 and max(by_step) <= 12 * 16 and engine.stats.accepted_tokens > 30


def test_the_drafts_cache_follows_the_salt_and_is_reset_with_the_targets(make_engine, tiny):
    engine = make_engine(speculative_model=tiny, num_speculative_tokens=1)
    rows = draft_rows(engine)

    def read(salt):
        rows.clear()
        run(engine, {"prompt_token_ids": random_ids(100), "cache_salt": salt}, greedy(3))
        return sum(rows)

    assert [read("a"), read("a"), read("b")] == [101, 1, 101]
    engine.reset_prefix_cache()
    assert read("a") == 101


def test_a_draft_keeps_to_min_tokens(make_engine, tiny):
    engine = make_engine(speculative_model=tiny, num_speculative_tokens=3)
    run(engine, [1], greedy(13, logit_bias={3: 99}, stop_token_ids=[3], min_tokens=13))
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens == 9


def test_a_draft_with_longrope_uses_the_targets_factors(make_engine, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = checkpoints.save(
        tmp_path, "phi3", original_max_position_embeddings=32, rope_parameters=rope
    )
    engine = make_engine(model, speculative_model=model, num_speculative_tokens=3, max_model_len=99)
    run(engine, random_ids(20), greedy(41))
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens == 30


def test_a_stop_string_among_accepted_drafts_ends_there(make_engine, tiny):
    engine = make_engine(speculative_model=tiny, num_speculative_tokens=4)
    (letter,) = engine.get_tokenizer().encode("a", False)
    params = greedy(allowed_token_ids=[letter], stop="aaa", logprobs=0)
    (out,) = run(engine, "b", params)
    assert answer(out) == answer(run(make_engine(), "b", params)[0])
    assert (len(out.token_ids), engine.stats.accepted_tokens) == (3, 2)


@pytest.mark.parametrize("result", [None, [None], [5], [], {"0": [1]}, ["ab"]], ids=str)
def test_a_faulty_proposer_is_named_once_and_the_request_goes_on(make_engine, result):
    engine = make_engine(speculative_model=Answering(lambda _: result))
    engine.add_request([1, 2], greedy())
    engine.step()
    with pytest.raises((TypeError, ValueError), match=r"propose\(\) must return"):
        engine.step()
    (out,) = [out for _ in range(7) for out in engine.step().finished]
    assert out.token_ids == run(make_engine(), [1, 2], greedy())[0].token_ids
    assert_idle(engine)


def test_ngram_keeps_nothing_of_a_finished_request(make_engine):
    engine = make_engine(speculative_model="ngram")
    run(engine, [1, 2] * 4, greedy(allowed_token_ids=[1]))
    assert engine.stats.draft_tokens and not engine.session.scheduler.drafters[-1].proposer._indexes
