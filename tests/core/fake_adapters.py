"""Adapters as the scheduler's seams see them."""

from typing import NamedTuple

from nanoserve.seams.scheduler import NoSchedulerHooks

from nanoserve.features.lora.scheduling import ResidentAdaptersPass, WaitForSlot


class FakeAdapter(NamedTuple):
    digest: str


def adapter_seams(slots, max_running):
    """Keywords for a `Scheduler`."""
    return {
        "hooks": WaitForSlot(slots, NoSchedulerHooks()),
        "order": ResidentAdaptersPass(slots, max_running),
    }
