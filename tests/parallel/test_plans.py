"""A plan that is sent as its changes arrives whole, and steady decodes are much shorter."""

import pickle

from nanoserve import SamplingParams
from nanoserve.features.parallel.plans import PlanStream
from tests.helpers import random_ids


def test_every_plan_arrives_as_it_was_sent(make_engine):
    options = {"block_size": 16, "num_blocks": 9, "max_num_batched_tokens": 12}
    engine = make_engine(async_scheduling=True, **options)
    settings = [{}, {}, {"presence_penalty": 1}, {"min_tokens": 9, "stop_token_ids": [1]}]
    for seed, each in enumerate(settings):
        params = SamplingParams(max_tokens=40, ignore_eos=True, prompt_logprobs=0, **each)
        engine.add_request(random_ids(5 + 3 * seed, seed), params)
    sender, receiver, shares = PlanStream(), PlanStream(), []
    while engine.has_unfinished_requests():
        plan = engine.step().plan
        sent = pickle.dumps(sender.pack(plan))
        assert receiver.unpack(pickle.loads(sent)) == plan
        shares.append(len(sent) / len(pickle.dumps(plan)))
    assert engine.stats.preemptions and min(shares) < 0.2
