"""The real bucket and padding code, on real CUDA graphs or on their stand-in."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from nanoserve.families.registry import FAMILIES
from nanoserve.loading import runners as setup
from nanoserve.runner.batch import build_batch
from nanoserve.runner.graphs import Graphs, buckets
from tests import checkpoints
from tests.gpu.cases import assert_same_as_reference, close, shuffled_chunks
from tests.gpu.device import ON_GPU, stands_in_for_gpu, triton_device
from tests.gpu.replay import FakeGraph, HostSync, fake_cuda_graphs
from tests.helpers import answer, greedy, random_ids, run, runner_of


@pytest.fixture(autouse=True)
def device():
    with nullcontext() if ON_GPU else fake_cuda_graphs():
        yield triton_device()


@pytest.fixture
def graphed_engine(make_engine, device):
    def make(*model, **options):
        options = {"num_blocks": 64, "max_num_seqs": 4, "max_model_len": 24, **options}
        engine = make_engine(
            *model, backend="triton", device=device, async_scheduling=True, **options
        )
        if not ON_GPU:
            setup.record_graphs(runner_of(engine), options["max_num_seqs"], engine.max_model_len)
        graphs = runner_of(engine).forward
        eager, engine.eager_chunks = graphs._forward, []
        graphs._forward = lambda batch: (
            engine.eager_chunks.append(batch.longest_chunk),
            eager(batch),
        )[1]
        return engine

    return make


@pytest.mark.parametrize("most", [1, 3, 20, 256, 1000, 5000])
def test_buckets_cover_every_size_with_little_padding(most):
    sizes = buckets(most)
    assert sizes[0] == 1 and sizes[-1] == most and len(sizes) < 50
    assert all(0 < b - a <= max(16, a / 8) for a, b in zip(sizes, sizes[1:], strict=False))  # noqa: RUF007


@torch.inference_mode()
def test_replay_equals_eager_over_changing_batches_and_padding_writes_nowhere(make_engine, device):
    model = runner_of(
        make_engine(backend="triton", device=device, num_blocks=4, enforce_eager=True)
    ).model
    pools = torch.randn(2, 90, 2, 4, 2, 16, device=device).repeat(2, 1, 1, 1, 1, 1, 1)  # all live
    eager, forward = (partial(model.forward, caches=pool.unbind()) for pool in pools)
    tables = torch.zeros((1, 4, 80), dtype=torch.int32, device=device)
    graphs = Graphs(forward, tables, 320, chunk_sizes=(1, 3))
    assert pools[0].equal(pools[1])
    served_eagerly = []
    graphs._forward = lambda batch: (served_eagerly.append(len(batch.starts) - 1), forward(batch))[
        1
    ]
    for sizes in [
        [(9, 1), (4, 1), (0, 1), (30, 1)],
        [(3, 1), (17, 1), (8, 1)],
        [(319, 1)],
        [(5, 3), (0, 3), (7, 3)],
        [(2, 1), (11, 1), (6, 1)],
        [(5, 3), (6, 1)],
        [(2, 2), (6, 1), (1, 2), (0, 1)],
        [(5, 4), (6, 1)],
        [(1, 1)] * 5,
    ]:
        batch = build_batch(shuffled_chunks(sizes, 4)[0], 4, torch.device(device))
        torch.testing.assert_close(graphs(batch), eager(batch), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(pools[1], pools[0], atol=1e-4, rtol=1e-4)
    assert served_eagerly == [2, 5]


def test_an_engine_with_graphs_overlap_and_preemption_gives_the_references_answer(
    graphed_engine, make_engine
):
    engine = graphed_engine(num_blocks=6, max_num_batched_tokens=8)
    assert_same_as_reference(engine, make_engine(backend="reference"))
    assert engine.stats.preemptions > 0 and engine.stats.cached_tokens > 0
    assert 1 not in engine.eager_chunks and len(engine.eager_chunks) < engine.stats.steps


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)
def test_every_family(graphed_engine, make_engine, tmp_path, family):
    model = checkpoints.save_family(tmp_path, family, layers=2)
    params, prompt = greedy(3, logprobs=0), random_ids(13)
    (ours,), (theirs,) = (
        run(e, prompt, params)
        for e in (graphed_engine(model, max_num_seqs=1), make_engine(model, backend="reference"))
    )
    assert ours.token_ids == theirs.token_ids
    assert ours.outputs[0].cumulative_logprob == pytest.approx(
        theirs.outputs[0].cumulative_logprob, abs=1e-3
    )


def test_drafts_are_verified_in_graphs(make_engine, tiny, device):
    options = {
        "num_blocks": 16,
        "max_num_seqs": 2,
        "max_model_len": 24,
        "num_speculative_tokens": 3,
    }
    engine = make_engine(backend="triton", device=device, speculative_model=tiny, **options)
    eager_chunks = []
    if not ON_GPU:
        setup.record_graphs(runner_of(engine), 2, 24, (1, 4))
    graphs = runner_of(engine).forward
    eager = graphs._forward
    graphs._forward = lambda batch: (eager_chunks.append(batch.longest_chunk), eager(batch))[1]
    prompts, params = [random_ids(7), [3]], [greedy(9), greedy(7, temperature=1, seed=1)]
    ours, theirs = (run(e, prompts, params) for e in (engine, make_engine(backend="reference")))
    assert [out.token_ids for out in ours] == [out.token_ids for out in theirs]
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens > 8 and eager_chunks == [7]


def test_seventeen_of_twenty_requests_and_one_at_the_longest_length(graphed_engine, make_engine):
    engine, prompts = graphed_engine(max_num_seqs=20), [[i] for i in range(16)] + [random_ids(21)]
    params = [greedy(2)] * 16 + [greedy(None)]
    ours, theirs = (
        run(e, prompts, params)
        for e in (engine, make_engine(backend="reference", max_model_len=24))
    )
    assert [out.token_ids for out in ours] == [out.token_ids for out in theirs]
    assert (len(ours[-1].token_ids), engine.eager_chunks) == (3, [21])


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

    ours, theirs = runner_of(engine).model, runner_of(reference).model
    ours.head = checked(ours.head, theirs.head)
    for layer, other in zip(ours.layers, theirs.layers, strict=True):
        for part, theirs, names in zip(layer, other, [("qkv", "out"), ("up", "down")], strict=True):
            for name in names:  # the parts are frozen
                object.__setattr__(part, name, checked(getattr(part, name), getattr(theirs, name)))


@pytest.fixture
def check_16_bits(graphed_engine, make_engine, device):
    """A lone request needs no padding, so replay and eager run the same kernels on equal shapes."""

    def check(dtype):
        options = {"dtype": dtype, "kv_cache_dtype": dtype, "num_blocks": 64, "max_model_len": 24}
        graphed = graphed_engine(max_num_seqs=1, **options)
        eager = make_engine(backend="triton", device=device, enforce_eager=True, **options)
        check_each_linear_layer(eager, make_engine(backend="reference", dtype=dtype))
        (ours,), (theirs,) = (
            run(e, random_ids(9), greedy(4, logprobs=259)) for e in (graphed, eager)
        )
        assert graphed.eager_chunks == [9]
        assert answer(ours) == answer(theirs), "replay differs from eager"

    return check


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_in_16_bits_replay_equals_eager_and_each_layer_follows_the_reference(check_16_bits, dtype):
    check_16_bits(dtype)


def test_the_16_bit_check_finds_a_replay_that_is_slightly_off(check_16_bits, monkeypatch):
    call = Graphs.__call__

    def one_number_too_large(graphs, batch):
        hidden = call(graphs, batch)
        if batch.longest_chunk == 1:
            hidden[:, 0] *= 1.02
        return hidden

    monkeypatch.setattr(Graphs, "__call__", one_number_too_large)
    with pytest.raises(AssertionError, match="replay differs from eager"):
        check_16_bits("bfloat16")


def test_the_16_bit_check_finds_a_fault_that_replay_and_eager_share(check_16_bits, monkeypatch):
    from nanoserve.backends.gpu import elementwise

    activate = elementwise.activate
    monkeypatch.setattr(elementwise, "activate", lambda *a, **k: activate(*a, **k) * 1.03)
    with pytest.raises(AssertionError, match="times the allowed error"):
        check_16_bits("bfloat16")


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
        Graphs(lambda batch: sync(batch.lengths), torch.zeros((1, 1, 1), dtype=torch.int32), 4)


@stands_in_for_gpu
def test_the_stand_in_freezes_what_python_computed():
    values, before = iter(range(9)), FakeGraph.replays
    graphs = Graphs(
        lambda batch: batch.positions + next(values), torch.zeros((1, 1, 9), dtype=torch.int32), 4
    )
    batch = build_batch(shuffled_chunks([(30, 1)], 4)[0], 4, torch.device("cpu"))
    assert [graphs(batch).item() for _ in range(2)] == [31, 31]
    assert FakeGraph.replays == before + 2
