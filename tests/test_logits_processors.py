"""SamplingParams(logits_processors=): what the functions see, and what comes of their results."""

import asyncio
import pickle
import sys

import pytest
import torch

from nanoserve import AsyncEngine, SamplingParams
from nanoserve.features.parallel.plans import PlanStream
from tests import checkpoints
from tests.helpers import answer, assert_idle, greedy, random_ids, run, worker_of

LOOP = [7, 8, 9] * 4  # which invites drafts


def counting(output_token_ids, logits):
    logits[len(output_token_ids)] += 100
    return logits


def test_processors_run_in_order_and_only_for_their_own_request(make_engine):
    engine = make_engine()
    (alone,) = run(engine, LOOP, greedy(4, logprobs=1))
    processors = [counting, lambda _, logits: logits.roll(10)]
    params = [greedy(4, logprobs=1), greedy(4, logits_processors=processors, n=2)]
    plain, processed = run(engine, [LOOP, LOOP], params)
    assert answer(plain) == answer(alone)
    assert [each.token_ids for each in processed.outputs] == [[10, 11, 12, 13]] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"speculative_model": "ngram"},
        {"async_scheduling": True},
        {"num_blocks": 9, "max_num_batched_tokens": 5},
    ],
    ids=str,
)
def test_a_processor_sees_each_position_once_with_the_models_logits(make_engine, tiny, options):
    engine, seen = make_engine(**options), []

    def noting(output_token_ids, logits):
        seen.append((output_token_ids, logits))
        return logits

    looping = {"allowed_token_ids": [7, 8, 9]}
    params = [greedy(16, **looping), greedy(16, logits_processors=[noting], **looping)]
    _, output = run(engine, [LOOP[1:], LOOP], params)
    assert engine.stats.draft_tokens or engine.stats.preemptions or "async_scheduling" in options
    assert [ids for ids, _ in seen] == [output.token_ids[:count] for count in range(16)]
    expected = checkpoints.oracle_logprobs(tiny, LOOP + output.token_ids)[len(LOOP) - 1 : -1]
    logprobs = torch.stack([logits for _, logits in seen]).log_softmax(1)
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)


def test_masks_hold_after_a_processor_and_raw_logprobs_come_before_it(make_engine):
    params = greedy(3, logits_processors=[counting], allowed_token_ids=[0, 50], logprobs=0)
    (raw,) = run(make_engine(), LOOP, params)
    (processed,) = run(make_engine(logprobs_mode="processed_logprobs"), LOOP, params)
    assert raw.token_ids[0] == 0 and set(raw.token_ids) <= {0, 50}
    assert raw.outputs[0].logprobs[0][0].logprob < -1 < processed.outputs[0].logprobs[0][0].logprob


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (lambda ids, logits: logits if len(ids) < 2 else 1 / 0, "ZeroDivisionError"),
        (lambda ids, logits: None, "must return a tensor of shape [259], not None"),
        (lambda ids, logits: logits[:5], "not [5]"),
        (lambda ids, logits: logits - torch.inf, "must leave a finite logit"),
        (lambda ids, logits: logits > 0, "floating-point logits, not torch.bool"),
        (lambda ids, logits: logits.double() + 1e300, "no positive infinity"),
        (lambda ids, logits: logits.log(), "give no NaN"),
        (lambda prompt, ids, logits: logits, "missing 1 required positional argument"),
    ],
)
def test_a_bad_processor_fails_its_own_request_with_the_cause(make_engine, processor, cause):
    engine = make_engine()
    bad, good = run(engine, [LOOP, LOOP], [greedy(4, logits_processors=[processor]), greedy(4)])
    assert bad.outputs[0].finish_reason == "error" and cause in bad.outputs[0].stop_reason
    assert (len(good.token_ids), engine.stats.failed_requests) == (4, 1)
    with pytest.raises(RuntimeError, match="a logits processor failed"):
        run(engine, LOOP, greedy(4, logits_processors=[processor]))
    assert_idle(engine)


def test_a_conflict_with_a_mask_is_not_blamed_on_the_model(make_engine):
    def only_zero(_, logits):
        logits[1:] = -torch.inf
        return logits

    with pytest.raises(RuntimeError, match="processors left only tokens that"):
        run(make_engine(), LOOP, greedy(logits_processors=[only_zero], allowed_token_ids=[5]))


def test_a_processor_has_ordinary_tensors_that_it_can_keep_and_differentiate(make_engine):
    kept = []

    def steering(_, logits):
        kept.append(logits)
        with torch.enable_grad():
            probe = logits.clone().requires_grad_()
            probe[5].backward()
        return probe + 100 * probe.grad

    (output,) = run(make_engine(), LOOP, greedy(2, logits_processors=[steering]))
    assert output.token_ids == [5, 5] and not kept[0].zero_().any()


def test_a_processor_that_exits_leaves_no_caller_waiting(tiny):
    async def call():
        async with AsyncEngine(tiny, device="cpu") as engine:
            params = greedy(logits_processors=[lambda *_: sys.exit()])
            await asyncio.wait_for(engine.generate(LOOP, params), 60)

    with pytest.raises(RuntimeError, match="the engine has failed"):
        asyncio.run(call())


def test_only_a_list_of_functions_is_accepted():
    for given in (counting, [3]):
        with pytest.raises(TypeError, match="logits_processors"):
            SamplingParams(logits_processors=given)


def test_they_still_run_after_a_sleep(make_engine):
    engine, params = make_engine(), greedy(2, logits_processors=[counting])
    run(engine, LOOP, params)
    engine.sleep()
    engine.wake_up()
    assert run(engine, LOOP, params)[0].token_ids == [0, 1]


def test_a_plan_can_go_to_other_ranks_though_a_processor_cannot(make_engine):
    engine, stream, sent = make_engine(), PlanStream(), []
    worker = worker_of(engine)
    launch = worker.launch
    worker.launch = lambda plan, *rest: (
        sent.append(pickle.dumps(stream.pack(plan))) or launch(plan, *rest)
    )
    run(engine, random_ids(3), greedy(2, logits_processors=[lambda _, logits: logits]))
    receiver = PlanStream()
    assert [receiver.unpack(pickle.loads(data)).num_tokens for data in sent] == [3, 1]
