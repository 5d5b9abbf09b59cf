"""The flash adapter, against stand-ins with flash-attn's documented signatures and rules."""

import importlib.machinery
import importlib.util
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import ModuleType

import pytest
import torch
from torch.nn.functional import pad

from nanoserve.backends.select import select_backend
from nanoserve.config import EngineConfig
from nanoserve.model.config import AttentionSpec
from nanoserve.model.ops import NO_SLOT
from nanoserve.runner.batch import build_batch
from tests.checkpoints import edit_json
from tests.gpu.cases import MIXED, check_attention, close, shuffled_chunks
from tests.gpu.device import triton_device
from tests.helpers import greedy, random_ids, run, worker_of


def paged_attention(q, k, v, starts, lengths, longest_q, table, scale, causal, window, cap, slopes):
    """The rules and the maths that versions 2 and 3 share."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert starts.dtype == lengths.dtype == table.dtype == torch.int32
    assert starts.is_contiguous() and all(x.stride(-1) == 1 for x in (q, k, v, table))
    assert k.shape == v.shape and k.ndim == 4 and q.ndim == 3 and q.shape[1] % k.shape[2] == 0
    assert q.shape[2] == k.shape[3] <= 256 and q.shape[2] % 8 == 0
    assert len(starts) - 1 == len(lengths) == len(table) and starts.diff().max() <= longest_q
    assert slopes is None or (slopes.dtype == torch.float32 and slopes.shape == q.shape[1:2])
    out = torch.zeros_like(q)
    for (start, end), length, pages in zip(pairwise(starts), lengths, table, strict=True):
        keys, values = (
            x[pages].flatten(0, 1)[:length].repeat_interleave(q.shape[1] // x.shape[2], 1).float()
            for x in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", q[start:end].float(), keys) * (
            scale or q.shape[2] ** -0.5
        )
        columns = torch.arange(length, device=q.device)
        back = columns[length - (end - start) :, None] - columns  # aligned at the bottom right
        scores = (scores / cap).tanh() * cap if cap > 0 else scores
        scores = scores if slopes is None else scores - slopes[:, None, None] * back.abs()
        hidden = (causal & (back < 0)) | ((window[0] >= 0) & (back > window[0]))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        unread = hidden.all(0)[:, None, None]
        out[start:end] = torch.einsum("hqk,khd->qhd", weights, values.masked_fill(unread, 0))
    return out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, softmax_scale=None,
    causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, block_table=None,
):  # fmt: skip
    """Version 2."""
    assert (
        k.shape[1] % 256 == 0 and cu_seqlens_k[0] == 0 and cu_seqlens_k.diff().max() <= max_seqlen_k
    )
    assert type(max_seqlen_q) is type(max_seqlen_k) is int
    rest = block_table, softmax_scale, causal, window_size, softcap, alibi_slopes
    return paged_attention(q, k, v, cu_seqlens_q, cu_seqlens_k.diff(), max_seqlen_q, *rest)


def flash_attn_with_kvcache(
    q, k_cache, v_cache, *, cache_seqlens=None, page_table=None, cu_seqlens_q=None,
    max_seqlen_q=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    """Version 3."""
    rest = page_table, softmax_scale, causal, window_size, softcap, None
    return paged_attention(q, k_cache, v_cache, cu_seqlens_q, cache_seqlens, max_seqlen_q, *rest)


def install_stand_in(monkeypatch, number):
    """Make this version of flash-attn the only one installed, or with None, none."""
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    if number:
        module = ModuleType("flash_attn_interface" if number[0] == "3" else "flash_attn")
        module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
        module.__version__ = number
        function = flash_attn_with_kvcache if number[0] == "3" else flash_attn_varlen_func
        setattr(module, function.__name__, function)
        monkeypatch.setitem(sys.modules, module.__name__, module)


@pytest.fixture
def install(monkeypatch):
    return partial(install_stand_in, monkeypatch)


@pytest.fixture
def build(make_engine):
    settings = {"backend": "flash", "device": triton_device(), "dtype": "float16", "num_blocks": 9}
    settings |= {"kv_cache_dtype": "auto", "block_size": None, "enforce_eager": True}
    return lambda *model, **options: make_engine(*model, **settings | options)


@pytest.mark.parametrize(
    ("version", "switches"),
    [
        ("2.8.3", {}),
        ("2.8.3", {"window": 8, "soft_cap": 2.0, "alibi_slopes": (0.5, 0.1, 0.02, 0.004)}),
        ("3.0.0", {"window": 8, "soft_cap": 2.0}),
    ],
)
def test_calls_keep_the_rules_and_give_the_references_values(install, version, switches):
    install(version)
    backend = select_backend(EngineConfig(backend="flash", device=triton_device()))
    spec = AttentionSpec(4, 2, 32, 0.3, **switches)
    check_attention(backend, spec, MIXED, torch.float16, block_size=backend.traits.min_block_size)


@pytest.mark.parametrize(
    ("version", "block_size"), [("2.8.3", 256), ("3.0.0", 16), ("installed", None)]
)
def test_an_engine_picks_the_block_size_and_generates(
    install, build, make_engine, version, block_size
):
    if version == "installed" and not any(
        map(importlib.util.find_spec, ["flash_attn", "flash_attn_interface"])
    ):
        pytest.skip("needs flash-attn")
    if version != "installed":
        install(version)
    engine, prompts = build(enforce_eager=version != "installed"), [random_ids(9), [1], [2]]
    assert block_size in (engine.session.limits.layout.block_size, None)
    ours, theirs = (run(e, prompts, greedy(3)) for e in (engine, make_engine(backend="reference")))
    assert [out.token_ids for out in ours] == [out.token_ids for out in theirs]


def test_a_model_drafting_for_itself_has_every_draft_accepted(install, build, tiny):
    install("3.0.0")
    engine = build(enforce_eager=True, speculative_model=tiny, num_speculative_tokens=2)
    run(engine, random_ids(14), greedy(4))
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens == 2


@pytest.mark.parametrize(
    ("version", "options", "message"),
    [
        ("2.8.3", {"block_size": 16}, "needs block_size=256"),
        ("2.8.3", {"dtype": "float32"}, "has no torch.float32"),
        ("3.0.0", {"kv_cache_dtype": "float32"}, "needs the cache in the model's"),
        ("2.5.9.post1", {}, "2.7 to 3, not 2.5.9"),
        (None, {}, "pip install --no-build-isolation flash-attn"),
    ],
)
def test_what_a_version_cannot_do_is_refused_by_name(install, build, version, options, message):
    install(version)
    with pytest.raises((ValueError, ImportError), match=message):
        build(**options)


@pytest.mark.parametrize("version", ["2.8.3", "3.0.0"])
@torch.inference_mode()
def test_a_batch_padded_for_a_graph_keeps_the_rules(install, build, version):
    install(version)
    runner = worker_of(build())
    chunks, _ = shuffled_chunks([(0, 1)] * 3, runner.limits.layout.block_size)
    batch = build_batch(chunks, runner.limits.layout.block_size, runner.backend.device)
    batch = replace(batch, needed_rows=None)  # all of them
    padded = replace(
        batch,
        token_ids=pad(batch.token_ids, (0, 1)),
        positions=pad(batch.positions, (0, 1)),
        slot_mapping=pad(batch.slot_mapping, (0, 1), value=NO_SLOT),
        starts=pad(batch.starts, (0, 1), value=3),
        lengths=pad(batch.lengths, (0, 1)),
        tables=pad(batch.tables, (0, 2, 0, 1)),
    )
    close(runner.forward(padded)[:3], runner.forward(batch))


def test_version_3_is_passed_over_on_a_card_that_it_is_not_built_for(install, build, monkeypatch):
    from nanoserve.backends.gpu import backend

    open_gpu = backend.open_gpu
    monkeypatch.setattr(backend, "open_gpu", lambda *a: open_gpu(*a)._replace(capability=(12, 0)))
    install("3.0.0")
    with pytest.raises(ImportError, match=r"pip install .*flash-attn"):
        build()


def test_an_odd_head_size_is_refused(install, build, tiny_copy):
    install("2.8.3")
    edit_json(tiny_copy / "config.json", head_dim=100)
    with pytest.raises(ValueError, match="no kernel for head size 100"):
        build(tiny_copy)
