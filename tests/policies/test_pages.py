"""Each back end's operations for policies, against dense attention under a mask."""

import pytest
import torch

from nanoserve.model.config import AttentionSpec
from nanoserve.policies.kernels.reference import Packing, SelectedPages, top_mask
from nanoserve.policies.kernels.select import pages_for
from tests.backends.test_contract import backend, close  # noqa: F401 (a fixture)
from tests.policies.oracle import quantised

SPEC, BLOCK, SLOTS = AttentionSpec(4, 2, 16, 0.25), 16, 75
pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("backend")]


@pytest.fixture
def paged(backend):  # noqa: F811
    """The operations; a cache of NaN; a table of scattered blocks; and each slot's place."""
    cache = backend.empty((8, *backend.block_shape(SPEC, BLOCK)), torch.float32).fill_(torch.nan)
    table, slots = torch.tensor([5, 1, 6, 3, 2], dtype=torch.int32), torch.arange(SLOTS)
    return pages_for(backend, SPEC), cache, table, table[slots // BLOCK] * BLOCK + slots % BLOCK


@pytest.mark.parametrize(
    ("queries", "tile", "page", "heads"), [(1, 1, 16, 2), (3, 1, 4, 2), (2, 1, 1, 4), (11, 4, 1, 1)]
)
def test_slots_that_are_not_picked_may_hold_nan(paged, queries, tile, page, heads):
    (pages, cache, table, places), first = paged, SLOTS - queries
    q, (keys, values) = torch.randn(queries, 4, 16), torch.randn(2, SLOTS, 2, 16)
    mask = torch.rand(-(-queries // tile), heads, -(-SLOTS // page)) < 0.5
    mask[..., 16 // page : 32 // page] = False

    slots, own = torch.arange(SLOTS), torch.arange(first, SLOTS)[:, None, None]
    start = (own - (own - first) % tile) // page * page
    seen = mask.repeat_interleave(tile, 0)[:queries].repeat_interleave(page, 2)[..., :SLOTS]
    seen = ((seen | (slots >= start)) & (slots <= own)).repeat_interleave(4 // heads, 1)
    scores = torch.einsum("qhd,khd->qhk", q, keys.repeat_interleave(2, 1)) * SPEC.scale
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    expected = torch.einsum("qhk,khd->qhd", weights, values.repeat_interleave(2, 1))

    unread = ~seen.any(0).unflatten(0, (2, 2)).any(1).T[..., None]  # [slots, KV heads, 1]
    pages.write(cache, places, *(x.masked_fill(unread, 777) for x in (keys, values)))
    cache[cache == 777] = torch.nan  # a store may saturate NaN itself
    assert pages.read(cache, table, 1)[16:32].isnan().all()
    close(
        pages.attend(q, cache, table, SelectedPages(mask, first, tile, page)), expected.flatten(1)
    )


@pytest.mark.parametrize("bits", [2, 4])
def test_a_packed_page_comes_back_within_half_a_step(paged, bits):
    (pages, cache, table, _), packing, kv = paged, Packing(bits, 16), torch.rand(32, 2, 2, 16)
    kv[:16, 0, 0, 0] = 0.5  # a constant group has a step of zero
    packed = packing.pack(kv)
    assert packed[0].numel() == packing.page_bytes(SPEC) == 2 * 2 * 16 * (16 * bits // 8 + 4)
    pages.unpack(packed, packing, cache, table[:2].long())
    restored = torch.stack([pages.read(cache, table[:2], part) for part in (0, 1)], dim=1)
    assert 0.3 < (restored - kv).abs().max() * (2**bits - 1) < 0.51
    # That bound is half of the widest possible step. Each number must also have its nearest code.
    keys = quantised(kv[:, 0].unflatten(0, (2, 16)), bits, 1).flatten(0, 1)
    keys[:16, 0, 0] = 0.5  # the oracle divides by the step of zero
    close(restored, torch.stack([keys, quantised(kv[:, 1], bits, 2)], dim=1), 1e-6)


def test_the_best_pages_are_those_with_the_highest_bound(paged):
    queries, keys = torch.randn(3, 4, 16), torch.randn(20, 4, 2, 16)  # [page, slot, KV head, size]
    rows, bounds = torch.randperm(20), torch.empty(20, 2, 32)
    bounds[rows] = torch.cat([keys.amax(1), keys.amin(1)], dim=2)
    products = queries.unflatten(1, (2, 2))[:, None, None] * keys[..., None, :]
    scores = products.amax(2).sum((3, 4)).transpose(1, 2)  # [queries, KV heads, pages]
    mask = paged[0].best_pages(queries, bounds, rows, 75, 4, 5)
    for i, earlier in enumerate([18, 19, 19]):
        assert mask[i, :, :earlier].equal(top_mask(scores[i, :, :earlier], 5))
        assert not mask[i, :, earlier:].any()
