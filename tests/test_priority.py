"""scheduling_policy="priority": who starts first, and who is preempted last."""

import asyncio
import random

import pytest

from nanoserve import AsyncEngine, Engine
from nanoserve.session.jobs import Job
from tests.helpers import answer, assert_idle, greedy, random_ids, run
from tests.server.serving import CHAT, HELLO, OPTIONS, TEXT, serve


@pytest.fixture
def make(make_engine):
    return lambda **options: make_engine(scheduling_policy="priority", **options)


def reports(engine):
    while engine.has_unfinished_requests():
        yield engine.step()


def ids_with(kind, steps):
    return [event.request_id for step in steps for event in step.events if event.kind == kind]


def test_a_lower_number_goes_first_and_equals_go_in_order_of_arrival(make):
    engine = make(max_num_seqs=1)
    for priority in (5, 0, -1, 5, 0):
        engine.add_request([1, 2], greedy(2), priority=priority)
    first = engine.step()
    engine.add_request([1, 2], greedy(2), priority=1)
    assert ids_with("admitted", [first, *reports(engine)]) == list("214503")


@pytest.mark.parametrize(("priority", "victim"), [(-1, "0"), (0, "1"), (1, "1")])
def test_the_least_urgent_is_preempted_even_if_it_is_older(make, priority, victim):
    engine = make(num_blocks=6)
    engine.add_request(random_ids(4, 1), greedy(16))
    engine.step()
    engine.add_request(random_ids(4, 2), greedy(16), priority=priority)
    assert set(ids_with("preempted", reports(engine))) == {victim}


def test_an_urgent_prompt_does_not_stall_other_decodes(make):
    engine = make(max_num_batched_tokens=8)
    for seed in range(3):
        engine.add_request(random_ids(2, seed), greedy(20))
    engine.step()
    urgent = engine.add_request(random_ids(40), greedy(1), priority=-1)
    for _ in range(8):  # of 5 tokens each, beside three decodes
        step = engine.step()
        assert {delta.request_id for delta in step.deltas} >= {"0", "1", "2"}
    assert [output.request_id for output in step.finished] == [urgent]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_any_arrivals_give_the_same_answers_and_pass_no_equal(make, make_engine, seed, overlap):
    rng = random.Random(seed)
    engine = make(num_blocks=12, max_num_batched_tokens=9, async_scheduling=overlap)
    shared = random_ids(12)
    prompts = [shared[: rng.randrange(13)] + random_ids(rng.randint(1, 9), i) for i in range(16)]
    priorities = [rng.randrange(3) for _ in prompts]
    params = greedy(20, logprobs=1)
    steps = []
    for prompt, priority in zip(prompts, priorities, strict=True):
        engine.add_request(prompt, params, priority=priority)
        steps += [engine.step() for _ in range(rng.randrange(4))]
    steps += reports(engine)
    assert_idle(engine)
    assert engine.stats.preemptions

    outputs = {int(out.request_id): answer(out) for step in steps for out in step.finished}
    assert outputs == dict(enumerate(map(answer, run(make_engine(), prompts, params))))
    finished = list(outputs)  # all write equally much, so equals end in their order of arrival
    for priority in range(3):
        equals = [index for index in finished if priorities[index] == priority]
        assert equals == sorted(equals)


def test_every_call_takes_a_priority(make, tiny):
    engine, chat, seen = make(), [{"role": "user", "content": "hi"}], []
    add = engine.session.scheduler.add
    engine.session.scheduler.add = lambda request: seen.append(request.priority) or add(request)
    engine.generate(["a", "b"], greedy(1), priority=range(1, 3), use_tqdm=False)
    engine.chat(chat, greedy(1, n=2), priority=3, use_tqdm=False)
    list(engine.stream("a", greedy(1), priority=4))
    list(engine.stream(chat, greedy(1), priority=5))
    engine.choose("a", ["b"], priority=6, use_tqdm=False)
    engine.hidden_states("a", priority=7)
    assert seen == [1, 2, 3, 3, 4, 5, 6, 7]

    async def cached_tokens():
        async with AsyncEngine(tiny, scheduling_policy="priority", max_num_seqs=1) as engine:
            outputs = await engine.generate(["abcde" * 9] * 2, greedy(2), priority=[1, 0])
            return [output.num_cached_tokens for output in outputs]

    assert asyncio.run(cached_tokens()) == [32, 0]  # the second has filled the cache for the first


def test_a_large_urgent_job_is_not_held_back_for_the_sake_of_less_urgent_ones(make):
    session = make(max_num_seqs=4).session
    urgent = Job(session.inputs.prompt_groups([[1]] * 12, greedy(3), priority=0))
    others = [Job(session.inputs.prompt_groups([1], greedy(3), priority=9)) for _ in range(8)]
    for job in [*others, urgent]:
        session.submit(job)
    started = {}
    while session.has_work():
        session.step_jobs(fair=True)
        started |= {request.id: request.priority for request in session.scheduler.running.values()}
    assert list(started.values()) == [0] * 12 + [9] * 8


def steps_until_done(session, prompts, params, priority):
    job = Job(session.inputs.prompt_groups(prompts, params, priority=priority))
    session.submit(job)
    return next(count for count in range(1, 999) if job in session.step_jobs(fair=True))


def test_a_large_urgent_job_passes_a_queue_of_less_urgent_ones(make):
    session = make(max_num_seqs=16).session
    for _ in range(200):
        session.submit(Job(session.inputs.prompt_groups([1], greedy(20), priority=9)))
    session.step_jobs(fair=True)
    assert steps_until_done(session, [[1]] * 12, greedy(20), priority=0) < 100  # one by one: 240


@pytest.mark.parametrize("priority", [0, -1])
def test_a_less_urgent_request_does_not_let_a_large_job_take_every_place(make, priority):
    session = make(max_num_seqs=16).session
    session.submit(Job(session.inputs.prompt_groups([[1]] * 64, greedy(100))))
    session.submit(Job(session.inputs.prompt_groups([2], greedy(5), priority=9)))
    for _ in range(20):
        session.step_jobs(fair=True)
    assert steps_until_done(session, [3], greedy(1), priority) == 1


def test_an_urgent_prompt_preempts_nobody_whose_step_is_in_flight(make):
    engine = make(num_blocks=7, max_num_batched_tokens=17, async_scheduling=True)
    first = engine.add_request([1] * 2, greedy(20))
    engine.step()
    engine.add_request([2] * 24, greedy(1), priority=-1)
    for step in reports(engine):
        if step.purposes.get(first) == "decode":
            assert first in {delta.request_id for delta in step.deltas}
    assert engine.stats.preemptions


def test_the_server_passes_a_priority_on(tiny):
    engine, seen = Engine(tiny, scheduling_policy="priority", **OPTIONS), []
    add = engine.session.scheduler.add
    with serve(engine) as served:
        engine.session.scheduler.add = lambda request: seen.append(request.priority) or add(request)
        served.answer(TEXT, {"prompt": "a", "max_tokens": 1, "priority": -2})
        served.answer(CHAT, {"messages": HELLO, "max_tokens": 1, "priority": 3})
        served.answer("/v1/responses", {"input": "a", "max_output_tokens": 16, "priority": 4})
    assert seen == [-2, 3, 4]


def test_bad_priorities_are_refused(make, make_engine):
    with pytest.raises(ValueError, match="needs scheduling_policy='priority'"):
        make_engine().generate("a", priority=1)
    with pytest.raises(TypeError, match="prompt 1: priority must be an integer"):
        make().generate(["a", "b"], priority=[0, "high"])
    with pytest.raises(ValueError, match="2 prompts and 1 priorities"):
        make().generate(["a", "b"], priority=[0])
    with pytest.raises(ValueError, match="scheduling_policy must be one of fcfs, priority"):
        make_engine(scheduling_policy="shortest")
