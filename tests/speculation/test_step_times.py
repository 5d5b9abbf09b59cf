"""Costs come from the steps that the engine has run. The times here are made up."""

import random

import pytest

from nanoserve.features.speculative import step_times
from nanoserve.features.speculative.lengths import Costs, best_lengths
from nanoserve.features.speculative.step_times import StepTimes
from tests.helpers import greedy, run


def taught(cost):
    """The machine is noisy, and gets three times as slow on the way."""
    rng = random.Random(0)
    times = StepTimes(free_rows=6)
    for step in range(600):
        rows = rng.randint(1, 12)
        held_up = 10 if step % 50 == 0 else 1
        times.observe(1, rows, cost(rows) * (1 + step / 300) * rng.uniform(0.9, 1.1) * held_up)
    return times


MACHINES = {
    "slow memory": lambda rows: 1,
    "slow arithmetic": lambda rows: max(1, rows / 2),
    "rows cost in full": lambda rows: rows,
}


@pytest.mark.parametrize("name", MACHINES)
def test_it_learns_a_machine_that_is_unlike_its_first_guess(name):
    times = taught(MACHINES[name])
    assert times.cost(8) == pytest.approx(MACHINES[name](8), rel=0.2)
    assert times.unit_seconds == pytest.approx(3, rel=0.25)


def test_the_number_of_drafts_follows_the_machine():
    chances = [[0.8**depth for depth in range(1, 12)]]
    costs = [Costs(times=taught(cost), draft_step=0) for cost in MACHINES.values()]
    (many,), (few,), (none,) = (best_lengths(each, 1, chances) for each in costs)
    assert many > 6 and 1 <= few <= 2 and none == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_an_engine_times_its_decodes_unless_they_overlap(make_engine, monkeypatch, overlap):
    ticks = iter(range(10**6))
    monkeypatch.setattr(step_times, "clock", lambda: next(ticks))
    engine = make_engine(speculative_model="auto", async_scheduling=overlap)
    (times,) = engine.session.scheduler.hooks
    observed = []
    monkeypatch.setattr(times, "observe", lambda *step: observed.append(step))
    run(engine, [[token, 1] for token in range(9)], greedy(5))  # so many that none gets drafts
    assert observed == ([] if overlap else [(9, 9, 1)] * 4)
