"""Property tests of the scheduler, on random histories of the real `EngineCore.step`.

Order      requests are served in order of arrival, and pass only those with other adapters
Limits     a plan keeps to the token budget, to `max_running`, and to the adapters' slots
Progress   no step is idle, no decode is skipped, and every request finishes in bounded time
Preemption a plan that preempts admits nobody, and is not made while a step is in flight
Outputs    tokens, scores and finish reasons are those of a model that runs alone with no cache
Recurrence a state is read only when it is whole, and drafts stay within what can be taken back
Drafts     a draft model's own cache is right, and a proposer is told of every request's end

`history.py` has the moves, and `test_planted_faults.py` shows that these tests can fail.
"""

import pytest

from nanoserve.features.lora.scheduling import adapter_of
from tests.core.history import EngineHistory
from tests.core.properties import checked, explore


class SchedulerProperties(EngineHistory):
    # ---- Order -----------------------------------------------------------------------------------

    @checked("after every move")
    def requests_are_served_in_order_of_arrival(self):
        """With adapters, that holds among the requests of each adapter."""
        served = [*self.running, *self.scheduler.waiting.values()]
        arrived = self.unfinished
        for adapter in set(map(adapter_of, served + arrived)):
            expected = [request for request in arrived if adapter_of(request) == adapter]
            assert [request for request in served if adapter_of(request) == adapter] == expected
        self.seen["passed"] += served != arrived

    # ---- Limits ----------------------------------------------------------------------------------

    @checked("on every plan")
    def a_plan_keeps_to_the_token_budget(self, planning):
        assert planning.plan.num_tokens <= self.scheduler.token_budget

    @checked("on every plan")
    def a_plan_has_one_chunk_each_for_at_most_max_running_requests(self, planning):
        chunks = planning.plan.chunks
        assert all(chunk.size > 0 for chunk in chunks)
        assert len({chunk.request_id for chunk in chunks}) == len(chunks)
        assert len(chunks) <= self.scheduler.max_running

    @checked("on every plan")
    def running_adapters_fit_their_slots(self, planning):
        adapters = set(map(adapter_of, self.running)) - {None}
        assert len(adapters) <= (self.slots or 0)

    # ---- Progress --------------------------------------------------------------------------------

    @checked("on every plan")
    def no_step_is_idle_while_a_request_is_unfinished(self, planning):
        assert planning.is_ahead or bool(planning.plan.chunks) == bool(self.unfinished)

    @checked("on every plan")
    def every_decode_advances_unless_it_is_preempted(self, planning):
        planned = {chunk.request_id for chunk in planning.plan.chunks}
        assert planning.decoding - planning.ids("preempted") <= planned

    @checked("at the end")
    def every_request_finishes_in_bounded_time(self):
        assert not self.unfinished

    # ---- Preemption ------------------------------------------------------------------------------

    @checked("on every plan")
    def a_plan_that_preempts_admits_nobody_and_is_not_made_ahead(self, planning):
        if planning.ids("preempted"):
            assert not planning.ids("admitted")
            assert not planning.is_ahead

    # ---- Outputs ---------------------------------------------------------------------------------

    @checked("at the end")
    def outputs_are_those_of_a_model_with_no_cache(self):
        for request in self.requests:
            tokens = request.tokens
            positions = range(request.prompt_length, len(tokens))
            expected = [self.model.predict(tokens[:i]) for i in positions]
            assert tokens[request.prompt_length :] == expected

    @checked("at the end")
    def a_request_ends_at_its_first_stop_token_or_at_its_length(self):
        for request in self.requests:
            output = request.tokens[request.prompt_length :]
            assert request.stop_ids.isdisjoint(output[:-1])
            if request.finish_reason in (None, "abort"):
                continue
            stopped = not request.stop_ids.isdisjoint(output)
            assert request.finish_reason == ("stop" if stopped else "length")
            assert stopped or len(request.tokens) == request.max_length

    @checked("at the end")
    def every_prompt_position_is_scored_once(self):
        for request in self.requests:
            if request.finish_reason in (None, "abort") or request.params.prompt_logprobs is None:
                continue
            positions = range(1, request.prompt_length)
            expected = [self.model.predict(request.tokens[:i]) for i in positions]
            assert [token for row in request.prompt_logprobs for token in row] == expected

    # ---- Recurrence ------------------------------------------------------------------------------

    @checked("at the end")
    def a_state_is_read_only_when_it_is_whole(self):
        for model in self.models:
            assert model.unfinished_states_read == []

    @checked("at the end")
    def drafts_stay_within_what_a_state_can_take_back(self):
        for model in self.models:
            assert model.most_drafts <= self.layout.max_drafts

    # ---- Drafts ----------------------------------------------------------------------------------

    @checked("on every plan")
    def the_target_as_its_own_draft_model_is_always_right(self, planning):
        for chunk in planning.plan.chunks:
            if not (self.draft_model and chunk.num_drafts):
                continue
            tokens = list(self.scheduler.running[chunk.request_id].tokens)
            for draft in chunk.token_ids[1:]:
                assert draft == self.model.predict(tokens)
                tokens.append(draft)
                self.seen["drafts of a model"] += 1

    @checked("at the end")
    def a_proposer_is_told_to_forget_every_finished_request(self):
        assert self.scripted.asked <= {request.id for request in self.unfinished}


SITUATIONS = [
    "cache_hit",
    "chunked",
    "waiting",
    "preempted",
    "evicted",
    "released",
    "tokens in flight",
    "drafted",
    "drafts of a model",
    "passed",
    "failures in launch",
    "failures in wait",
    "failures with a step in flight",
    "waits for a state",
    "hits on a state",
    "drafts at a state's limit",
    "host_hit",
    "disk_hit",
]


@pytest.fixture(scope="module")
def findings():
    return explore(SchedulerProperties, histories=200)


@pytest.mark.parametrize("name", SchedulerProperties.properties())
def test_property(findings, name):
    findings.assert_holds(name)


@pytest.mark.parametrize("situation", SITUATIONS)
def test_the_histories_often_include(findings, situation):
    findings.assert_often(situation)
