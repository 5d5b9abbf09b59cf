"""A request with many choices leaves room in the batch for other clients."""

import pytest

from nanoserve.server.protocol import parse_request, prepare
from nanoserve.session.jobs import failure
from tests.checkpoints import CURSED, spoil
from tests.helpers import assert_idle
from tests.server.serving import ENDLESS, SHORT


def start(engine, body):
    engine.session.submit(job := prepare(engine, parse_request(engine, body, chat=False)))
    return job


def finish(engine, request, within, fair=True):
    for _ in range(within):
        if progress := engine.session.step_jobs(fair=fair).get(request):
            return progress.outputs
    pytest.fail(f"it took more than {within} steps")


@pytest.mark.parametrize("many", [{"n": 32}, {"prompt": ["a"] * 32}], ids=["n", "prompts"])
def test_a_short_request_does_not_wait_for_large_ones(make_engine, many):
    engine = make_engine(max_num_seqs=16, num_blocks=1000)
    large = [start(engine, ENDLESS | many) for _ in range(2)]
    for _ in range(30):
        engine.session.step_jobs(fair=True)
    assert len(engine.session.scheduler.running) == 12
    assert finish(engine, start(engine, SHORT | {"ignore_eos": True}), within=2)
    for request in large:
        engine.session.cancel(request)
    engine.session.step_jobs(fair=True)
    assert_idle(engine)


def test_choices_that_were_held_back_give_the_same_answers(make_engine):
    def answers(fair):
        engine = make_engine(max_num_seqs=4)
        body = {"prompt": ["a", "bc"], "n": 7, "seed": 1, "max_tokens": 5}
        outputs = finish(engine, start(engine, body), within=100, fair=fair)
        return [choice.token_ids for output in outputs for choice in output.outputs]

    assert len(held := answers(fair=True)) == 14 and held == answers(fair=False)


def test_choices_that_are_held_back_fail_with_the_others(make_engine, tiny_copy):
    engine = make_engine(spoil(tiny_copy, "model.embed_tokens.weight", (CURSED, 0)), max_num_seqs=4)
    request = start(engine, {"prompt": [[CURSED], [1]], "n": 9})
    assert "non-finite" in failure(finish(engine, request, within=1)[0])
    engine.session.step_jobs(fair=True)
    assert_idle(engine)
