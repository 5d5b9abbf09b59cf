"""Keeps each step within `max_loras` adapters, and decides which slot each of them gets."""

from collections import OrderedDict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import cast

from nanoserve.features.lora.files import Adapter
from nanoserve.features.lora.slots import NO_ADAPTER, StepAdapters
from nanoserve.request import Request
from nanoserve.runner.executor import Executor
from nanoserve.runner.runner import Launched
from nanoserve.scheduler import Scheduler
from nanoserve.seams.scheduler import SchedulerHooks
from nanoserve.step import Chunk, StepPlan

BATCHES_AHEAD = 4  # how far the queue is searched for requests that may pass, in full batches


class ResidentAdaptersPass:
    """Lets requests whose adapters are in use pass a request that waits for a slot.

    Without that, adapters that take turns in the queue would run a few requests at a time. Those
    that may pass are listed once, when the oldest request first finds no slot. The list runs out,
    so a slot is sure to become free, whatever arrives later.
    """

    def __init__(self, slots: int, max_running: int) -> None:
        self._slots = slots
        self._lookahead = BATCHES_AHEAD * max_running
        self._blocked_id: str | None = None
        self._passing_ids: deque[str] = deque()

    def next_to_admit(
        self, waiting: Mapping[str, Request], running: Collection[Request]
    ) -> Request:
        oldest = next(iter(waiting.values()))
        in_use = _digests(running)
        if _has_slot(oldest, in_use, self._slots):
            return oldest
        if oldest.id != self._blocked_id:
            self._blocked_id = oldest.id
            nearest = islice(waiting.values(), self._lookahead)
            self._passing_ids = deque(r.id for r in nearest if _has_slot(r, in_use, self._slots))
        while self._passing_ids and self._passing_ids[0] not in waiting:
            self._passing_ids.popleft()  # it has been admitted or aborted
        return waiting[self._passing_ids[0]] if self._passing_ids else oldest


@dataclass(frozen=True)
class WaitForSlot:
    slots: int
    others: SchedulerHooks

    def reason_to_wait(self, request: Request, running: Collection[Request]) -> str | None:
        if not _has_slot(request, _digests(running), self.slots):
            return "max_loras other adapters are in use"
        return self.others.reason_to_wait(request, running)

    def shorten(self, request: Request, size: int, cause: str) -> tuple[int, str]:
        return self.others.shorten(request, size, cause)

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        return self.others.can_plan_ahead(running)

    def attachment(self, chunks: Sequence[Chunk], running: Mapping[str, Request]) -> object:
        return self.others.attachment(chunks, running)


def _has_slot(request: Request, in_use: set[str], slots: int) -> bool:
    return request.adapter is None or request.adapter.digest in in_use or len(in_use) < slots


def _digests(requests: Collection[Request]) -> set[str]:
    return {request.adapter.digest for request in requests if request.adapter}


class AssigningSlots:
    """An executor that adds to each plan its chunks' slots, and any adapters to load into them."""

    def __init__(self, inner: Executor, scheduler: Scheduler, slots: int) -> None:
        self.inner = inner
        self._scheduler = scheduler
        self._count = slots
        self._empty()

    def _empty(self) -> None:
        # By digest, from the least recently used on. Empty slots are under their own numbers.
        self._slots = OrderedDict[object, int]((slot, slot) for slot in range(self._count))

    def launch(self, plan: StepPlan, previous: Launched | None = None) -> Launched:
        each = [self._scheduler.running[chunk.request_id].adapter for chunk in plan.chunks]
        if not (wanted := {adapter.digest: cast(Adapter, adapter) for adapter in each if adapter}):
            return self.inner.launch(plan, previous)
        try:
            slots = self._slots
            loads = {}
            for digest in filter(slots.__contains__, wanted):
                slots.move_to_end(digest)
            for digest, adapter in wanted.items():
                if digest not in slots:
                    slots[digest] = slots.popitem(last=False)[1]
                    loads[slots[digest]] = adapter
            chosen = [slots[adapter.digest] if adapter else NO_ADAPTER for adapter in each]
            self._scheduler.stats.adapter_loads += len(loads)
            return self.inner.launch(replace(plan, adapters=StepAdapters(chosen, loads)), previous)
        except BaseException:  # a slot may be half written
            self._empty()
            raise
