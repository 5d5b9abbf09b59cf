"""Step an engine with a tiny pool: python examples/watch_the_scheduler.py [MODEL]"""

import sys

from nanoserve import Engine, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
small = {"block_size": 4, "num_blocks": 8, "max_num_batched_tokens": 12}
engine = Engine(model, speculative_model="none", **small)
shared = list(range(100, 110))
for own in ([1, 2], [3, 4], [5, 6]):
    engine.add_request(shared + own, SamplingParams(max_tokens=8, ignore_eos=True))

while engine.has_unfinished_requests():
    print(engine.step())  # who ran which positions, and what the scheduler did and why
    print(engine.snapshot(), end="\n\n")  # the queues and the pool that the step left
