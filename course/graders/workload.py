"""The real scheduler and block manager, with a toy in place of the model. It needs no torch.

Three exercises play such workloads, and each observes its own facts first. No fact holds a block's
id or the words of an event, since a correct solution may have others.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random
from string import ascii_uppercase

from course.history import Action, Case, Fact, Play, shrinks_to
from nanoserve import SamplingParams
from nanoserve.cache.layout import CacheLayout
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.step import Chunk, ChunkResult, SampleSpec, StepPlan, counted

BLOCK_SIZE = 2
AMPLE = 64  # blocks, tokens in a step, or running requests: too many to matter


@dataclass(frozen=True)
class Arrival:
    delay: int = shrinks_to(0)  # steps before it arrives
    prompt: int = shrinks_to(1)  # tokens
    output: int = shrinks_to(1)
    scores_prompt: bool = shrinks_to(False)
    has_penalty: bool = shrinks_to(False)

    def request(self, index: int) -> Request:
        params = SamplingParams(
            prompt_logprobs=0 if self.scores_prompt else None,
            presence_penalty=1.0 if self.has_penalty else 0.0,
        )
        first = 100 * (index + 1)  # so no two prompts share a prefix
        tokens = list(range(first, first + self.prompt))
        length = self.prompt + self.output
        return Request(id=ascii_uppercase[index], params=params, tokens=tokens, max_length=length)

    def describe(self, name: str) -> str:
        words = f"{name} arrives with {counted(self.prompt, 'token')}, and wants {self.output} more"
        words += " and prompt_logprobs" if self.scores_prompt else ""
        return words + (", with a penalty" if self.has_penalty else "")


def random_arrivals(random: Random, longest_prompt: int) -> tuple[Arrival, ...]:
    return tuple(
        Arrival(
            delay=random.choice((0, 0, 1, 3)),
            prompt=random.randint(1, longest_prompt),
            output=random.randint(1, 6),
            scores_prompt=random.random() < 0.2,
            has_penalty=random.random() < 0.3,
        )
        for _ in range(random.randint(2, 4))
    )


def toy_token(tokens: Sequence[int], spec: SampleSpec) -> int:
    """Like a real sample, it depends on the tokens before it and on its noise key."""
    return 10 + (sum(tokens) + spec.noise_key) % 80


@dataclass(frozen=True, kw_only=True)
class Workload(Case):
    arrivals: tuple[Arrival, ...] = shrinks_to(())
    num_blocks: int = shrinks_to(AMPLE)
    budget: int = shrinks_to(AMPLE)

    def is_valid(self) -> bool:
        longest = max(arrival.prompt + arrival.output for arrival in self.arrivals)
        return self.layout().blocks_to_run(longest) <= self.num_blocks

    def setting(self) -> str:
        pool = f"A pool of {counted(self.num_blocks, 'block')}, of {BLOCK_SIZE} tokens each"
        return f"{pool}, and a budget of {counted(self.budget, 'token')}."

    def layout(self) -> CacheLayout:
        return CacheLayout(BLOCK_SIZE)

    def make_scheduler(self) -> Scheduler:
        blocks = BlockManager(BlockPool(self.num_blocks), self.layout())
        return Scheduler(blocks, token_budget=self.budget, max_running=AMPLE)

    @abstractmethod
    def planned(self, scheduler: Scheduler, plan: StepPlan, requests: list[Request]) -> Play:
        """The facts after `schedule`."""

    def finish_step(
        self, step: int, scheduler: Scheduler, plan: StepPlan, requests: list[Request]
    ) -> Play:
        scheduler.commit(plan, run_toy_model(scheduler, plan))
        yield tokens_fact(requests)

    def play(self) -> Play:
        scheduler = self.make_scheduler()
        requests: list[Request] = []
        for step in count():
            for arrival in self.arrivals:
                if arrival.delay == step:
                    request = arrival.request(len(requests))
                    yield Action(arrival.describe(request.id))
                    requests.append(request)
                    scheduler.add(request)
            if scheduler.running or scheduler.waiting:
                yield Action("schedule()")
                plan = scheduler.schedule()
                yield from self.planned(scheduler, plan, requests)
                yield from self.finish_step(step, scheduler, plan, requests)
            elif len(requests) == len(self.arrivals):
                return


def run_toy_model(scheduler: Scheduler, plan: StepPlan) -> tuple[ChunkResult, ...]:
    results = []
    for chunk in plan.chunks:
        tokens = [*scheduler.running[chunk.request_id].tokens[: chunk.start], *chunk.token_ids]
        first_end = len(tokens) - len(chunk.sample_specs) + 1
        samples = [
            toy_token(tokens[:end], spec) for end, spec in enumerate(chunk.sample_specs, first_end)
        ]
        targets = chunk.scoring.targets if chunk.scoring else ()
        results.append(ChunkResult(tuple(samples), prompt_logprobs=tuple({} for _ in targets)))
    return tuple(results)


def chunks_fact(plan: StepPlan, hint: str) -> Fact:
    return Fact("the positions that the step computes", list(map(_span, plan.chunks)), hint, True)


def _span(chunk: object) -> str:
    if not isinstance(chunk, Chunk):
        return repr(chunk)
    return f"{chunk.request_id} {chunk.start}..{chunk.start + chunk.size - 1}"


def chunk_facts(scheduler: Scheduler, plan: StepPlan, sampling_hint: str) -> Play:
    for chunk in plan.chunks:
        request = scheduler.running[chunk.request_id]
        whose = f"{request.id}'s chunk"
        hint = "A chunk is immutable: its token ids are a tuple, with one for each position."
        yield Fact(f"the token ids of {whose}", chunk.token_ids, hint)
        hint = "Take the blocks with self._take_blocks, and only then read request.tables."
        yield Fact(f"the blocks in the table of {whose}", len(chunk.tables[0]), hint)
        yield Fact(f"whether {whose} has its tables", chunk.tables == request.tables, hint)
        keys = {request.sample_spec_at(at).noise_key: at for at in range(request.max_length + 2)}
        positions = [keys.get(spec.noise_key, "another position") for spec in chunk.sample_specs]
        yield Fact(f"the positions whose tokens {whose} samples", positions, sampling_hint)
        hint = "request.scoring_within gives it."
        yield Fact(f"the scoring of {whose}", chunk.scoring, hint)


def field_fact(requests: Iterable[Request], field: str, hint: str) -> Fact:
    values = [f"{request.id}: {getattr(request, field)}" for request in requests]
    return Fact(f"each request's {field}", values, hint)


def tokens_fact(requests: Iterable[Request], hint: str = "") -> Fact:
    outputs = [f"{request.id}: {request.tokens[request.prompt_length :]}" for request in requests]
    return Fact("each request's output", outputs, hint)
