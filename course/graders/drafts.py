"""Grades adding drafts to a decode, verifying them, and taking back the rejected ones."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from random import Random

from course.graders.workload import (
    AMPLE,
    BLOCK_SIZE,
    Arrival,
    Workload,
    chunk_facts,
    chunks_fact,
    field_fact,
    random_arrivals,
    run_toy_model,
    tokens_fact,
    toy_token,
)
from course.history import Action, Case, Fact, Play, shrinks_to
from nanoserve.cache.layout import CacheLayout
from nanoserve.hooks import Drafter
from nanoserve.request import Request
from nanoserve.scheduler import Scheduler
from nanoserve.step import StepPlan

WINDOW = 2  # tokens


@dataclass(frozen=True)
class Guess:
    is_right: bool = shrinks_to(True)  # whether the model samples it after the drafts before it


@dataclass
class _ScriptedDrafter(Drafter):
    guesses: tuple[Guess, ...]

    def propose(self, decodes: list[Request], num_tokens: int, budget: int) -> dict[str, list[int]]:
        proposals = {}
        for request in decodes:
            most = min(budget, request.max_length - len(request.tokens) - 1)
            drafts: list[int] = []
            for position, guess in enumerate(self.guesses[:most], len(request.tokens)):
                token = toy_token(request.tokens + drafts, request.sample_spec_at(position))
                drafts.append(token if guess.is_right else token + 1)
            if drafts:
                proposals[request.id] = drafts
                budget -= len(drafts)
        return proposals


@dataclass(frozen=True, kw_only=True)
class Drafting(Workload):
    guesses: tuple[Guess, ...] = shrinks_to(())
    has_window: bool = shrinks_to(False)

    def setting(self) -> str:
        pattern = ", ".join("right" if guess.is_right else "wrong" for guess in self.guesses)
        words = f"{super().setting()} The drafts for each decode are: {pattern}."
        if self.has_window:
            words += f" A request has a second block table, for a window of {WINDOW} tokens."
        return words

    def layout(self) -> CacheLayout:
        return CacheLayout(BLOCK_SIZE, (None, WINDOW)) if self.has_window else super().layout()

    def make_scheduler(self) -> Scheduler:
        scheduler = super().make_scheduler()
        scheduler.drafters.append(_ScriptedDrafter(self.guesses))
        return scheduler

    def planned(self, scheduler: Scheduler, plan: StepPlan, requests: list[Request]) -> Play:
        hint = "Each draft adds a position. Leave out those for which blocks.room has no room."
        yield chunks_fact(plan, hint)
        hint = "The model samples after the real token and after each draft, each at its position."
        yield from chunk_facts(scheduler, plan, hint)
        for chunk in plan.chunks:
            whose = f"{chunk.request_id}'s chunk"
            yield Fact(f"num_drafts of {whose}", chunk.num_drafts, "Count the drafts that fit.")
            histories = [spec.history for spec in chunk.sample_specs if spec.history]
            counted = [array("i", history.output).tolist() for history in histories]
            hint = "Give sample_spec_at the drafts that come before its position, and no others."
            yield Fact(f"the output that the penalty counts, in {whose}", counted, hint)
        yield field_fact(requests, "num_in_flight", "Drafts leave it as it is.")

    def finish_step(
        self, step: int, scheduler: Scheduler, plan: StepPlan, requests: list[Request]
    ) -> Play:
        results = run_toy_model(scheduler, plan)
        verified = [
            f"{chunk.request_id}'s drafts {chunk.token_ids[1:]} and samples {result.token_ids}"
            for chunk, result in zip(plan.chunks, results, strict=True)
            if chunk.num_drafts
        ]
        if verified:
            yield Action(f"commit(), with {'; '.join(verified)}")
        scheduler.commit(plan, results)
        hint = (
            "A sample counts if every draft before it was right. So the first always counts, and "
            "none counts after the first that differs from its draft."
        )
        yield tokens_fact(requests, hint)
        hint = (
            "rewind cuts each table after the last block with computed tokens, which may be partly "
            "filled. A NULL_BLOCK before that block stays."
        )
        running = scheduler.running.values()
        lengths = [f"{each.id}: {[len(table) for table in each.tables]}" for each in running]
        yield Fact("the length of each block table", lengths, hint)
        hint = "self.release_ranges frees blocks, and counts them."
        yield Fact("the number of free blocks", scheduler.blocks.pool.num_free, hint)
        yield field_fact(requests, "held_blocks", hint)
        hint = "The positions of rejected drafts must be scheduled again."
        yield field_fact(requests, "scheduled", hint)


def cases() -> Iterator[Case]:
    patterns = [tuple(map(Guess, rights)) for rights in product((True, False), repeat=3)]
    for guesses in [patterns[1], *patterns]:
        yield Drafting(arrivals=(Arrival(0, 2, 6),), guesses=guesses)
    for guesses in patterns:
        yield Drafting(arrivals=(Arrival(0, 2, 6),), guesses=guesses, has_window=True)
    random = Random(0)
    for _ in range(40):
        yield Drafting(
            arrivals=random_arrivals(random, longest_prompt=4),
            num_blocks=random.choice((5, 6, AMPLE)),
            budget=random.choice((4, 16)),
            guesses=random.choice(patterns),
        )
