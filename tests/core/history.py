"""The moves that every scheduler's state machine makes: steps, with overlap or not, and aborts."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule


def assert_all_blocks_can_be_taken(pool):
    assert sorted(pool.take() for _ in range(pool.size)) == list(range(pool.size))


class SchedulerHistory(RuleBasedStateMachine):
    """A subclass sets `scheduler` and `model`, and its `plan` plans a step and checks it."""

    def __init__(self):
        super().__init__()
        self.scheduler, self.requests, self.in_flight = None, [], []

    def submit(self, request):
        self.requests.append(request)
        self.scheduler.add(request)

    @property
    def unfinished(self):
        return [request for request in self.requests if request.finish_reason is None]

    @property
    def can_launch(self):
        return not self.in_flight or (len(self.in_flight) == 1 and self.scheduler.can_plan_ahead())

    @precondition(lambda self: self.can_launch)
    @rule()
    def launch(self):
        plan = self.plan()
        if plan.chunks:
            self.in_flight.append((plan, self.model.run(plan)))

    @rule(times=st.integers(1, 6), overlap=st.booleans())
    def step(self, times, overlap):
        for _ in range(times):
            for _ in range(1 + overlap - len(self.in_flight)):
                if self.can_launch:
                    self.launch()
            if self.in_flight:
                self.scheduler.commit(*self.in_flight.pop(0))
                self.seen.update(event.kind for event in self.scheduler.take_events())

    @precondition(lambda self: self.unfinished)
    @rule(which=st.integers(0, 9))
    def abort(self, which):
        self.scheduler.finish(self.unfinished[which % len(self.unfinished)], "abort")

    def finish_within(self, steps):
        for _ in range(steps):
            if self.unfinished:
                self.step(1, overlap=True)
        assert not self.unfinished
        assert_all_blocks_can_be_taken(self.scheduler.blocks.pool)
