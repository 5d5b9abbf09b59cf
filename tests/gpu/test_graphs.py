"""The real bucket and padding code, on real CUDA graphs or on their stand-in."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import combinations
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from course.graders.replay import FakeGraph, HostSync, fake_cuda_graphs
from nanoserve.families.llama import Llama
from nanoserve.families.registry import FAMILIES
from nanoserve.runner.batch import build_batch
from nanoserve.runner.graphs import LayerGraphs, buckets
from nanoserve.runner.worker import Worker
from tests import checkpoints
from tests.gpu.cases import assert_same_as_reference, close, shuffled_chunks
from tests.gpu.device import ON_GPU, skip_unless_the_card_has, stands_in_for_gpu, triton_device
from tests.helpers import answer, greedy, random_ids, run, worker_of
from tests.lora import adapters

GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}


@pytest.fixture(autouse=True)
def device():
    with nullcontext() if ON_GPU else fake_cuda_graphs():
        yield triton_device()


@pytest.fixture
def graphed_engine(make_engine, device):
    """Its runners fail if they run the layers or the head in any way but by a graph."""

    def wake_with_graphs(worker):
        wake(worker)
        if not ON_GPU:
            worker._prepare_for_gpu()
        worker.model.forward = worker.model.logits = None

    def make(*model, **options):
        usual = {"num_blocks": 64, "max_num_seqs": 4, "max_model_len": 24}
        options = usual | {"max_num_batched_tokens": 8, "async_scheduling": True} | options
        with mock.patch.object(Worker, "wake", wake_with_graphs):
            return make_engine(*model, backend="triton", device=device, **options)

    wake = Worker.wake
    return make


@pytest.mark.parametrize("most", [1, 3, 20, 256, 1000, 5000])
def test_buckets_cover_every_size_with_little_padding(most):
    sizes = buckets(most)
    assert sizes[0] == 1 and sizes[-1] == most and len(sizes) < 50
    assert all(0 < b - a <= max(16, a / 8) for a, b in zip(sizes, sizes[1:], strict=False))  # noqa: RUF007


@torch.inference_mode()
def test_replay_equals_eager_over_changing_batches_and_padding_writes_nowhere(make_engine, device):
    model = worker_of(
        make_engine(backend="triton", device=device, num_blocks=4, enforce_eager=True)
    ).model
    pools = torch.randn(2, 90, 2, 4, 2, 16, device=device).repeat(2, 1, 1, 1, 1, 1, 1)  # all live
    eager, forward = (partial(model.forward, caches=pool.unbind()) for pool in pools)
    tables = torch.zeros((1, 4, 80), dtype=torch.int32, device=device)
    graphs, declined = LayerGraphs(forward, None, tables, 12, 320), []
    assert pools[0].equal(pools[1])
    for sizes in [
        [(9, 1), (4, 1), (0, 1), (30, 1)],
        [(3, 1), (17, 1), (8, 1)],
        [(319, 1)],
        [(5, 3), (0, 3), (7, 3)],
        [(2, 1), (11, 1), (6, 1)],
        [(5, 3), (6, 1)],
        [(2, 2), (6, 1), (1, 2), (0, 1)],
        [(300, 9), (6, 1)],
        [(5, 13)],
        [(1, 1)] * 5,
        [(1, 1)] * 4 + [(0, 2)],
    ]:
        batch = build_batch(shuffled_chunks(sizes, 4)[0], 4, torch.device(device))
        if (replayed := graphs(batch)) is None:
            declined.append(len(batch.token_ids))
            continue
        every_row = eager(replace(batch, needed_rows=None))
        torch.testing.assert_close(replayed, every_row, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(pools[1], pools[0], atol=1e-4, rtol=1e-4)
    assert declined == [13, 5, 6]


def test_an_engine_with_graphs_overlap_and_preemption_gives_the_references_answer(
    graphed_engine, make_engine
):
    engine = graphed_engine(num_blocks=6)
    del worker_of(engine).model.logits  # prompt logprobs need it
    assert_same_as_reference(engine, make_engine(backend="reference"))
    assert engine.stats.preemptions > 0 and engine.stats.cached_tokens > 0


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)
@pytest.mark.sampled("llama", "gpt2", "bloom", "gemma4_text", "gpt_oss", "qwen3_5_text")
def test_every_family(graphed_engine, make_engine, tmp_path, family):
    model = checkpoints.save_family(tmp_path, family, layers=2)
    params, prompt = greedy(3, logprobs=0), random_ids(13)
    (ours,), (theirs,) = (
        run(e, prompt, params)
        for e in (
            graphed_engine(model, max_num_seqs=1, max_num_batched_tokens=4),
            make_engine(model, backend="reference"),
        )
    )
    assert ours.token_ids == theirs.token_ids
    assert ours.outputs[0].cumulative_logprob == pytest.approx(
        theirs.outputs[0].cumulative_logprob, abs=1e-3
    )


def test_drafts_are_made_and_verified_in_graphs(graphed_engine, make_engine, tiny):
    engine = graphed_engine(
        max_num_seqs=2, speculative_model=tiny, num_speculative_tokens=3, async_scheduling=None
    )
    prompts, params = [random_ids(7), [3]], [greedy(9), greedy(7, temperature=1, seed=1)]
    ours, theirs = (run(e, prompts, params) for e in (engine, make_engine(backend="reference")))
    assert [out.token_ids for out in ours] == [out.token_ids for out in theirs]
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens > 8


def test_adapters_that_arrive_after_the_recording_are_replayed(graphed_engine, make_engine, tiny):
    first, second = (adapters.random_for(tiny, seed) for seed in (0, 1))
    engines = (
        graphed_engine(enable_lora=True, max_loras=1),
        make_engine(enable_lora=True, backend="reference"),
    )
    ours, theirs = (
        [
            out.outputs[0].cumulative_logprob
            for out in e.generate(
                [[5, 6]] * 3, greedy(2, logprobs=0), lora_request=[first, None, second]
            )
        ]
        for e in engines
    )
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert min(abs(a - b) for a, b in combinations(theirs, 2)) > 0.01


def test_new_weights_reach_the_kernels_and_any_graphs(make_engine, tiny, device):
    weights = {name: 1.5 * x for name, x in load_file(tiny / "model.safetensors").items()}
    sizes = {"num_blocks": 8, "max_num_seqs": 1, "max_num_batched_tokens": 2}
    engines = (
        make_engine(backend="triton", device=device, **sizes),
        make_engine(backend="reference"),
    )
    for engine in engines:
        engine.update_weights(weights)
    ours, theirs = (run(e, [5, 6], greedy(2, logprobs=0))[0].outputs[0] for e in engines)
    assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)


def test_seventeen_of_twenty_requests_and_one_at_the_longest_length(graphed_engine, make_engine):
    engine = graphed_engine(max_num_seqs=20, max_num_batched_tokens=20)
    prompts = [[i] for i in range(16)] + [random_ids(21)]
    params = [greedy(2)] * 16 + [greedy(None)]
    ours, theirs = (
        run(e, prompts, params)
        for e in (engine, make_engine(backend="reference", max_model_len=24))
    )
    assert [out.token_ids for out in ours] == [out.token_ids for out in theirs]
    assert len(ours[-1].token_ids) == 3


def check_each_linear_layer(engine, reference):
    """From now on, compare each layer's result with the reference's for the very same input.

    Rounding errors then do not build up from one layer to the next.
    """

    def checked(ours, theirs):
        def call(x, residual=None):
            expected = theirs(x.float().cpu(), None if residual is None else residual.float().cpu())
            result = ours(x, residual)
            close(result.cpu(), expected, roundings=4)  # as many as a gated layer has
            return result

        return call

    def check_part(part, reference_part, *names):
        for name in names:  # the parts are frozen
            linear = checked(getattr(part, name), getattr(reference_part, name))
            object.__setattr__(part, name, linear)

    ours = worker_of(engine).model
    theirs = worker_of(reference).model
    check_part(ours, theirs, "head")
    for layer, other in zip(ours.layers, theirs.layers, strict=True):
        check_part(layer.attention, other.attention, "qkv", "out")
        check_part(layer.mlp, other.mlp, "gate_up", "down")


@pytest.fixture
def check_16_bits(graphed_engine, make_engine, device):
    """A lone request needs no padding, so replay and eager run the same kernels on equal shapes."""

    def check(dtype):
        skip_unless_the_card_has(getattr(torch, dtype))
        options = {"dtype": dtype, "kv_cache_dtype": dtype, "num_blocks": 64, "max_model_len": 24}
        graphed = graphed_engine(max_num_seqs=1, **options)
        eager = make_engine(backend="triton", device=device, enforce_eager=True, **options)
        check_each_linear_layer(eager, make_engine(backend="reference", dtype=dtype))
        (ours,), (theirs,) = (
            run(e, random_ids(8), greedy(4, logprobs=259)) for e in (graphed, eager)
        )
        assert answer(ours) == answer(theirs), "replay differs from eager"

    return check


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_in_16_bits_replay_equals_eager_and_each_layer_follows_the_reference(check_16_bits, dtype):
    check_16_bits(dtype)


def test_the_16_bit_check_finds_a_replay_that_is_slightly_off(check_16_bits, monkeypatch):
    call = LayerGraphs.__call__

    def one_number_too_large(graphs, batch):
        hidden = call(graphs, batch)
        if batch.longest_chunk == 1:
            hidden[:, 0] *= 1.02
        return hidden

    monkeypatch.setattr(LayerGraphs, "__call__", one_number_too_large)
    with pytest.raises(AssertionError, match="replay differs from eager"):
        check_16_bits("bfloat16")


def test_the_16_bit_check_finds_a_fault_that_replay_and_eager_share(check_16_bits, monkeypatch):
    from nanoserve.backends.gpu import dense

    product = dense.product
    monkeypatch.setattr(dense, "product", lambda *given: product(*given) * 1.03)
    with pytest.raises(AssertionError, match="times the allowed error"):
        check_16_bits("bfloat16")


@stands_in_for_gpu
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_llama_layer_is_eight_kernels(graphed_engine, tmp_path, batch_invariant):
    def kernels(layers):
        model = checkpoints.save_family(tmp_path / str(layers), Llama, layers=layers)
        engine = graphed_engine(
            model, max_num_batched_tokens=2, batch_invariant=batch_invariant, dtype="float16"
        )
        graphs = worker_of(engine).graphs.layers._graphs.values()
        return [sum("empty" not in str(step[0]) for step in graph.steps) for graph in graphs]

    assert [two - one for one, two in zip(kernels(1), kernels(2), strict=True)] == [8, 8, 8]


@stands_in_for_gpu
@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize(("family", "launches"), [("qwen3_moe", 7), ("gpt_oss", 7), ("gemma4", 8)])
@torch.inference_mode()
def test_an_expert_layer_is_at_most_eight_launches(
    make_engine, tmp_path, family, launches, quantization
):
    """Gemma's router has a norm of its own."""
    kind = next(each for each in FAMILIES if each.model_type.startswith(family))
    settings = GEMMA_EXPERTS if family == "gemma4" else {}
    folder = checkpoints.save_family(tmp_path, kind, layers=2, **settings)
    engine = make_engine(folder, backend="triton", enforce_eager=True, quantization=quantization)
    model = worker_of(engine).model
    x = torch.randn(3, model.config.hidden_size)
    graph = FakeGraph()
    with torch.cuda.graph(graph, None, None, capture_error_mode=None):
        model.layers[-1].mlp.experts(x, x)
    assert sum("empty" not in str(step[0]) for step in graph.steps) == launches


@torch.inference_mode()
def test_with_splits_by_bounds_few_decodes_get_a_close_bound_and_prefill_no_graph(device):
    def forward(batch):
        return torch.full_like(batch.positions, batch.longest_context)

    tables = torch.zeros((1, 48, 20), dtype=torch.int32, device=device)
    graphs = LayerGraphs(forward, None, tables, 64, 5000, splits_by_bounds=True)

    def bound(sizes):
        replayed = graphs(build_batch(shuffled_chunks(sizes, 256)[0], 256, torch.device(device)))
        return None if replayed is None else int(replayed[0])

    assert [bound([(cached, 1)]) for cached in (0, 511, 512, 4096)] == [512, 512, 1024, 5000]
    assert bound([(9, 1), (2000, 1)]) == 2048
    assert bound([(9, 1)] * 33) == 5000
    assert bound([(9, 1), (0, 5)]) is None


def one_graph(forward):
    return LayerGraphs(forward, None, torch.zeros((1, 1, 9), dtype=torch.int32), 1, 4)


@stands_in_for_gpu
@pytest.mark.parametrize(
    "sync",
    [
        lambda x: x.max().item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1]),
    ],
)
@torch.inference_mode()
def test_the_stand_in_refuses_a_host_sync(sync):
    with pytest.raises(HostSync):
        one_graph(lambda batch: (sync(batch.lengths), batch.positions)[1])


@stands_in_for_gpu
def test_the_stand_in_freezes_what_python_computed():
    values, before = iter(range(9)), FakeGraph.replays
    graphs = one_graph(lambda batch: batch.positions + next(values))
    batch = build_batch(shuffled_chunks([(30, 1)], 4)[0], 4, torch.device("cpu"))
    assert [graphs(batch).item() for _ in range(2)] == [31, 31]
    assert FakeGraph.replays == before + 2
