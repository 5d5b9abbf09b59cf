"""The GPU branches of the ranks, against a stand-in for NCCL that waits as it does."""

import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from nanoserve.config import EngineConfig
from nanoserve.features.parallel.feature import config_of_rank
from nanoserve.features.parallel.lead import LeadWorker
from nanoserve.features.parallel.ranks import Rank, Ranks
from nanoserve.runner.worker import Launched
from nanoserve.step import StepPlan


class Nccl:
    """An abort ends the kernels at once, and returns when the graphs that hold them are gone."""

    Options = SimpleNamespace

    def __init__(self, *_):
        self.kernels_ended = threading.Event()
        self.graphs_gone = threading.Event()
        self.returned = False

    def name(self):
        return "nccl"

    def abort(self):
        self.kernels_ended.set()
        self.returned = self.graphs_gone.wait(20)


@pytest.fixture
def lead(monkeypatch):
    """Rank 0's runner, whose steps hang; its group; and the list of dead ranks."""
    monkeypatch.setattr(dist, "ProcessGroupNCCL", Nccl, raising=False)
    dead = []
    ranks = Ranks(
        Rank(index=0, size=1, local_index=0, local_size=1), dist.HashStore(), lambda: "".join(dead)
    )
    ranks.connect(torch.device("cuda", 0))
    group = ranks._data
    ranks.discard_graphs = group.graphs_gone.set
    hanging = Launched(
        StepPlan(()), None, torch.empty(0), [], [], lambda: group.kernels_ended.wait(20)
    )
    own = SimpleNamespace(launch=lambda *_: hanging, resolved=None, backend=None, limits=None)
    return LeadWorker(own, ranks, lambda: None), group, dead


def test_closing_discards_the_graphs_that_an_abort_waits_for(lead):
    runner, group, _ = lead
    runner.close()
    assert group.returned


@pytest.mark.parametrize(
    ("news", "seconds", "cause"), [("rank 1 ended", 99, "rank 1 ended"), ("", 0.1, "no answer")]
)
def test_a_step_that_waits_for_a_lost_rank_is_aborted(lead, monkeypatch, news, seconds, cause):
    runner, group, dead = lead
    launched = runner.launch(StepPlan(()))
    monkeypatch.setattr("nanoserve.features.parallel.ranks.STEP_SECONDS", seconds)
    dead.append(news)
    with pytest.raises(RuntimeError, match=cause):
        launched.wait()
    assert group.returned


def test_ranks_take_consecutive_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    rank = Rank(index=3, size=4, local_index=1, local_size=2)
    assert config_of_rank(EngineConfig(device="cuda:2"), rank).device == "cuda:3"
    with pytest.raises(ValueError, match=r"needs 2 GPUs .* from cuda:3 on"):
        config_of_rank(EngineConfig(device="cuda:3"), rank)
