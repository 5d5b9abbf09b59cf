"""KIVI's and Quest's stages in the CPU's fused kernel, over contexts of several segments."""

import pytest

from nanoserve.features.kv_policies.cpu_stages import CpuStages
from nanoserve.features.kv_policies.forward import _Step
from nanoserve.policies.kernels.cpu import CpuPages
from nanoserve.support.host import usable_cores
from tests import checkpoints
from tests.helpers import answer, greedy, random_ids, run, worker_of

pytestmark = pytest.mark.kernels

PROMPTS = [random_ids(600), random_ids(250, 1), [1]]
PARAMS = greedy(40, logprobs=3)
POLICIES = [
    "kivi:bits=4,group=32,residual=3",
    "kivi:bits=2,group=64,residual=0",
    "kivi:bits=2,group=16,residual=40",
    "quest:budget=320,dense_layers=1",
]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its five query heads for each KV head need two tiles."""
    shape = {"num_attention_heads": 10, "num_key_value_heads": 2, "head_dim": 64}
    return checkpoints.save(tmp_path_factory.mktemp("wide"), **shape, hidden_size=40)


@pytest.mark.parametrize("policy", POLICIES)
def test_fused_decodes_give_the_bits_of_separate_layers(make_engine, wide, monkeypatch, policy):
    separate = make_engine(wide, kv_policy=policy, block_size=128)
    worker_of(separate).model.fused = None
    expected = list(map(answer, run(separate, PROMPTS, PARAMS)))
    fused = make_engine(wide, kv_policy=policy, block_size=None, num_threads=usable_cores())
    for owner, slow in [(CpuPages, "attend"), (CpuPages, "unpack"), (CpuStages, "attend")]:
        monkeypatch.setattr(owner, slow, None)
    assert list(map(answer, run(fused, PROMPTS, PARAMS))) == expected


@pytest.mark.parametrize("policy", POLICIES[:3])
def test_attending_on_codes_equals_unpacking_them(make_engine, wide, monkeypatch, policy):
    attend, apart = CpuStages.attend, []

    def comparing(stages, bound, layer, queries):
        out = attend(stages, bound, layer, queries)
        work, dense = current
        apart.append((out - work.attend(layer, dense, queries)).abs().max() / out.abs().max())
        return out

    def noting(step, work, layer, dense, queries):
        current[:] = work, dense
        return attend_alone(step, work, layer, dense, queries)

    engine, current, attend_alone = (
        make_engine(wide, kv_policy=policy, block_size=None),
        [],
        _Step._attend_alone,
    )
    worker_of(engine).model.fused = None
    monkeypatch.setattr(CpuStages, "attend", comparing)
    monkeypatch.setattr(_Step, "_attend_alone", noting)
    run(engine, PROMPTS[:2], PARAMS)
    assert len(apart) > 100 and max(apart) < 1e-4
