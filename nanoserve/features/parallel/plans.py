"""Sends a plan as its changes from the one before, because pickling all of it takes milliseconds.

Most chunks are a request's next decode, with the block tables and the settings of its last one.
"""

from dataclasses import replace
from typing import Any

from nanoserve.step import Chunk, SampleSpec, StepPlan

NextDecode = tuple[str, int, tuple[int, ...], int]  # the request's id, start, token ids, noise key
PackedPlan = tuple[list[Chunk | NextDecode], Any]  # the chunks, and the plan's attachments


class PlanStream:
    """One end of a stream of plans. Both ends must see every plan, in the same order."""

    def __init__(self) -> None:
        self._last: dict[str, Chunk] = {}  # by request id, the last plan's chunks that sampled

    def pack(self, plan: StepPlan) -> PackedPlan:
        plan = replace(plan, chunks=tuple(map(_without_functions, plan.chunks)))
        packed = [self._shortened(chunk) for chunk in plan.chunks]
        self._remember(plan)
        return packed, plan.attachments

    def unpack(self, packed: PackedPlan) -> StepPlan:
        entries, attachments = packed
        chunks = [each if isinstance(each, Chunk) else self._next_decode(each) for each in entries]
        plan = StepPlan(tuple(chunks), attachments)
        self._remember(plan)
        return plan

    def _shortened(self, chunk: Chunk) -> Chunk | NextDecode:
        last = self._last.get(chunk.request_id)
        if last is None or last.tables is not chunk.tables or not chunk.sample_specs:
            return chunk
        short = (chunk.request_id, chunk.start, chunk.token_ids, chunk.sample_specs[0].noise_key)
        return short if self._next_decode(short) == chunk else chunk

    def _next_decode(self, short: NextDecode) -> Chunk:
        request_id, start, token_ids, noise_key = short
        last = self._last[request_id]
        spec = SampleSpec(last.sample_specs[0].params, noise_key)
        return Chunk(request_id, start, 1, token_ids, last.tables, (spec,), None)

    def _remember(self, plan: StepPlan) -> None:
        self._last = {chunk.request_id: chunk for chunk in plan.chunks if chunk.sample_specs}


def _without_functions(chunk: Chunk) -> Chunk:
    """Logits processors may not pickle, and only rank 0 runs them."""
    if not (chunk.sample_specs and chunk.sample_specs[0].params.logits_processors):
        return chunk
    (spec,) = chunk.sample_specs
    params = replace(spec.params, logits_processors=None)
    return chunk._replace(sample_specs=(spec._replace(params=params),))
