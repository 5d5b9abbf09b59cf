"""The engine's GPU branches, on a pretend card."""

import importlib.util
import logging

import pytest
import torch
from safetensors.torch import load_file
from torch.fx.experimental import _config as meta_config
from torch.utils._python_dispatch import TorchDispatchMode

from nanoserve import Engine
from nanoserve.model.decoder import Decoder
from tests.checkpoints import edit_json
from tests.gpu.cases import PARAMS, PROMPTS
from tests.gpu.device import stands_in_for_gpu
from tests.gpu.fake_card import GB, META, FakeGpu
from tests.helpers import assert_idle, evict_all, greedy, run, worker_of
from tests.lora import adapters
from tests.policies import cases

pytestmark = stands_in_for_gpu
interpreter = pytest.importorskip("triton.runtime.interpreter")


def card(**properties):
    return FakeGpu(**properties).installed(interpreter.InterpretedFunction)


@pytest.fixture
def build(tiny_copy):
    edit_json(tiny_copy / "config.json", dtype="bfloat16")
    return lambda **options: Engine(
        tiny_copy, **{"load_format": "dummy", "max_num_seqs": 4, **options}
    )


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_no_tensor_is_left_on_the_cpu_and_no_step_blocks(build, caplog, quantization):
    with card() as gpu, caplog.at_level(logging.INFO):
        engine = build(max_num_batched_tokens=8, quantization=quantization)
        assert len(run(engine, PROMPTS, PARAMS)[0].token_ids) == 6
    assert "replay" in gpu.log and "triton back end" in caplog.text
    assert_idle(engine)


def test_a_draft_model_and_verification_replay_graphs_too(build, tiny_copy):
    with card() as gpu:
        engine = build(speculative_model=tiny_copy, num_speculative_tokens=2)
        gpu.log.clear()
        run(engine, [1, 2], greedy(7))
    assert engine.stats.accepted_tokens == 4
    assert gpu.log.count("replay") == 2 * gpu.log.count("launch")


def test_adapters_sleep_and_new_weights_keep_the_graphs(build, tiny):
    lora = adapters.random_for(tiny, 0)
    with card() as gpu:
        engine = build(max_num_batched_tokens=8, enable_lora=True)
        engine.sleep()
        engine.update_weights(load_file(tiny / "model.safetensors"))
        engine.wake_up()
        gpu.log.clear()
        engine.generate([[1, 2]] * 2, greedy(3), lora_request=[lora, None])
    assert gpu.log.count("replay") == 2 * gpu.log.count("launch") > 0
    assert engine.stats.adapter_loads == 1


class Operations(TorchDispatchMode):
    """Counts the operations that make work for the device, apart from copies to and from it."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        on_device = getattr(result, "device", None) == META
        self.count += on_device and not op.is_view and "empty" not in op.name()
        return result


@pytest.mark.parametrize("layers", [1, 6])
def test_any_step_is_two_replays_a_few_copies_and_one_wait(build, tiny_copy, layers):
    edit_json(tiny_copy / "config.json", num_hidden_layers=layers)
    with card() as gpu:
        engine, counts = build(max_num_batched_tokens=24, async_scheduling=False), []
        for size in (3, 60, 7):
            engine.add_request([1] * size, greedy(9, temperature=1, top_p=0.9))
        while engine.has_unfinished_requests():
            gpu.log.clear()
            gpu.kernels = 0
            with Operations() as operations:
                engine.step()
            assert gpu.log == ["launch", "replay", "replay", "wait"] and not gpu.kernels
            counts.append(operations.count)
    assert len(counts) > 9 and 0 < max(counts) <= 20, counts


@pytest.mark.parametrize("policy", [cases.ROLLING, *cases.POLICIES[-3:]], ids=cases.short)
def test_policies_leave_no_tensor_on_the_cpu(build, policy):
    # With a decode reader, kivi waits to learn which pages to unpack.
    with card(), meta_config.patch(meta_nonzero_assume_all_nonzero=True):
        engine = build(**cases.options(policy))
        assert len(run(engine, {"chunks": cases.CHUNKS}, greedy(18))[0].token_ids) == 18
    assert_idle(engine)


def test_the_card_notices_a_tensor_left_on_the_cpu():
    with card(), pytest.raises(AssertionError, match="mixes devices"):
        torch.empty(3, 2, device=META)[torch.arange(2)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "launch replays launch replays wait launch replays wait wait"),
        ({"async_scheduling": False}, " ".join(["launch replays wait"] * 3)),
        ({"enforce_eager": True}, "launch launch wait launch wait wait"),
    ],
)
def test_the_next_step_is_launched_before_the_last_is_read(build, options, expected):
    with card() as gpu:
        engine = build(**options)
        gpu.log.clear()
        run(engine, [1, 2], greedy(3))
    assert " ".join(gpu.log).replace("replay replay", "replays") == expected


@pytest.mark.parametrize(
    ("free", "options", "pool"),
    [
        (79 * GB, {"enforce_eager": True}, 72 * GB - 3 * GB),
        (79 * GB, {}, 72 * GB - 4 * GB),  # graphs hold a step's activations once more
        (79 * GB, {"gpu_memory_utilization": 0.5}, 40 * GB - 4 * GB),
        (10 * GB, {}, 10 * GB - 4 * GB - 2**29),  # others hold most of the card
    ],
)
def test_the_pool_takes_what_the_profiling_pass_leaves(build, free, options, pool):
    with card(free=free):
        limits = build(**options).session.limits
    assert limits.num_blocks == pool // limits.block_bytes


def test_running_out_of_memory_names_the_setting(build, monkeypatch):
    with card(), pytest.raises(MemoryError, match="raise gpu_memory_utilization"):
        build(gpu_memory_utilization=0.03)
    with card(), pytest.raises(MemoryError, match="lower kv_cache_memory_bytes"):
        build(kv_cache_memory_bytes=78 * GB)

    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    with card():
        engine = build()
        for owner, name, call in [
            (worker_of(engine), "forward", lambda: run(engine, [1], None)),
            (Decoder, "forward", build),
        ]:
            monkeypatch.setattr(owner, name, exhausted)
            with pytest.raises(
                MemoryError, match=r"Lower gpu_memory_utilization.*max_num_batched_tokens"
            ):
                call()
    assert_idle(engine)


def test_a_card_without_bfloat16_gets_float16(build):
    with card(capability=(7, 5)):
        assert worker_of(build()).model.head.layer.weight.dtype == torch.float16
        with pytest.raises(ValueError, match="has no bfloat16"):
            build(dtype="bfloat16")


def test_gemma_never_runs_in_float16_on_a_card(build, tiny_copy):
    edit_json(tiny_copy / "config.json", architectures=["Gemma2ForCausalLM"], model_type="gemma2")
    with card(capability=(7, 5)):
        assert worker_of(build()).model.head.layer.weight.dtype == torch.float32
        with pytest.raises(ValueError, match="overflow float16"):
            build(dtype="float16")


def test_fp8_needs_a_card_that_has_the_type(build):
    with card(capability=(8, 9)):
        assert build(kv_cache_dtype="fp8").session.limits.block_bytes * 2 == 16 * 256
    with card(capability=(8, 0)), pytest.raises(ValueError, match="'fp8' needs compute capability"):
        build(kv_cache_dtype="fp8")


def test_without_triton_a_gpu_gets_the_reference_and_a_warning(monkeypatch, caplog):
    from nanoserve.backends.select import select_backend
    from nanoserve.config import EngineConfig

    with card():
        monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
        assert select_backend(EngineConfig()).name == "reference"
    assert "Triton is not installed" in caplog.text


def test_a_cpu_refuses_the_triton_back_end(build, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match="needs a CUDA device"):
        build(backend="triton")


def test_blocks_go_to_the_host_and_back_without_a_wait(build):
    with card() as gpu:
        engine = build(kv_offloading_size=0.01, num_blocks=4, block_size=16)
        run(engine, [1] * 40, greedy(1))
        gpu.in_step = True  # so that a blocking copy is an error
        gpu.log.clear()
        evict_all(engine)
        engine.add_request([1] * 40, greedy(1))
        engine.session.scheduler.schedule()
    assert engine.stats.host_hit_tokens == 32 and "wait" not in gpu.log
