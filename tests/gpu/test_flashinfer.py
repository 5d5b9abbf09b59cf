"""The FlashInfer adapter: with the real library if it and a GPU are here, else with a stand-in."""

import importlib.util
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from course.graders.replay import fake_cuda_graphs
from nanoserve.backends.reference import ReferenceBackend
from nanoserve.backends.select import select_backend
from nanoserve.config import EngineConfig
from nanoserve.model.config import AttentionSpec
from nanoserve.runner.batch import build_batch
from nanoserve.runner.worker import Worker
from tests import checkpoints
from tests.gpu import fake_flashinfer
from tests.gpu.cases import MIXED, check_attention, close, shuffled_chunks
from tests.gpu.device import ON_GPU, stands_in_for_gpu, triton_device
from tests.gpu.fake_card import FakeGpu
from tests.helpers import greedy, random_ids, run, worker_of

REAL = ON_GPU and importlib.util.find_spec("flashinfer") is not None
records_graphs = pytest.mark.skipif(ON_GPU and not REAL, reason="a real graph needs FlashInfer")
SPEC = AttentionSpec(4, 2, 64, 0.2)
ONE_HEAD = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.fixture(autouse=True)
def library(monkeypatch):
    if not REAL:
        monkeypatch.setitem(sys.modules, "flashinfer", fake_flashinfer)


@pytest.fixture
def backend():
    backend = select_backend(EngineConfig(backend="flashinfer", device=triton_device()))
    with backend.running(), torch.inference_mode():
        yield backend


@pytest.fixture
def build(make_engine, monkeypatch):
    """Engines record graphs, also on a CPU, unless they are told not to."""
    wake = Worker.wake

    def wake_with_graphs(worker):
        wake(worker)
        if not worker.resolved.gpu and worker.resolved.uses_graphs:
            worker._prepare_for_gpu()

    monkeypatch.setattr(Worker, "wake", wake_with_graphs)
    usual = {"backend": "flashinfer", "device": triton_device(), "dtype": "float16"}
    usual |= {"kv_cache_dtype": "auto", "num_blocks": 16, "max_model_len": 24}
    usual |= {"max_num_seqs": 2, "max_num_batched_tokens": 8}
    with nullcontext() if ON_GPU else fake_cuda_graphs():
        yield lambda model, **options: make_engine(model, **usual | options)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return checkpoints.save(folder, "granite", attention_multiplier=0.0625, **ONE_HEAD)


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    """Nearly the target. Its queries are 16 times as large, and its scale makes up for that."""
    folder = tmp_path_factory.mktemp("draft")
    checkpoints.save(folder, "granite", attention_multiplier=0.0625 / 16, **ONE_HEAD)
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    weights["model.layers.0.self_attn.q_proj.weight"] *= 16
    weights["model.layers.0.mlp.down_proj.weight"] *= 0.7
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def random_step(backend, sizes, dtype=torch.float16):
    """A batch, its queries, and a cache whose first block, which no chunk owns, is NaN."""
    torch.manual_seed(0)
    chunks, blocks = shuffled_chunks(sizes, 16)
    batch = build_batch(chunks, 16, backend.device)
    cache = torch.randn(blocks, *backend.block_shape(SPEC, 16)).to(backend.device, dtype)
    cache[0] = torch.nan
    return batch, torch.randn(len(batch.token_ids), 4, 64).to(cache), cache


def assert_right(output, spec, queries, cache, batch):
    reference = ReferenceBackend(cache.device, 1).attention(spec, None)
    close(output, reference.attend(queries.float(), cache, batch.context(0)), roundings=3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("window", [None, 20])
def test_each_layer_of_a_group_gets_its_own_scale_and_cap(backend, monkeypatch, window, dtype):
    monkeypatch.delattr("nanoserve.backends.gpu.attention.attend")  # Triton may not step in
    changes = {}, {"scale": 0.05}, {"soft_cap": 2.0}
    specs = [replace(SPEC, window=window, **change) for change in changes]
    sizes = [*MIXED, (34, 5), (35, 1)]  # windows that start in a block's last and first slot
    batch, queries, cache = random_step(backend, sizes, dtype)
    for table, (cached, _) in zip(batch.tables[0], sizes, strict=True):
        if window:
            table[: max(0, cached - window + 1) // 16] = 0  # these blocks were released
    batch = replace(batch, attention_plans=backend.planner(specs, [cache] * 3)(batch, None))
    for spec in specs:
        output = backend.attention(spec, None).attend(queries, cache, batch.context(0))
        assert_right(output, spec, queries, cache, batch)


def test_a_batch_without_a_plan_goes_to_triton(backend):
    check_attention(backend, SPEC, [(20, 1), (0, 3)], torch.float16)


def test_a_window_with_sinks_goes_to_triton(backend):
    spec = replace(SPEC, window=8, sinks=2)
    batch, queries, cache = random_step(backend, [(40, 2)])
    batch = replace(batch, attention_plans=backend.planner([spec], [cache])(batch, None))
    output = backend.attention(spec, None).attend(queries, cache, batch.context(0))
    assert_right(output, spec, queries, cache, batch)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"), [(32, 8, 128), (32, 32, 128), (64, 1, 64), (16, 8, 256)]
)
def test_the_workspaces_hold_the_plans_of_large_models_graphs(backend, heads, kv_heads, head_size):
    spec = AttentionSpec(heads, kv_heads, head_size, 1.0)
    cache = backend.empty((1, *backend.block_shape(spec, 16)), torch.float16)
    planner, (batch, *_) = backend.planner([spec], [cache]), random_step(backend, [(0, 1)])
    for rows, chunks in [(8192, 256), (512, 256), (256, 256), (256, 48), (1, 1)]:
        unfilled = replace(
            batch,
            token_ids=pad(batch.token_ids, (0, rows - 1)),
            tables=batch.tables.new_zeros((1, chunks, 4)),
            host_starts=[0] * (chunks + 1),
            host_lengths=[[0] * chunks],
        )
        assert list(planner(unfilled, (rows, chunks))[0]) == [spec]  # a plan that overflows raises


@records_graphs
def test_graphs_replay_mixed_and_padded_steps_with_windows(build, make_engine, tmp_path):
    shape = ONE_HEAD | {"num_hidden_layers": 2, "head_dim": 64, "sliding_window": 4}
    model = checkpoints.save(tmp_path, "gemma2", attn_logit_softcapping=2.0, **shape)
    engine, steps = build(model, async_scheduling=True), []
    runner = worker_of(engine)
    graphs, runner.planner = runner.graphs.layers, None

    def replay(batch):
        steps.append(batch.host_starts)
        hidden = graphs(batch)
        assert hidden is not None, "a step ran eagerly"
        return hidden

    replay.discard, runner.graphs.layers = graphs.discard, replay
    prompts, params = [[5], random_ids(12)], [greedy(3, logprobs=0), greedy(3, logprobs=0)]
    reference = make_engine(model, backend="reference")
    for ours, theirs in zip(*(run(e, prompts, params) for e in (engine, reference)), strict=True):
        assert ours.token_ids == theirs.token_ids
        expected = theirs.outputs[0].cumulative_logprob
        assert ours.outputs[0].cumulative_logprob == pytest.approx(expected, abs=0.02)
    assert runner.limits.layout.windows == (4, None)
    assert steps == [[0, 1, 8], [0, 1, 6], [0, 1, 2], [0, 1]]  # the second has padding rows


def drafted(engine):
    """The answer, and how many drafts were accepted and made."""
    outputs = run(engine, [random_ids(7)], greedy(14))
    return outputs[0].token_ids, engine.stats.accepted_tokens, engine.stats.draft_tokens


@pytest.fixture
def speculate(build, target, draft):
    drafting = {"speculative_model": draft, "num_speculative_tokens": 2}
    return lambda **options: drafted(build(target, **drafting | options))


@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=records_graphs)])
def test_acceptance_equals_the_reference_back_ends(speculate, eager):
    _, accepted, made = expected = speculate(backend="reference")
    assert speculate(enforce_eager=eager) == expected and made / 2 < accepted < made


def test_sharing_wrappers_would_show_only_as_lower_acceptance(speculate, backend, monkeypatch):
    make, planners = type(backend).planner, []

    def share_the_first(self, layers, caches):
        planners.append(make(self, layers, caches))
        return lambda *step: [dict.fromkeys(layers, *plan.values()) for plan in planners[0](*step)]

    monkeypatch.setattr(type(backend), "planner", share_the_first)
    shared, expected = speculate(enforce_eager=True), speculate(backend="reference")
    assert shared[0] == expected[0] and shared[1] < expected[1]


@stands_in_for_gpu
@pytest.mark.parametrize("eager", [True, False])
def test_planning_never_waits_for_the_gpu(make_engine, target, eager):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    options = {"dtype": "float16", "kv_cache_dtype": "auto", "load_format": "dummy"}
    options |= {"max_num_seqs": 2, "max_num_batched_tokens": 8, "enforce_eager": eager}
    with FakeGpu().installed(interpreter.InterpretedFunction) as gpu:
        engine = make_engine(target, backend="flashinfer", **options)
        gpu.log.clear()
        run(engine, [[1], [2, 3]], greedy(3))
    assert gpu.log.count("wait") == gpu.log.count("launch") == 3
    assert ("replay" in gpu.log) != eager


@pytest.mark.parametrize(
    ("family", "settings", "options", "message"),
    [
        ("llama", {}, {"dtype": "float32"}, "has no torch.float32"),
        ("llama", {}, {"kv_cache_dtype": "bfloat16"}, "needs the cache in the model's"),
        ("llama", {}, {"batch_invariant": True}, "the same bits in every batch"),
        ("llama", {"head_dim": 96}, {}, "no kernel for head size 96"),
        ("llama", {"head_dim": 192}, {}, "no kernel for head size 192"),
        ("bloom", {}, {}, "lacks the model's ALiBi"),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 64}, {}, "this model's learned sinks"),
    ],
)
def test_what_it_cannot_do_is_refused(build, tmp_path, family, settings, options, message):
    with pytest.raises(ValueError, match=f"backend='flashinfer'.*{message}"):
        build(checkpoints.save(tmp_path, family, **ONE_HEAD | settings), **options)


def test_an_old_or_missing_library_is_refused(build, target, monkeypatch):
    monkeypatch.setattr("flashinfer.__version__", "0.6.12.post1")
    with pytest.raises(ValueError, match=r"0\.7\.8 or later, not 0\.6\.12"):
        build(target)
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(ImportError, match="pip install flashinfer-python"):
        build(target)
