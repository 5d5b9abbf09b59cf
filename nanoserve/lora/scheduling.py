"""Keeps each step within `max_loras` adapters, and decides which slot each of them gets."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from nanoserve.lora.files import Adapter
from nanoserve.lora.slots import NO_ADAPTER, StepAdapters
from nanoserve.request import Request
from nanoserve.runner.executor import Executor
from nanoserve.runner.runner import Launched
from nanoserve.scheduler import Scheduler
from nanoserve.seams.scheduler import SchedulerHooks
from nanoserve.step import Chunk, StepPlan


@dataclass(frozen=True)
class WaitForSlot:
    """Later requests wait behind the one that needs a slot, so one is sure to become free."""

    slots: int
    others: SchedulerHooks

    def reason_to_wait(self, request: Request, running: Collection[Request]) -> str | None:
        if len({r.adapter.digest for r in (request, *running) if r.adapter}) > self.slots:
            return "max_loras other adapters are in use"
        return self.others.reason_to_wait(request, running)

    def shorten(self, request: Request, size: int, cause: str) -> tuple[int, str]:
        return self.others.shorten(request, size, cause)

    def can_plan_ahead(self, running: Collection[Request]) -> bool:
        return self.others.can_plan_ahead(running)

    def attachment(self, chunks: Sequence[Chunk], running: Mapping[str, Request]) -> object:
        return self.others.attachment(chunks, running)


class AssigningSlots:
    """An executor that adds to each plan its chunks' slots, and any adapters to load into them."""

    def __init__(self, inner: Executor, scheduler: Scheduler, slots: int) -> None:
        self.inner, self._scheduler, self._count = inner, scheduler, slots
        self._empty()

    def _empty(self) -> None:
        # By digest, from the least recently used on. Empty slots are under their own numbers.
        self._slots = OrderedDict[object, int]((slot, slot) for slot in range(self._count))

    def launch(self, plan: StepPlan, previous: Launched | None = None) -> Launched:
        each = [self._scheduler.running[chunk.request_id].adapter for chunk in plan.chunks]
        if not (wanted := {adapter.digest: cast(Adapter, adapter) for adapter in each if adapter}):
            return self.inner.launch(plan, previous)
        try:
            slots, loads = self._slots, {}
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
