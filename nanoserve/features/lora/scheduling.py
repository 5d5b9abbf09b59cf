"""Keeps each step within `max_loras` adapters, and decides which slot each of them gets."""

from collections import OrderedDict, deque
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from nanoserve.hooks import SchedulerHook
from nanoserve.outputs import Stats
from nanoserve.prompts import Adapter
from nanoserve.request import Request
from nanoserve.step import Chunk

NO_ADAPTER = -1  # in place of a slot
BATCHES_AHEAD = 4  # how far the queue is searched for requests that may pass, in full batches


class StepAdapters(NamedTuple):
    """The attachment of a plan in which any request has an adapter."""

    slots: Sequence[int]  # for each chunk
    loads: dict[int, Adapter]  # by slot, to be done first


class AdapterScheduling(SchedulerHook):
    def __init__(self, slots: int, max_running: int, stats: Stats) -> None:
        self._num_slots = slots
        self._lookahead = BATCHES_AHEAD * max_running
        self._stats = stats
        self._blocked_id: str | None = None
        self._passing_ids: deque[str] = deque()
        self._empty_slots()

    def next_to_admit(
        self, candidate: Request, waiting: Mapping[str, Request], running: Collection[Request]
    ) -> Request:
        """Requests whose adapters are in use may pass a request that waits for a slot.

        Without that, adapters that take turns in the queue would run a few requests at a time.
        Those that may pass are listed once, when the candidate first finds no slot. The list runs
        out, so a slot is sure to become free, whatever arrives later.
        """
        in_use = _digests(running)
        if self._has_slot(candidate, in_use):
            return candidate
        if candidate.id != self._blocked_id:
            self._blocked_id = candidate.id
            nearest = islice(waiting.values(), self._lookahead)
            self._passing_ids = deque(r.id for r in nearest if self._has_slot(r, in_use))
        while self._passing_ids and self._passing_ids[0] not in waiting:
            self._passing_ids.popleft()  # it has been admitted or aborted
        return waiting[self._passing_ids[0]] if self._passing_ids else candidate

    def reason_to_wait(self, request: Request, running: Collection[Request]) -> str | None:
        if self._has_slot(request, _digests(running)):
            return None
        return "max_loras other adapters are in use"

    def before_launch(
        self, chunks: Sequence[Chunk], running: Mapping[str, Request]
    ) -> StepAdapters | None:
        of_chunks = [adapter_of(running[chunk.request_id]) for chunk in chunks]
        wanted = {adapter.digest: adapter for adapter in of_chunks if adapter}
        if not wanted:
            return None
        slots = self._slots
        for digest in wanted:
            if digest in slots:
                slots.move_to_end(digest)
        loads = {}
        for digest, adapter in wanted.items():
            if digest not in slots:
                _, slot = slots.popitem(last=False)
                slots[digest] = slot
                loads[slot] = adapter
        self._stats.adapter_loads += len(loads)
        chosen = [slots[adapter.digest] if adapter else NO_ADAPTER for adapter in of_chunks]
        return StepAdapters(chosen, loads)

    def on_failure(self) -> None:
        self._empty_slots()  # one may be half written

    def _empty_slots(self) -> None:
        # By digest, from the least recently used on. Empty slots are under their own numbers.
        self._slots = OrderedDict[object, int]((slot, slot) for slot in range(self._num_slots))

    def _has_slot(self, request: Request, in_use: set[str]) -> bool:
        adapter = adapter_of(request)
        return adapter is None or adapter.digest in in_use or len(in_use) < self._num_slots


def adapter_of(request: Request) -> Adapter | None:
    return request.attachments.get(Adapter)


def _digests(requests: Collection[Request]) -> set[str]:
    adapters = map(adapter_of, requests)
    return {adapter.digest for adapter in adapters if adapter}
