import pytest

from nanoserve import CachedBlock
from nanoserve.cache.eviction import ORDERS
from nanoserve.cache.layout import CacheLayout
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool
from nanoserve.request import Request
from nanoserve.sampling_params import SamplingParams
from nanoserve.step import NULL_BLOCK


def serve(manager, tokens):
    """Compute and free a prompt. Returns how many of its blocks were cached."""
    request = Request(id="", params=SamplingParams(), tokens=tokens, max_length=99)
    hit = manager.find_prefix(request)
    manager.admit(request, hit)
    manager.extend(request, request.num_unscheduled_tokens)
    manager.commit(request, len(tokens))
    manager.release(request)
    return len(hit[0])


@pytest.mark.parametrize("order", ORDERS)
def test_a_tail_is_evicted_before_its_head(order):
    manager = BlockManager(BlockPool(5, ORDERS[order]()), CacheLayout(2), caching=True)
    serve(manager, [1, 2, 3, 4, 5, 6, 7])
    serve(manager, [9, 9, 9, 9, 9])
    assert len(manager.pool.evicted) == 1
    assert serve(manager, [1, 2, 3, 4, 5, 6, 7]) == 2


@pytest.mark.parametrize(("order", "victim"), [("fifo", 0), ("lru", 1), ("lfu", 2)])
def test_each_order_picks_its_own_victim(order, victim):
    ranking, hits = ORDERS[order](), [0, 0, 0]
    for block in range(3):
        ranking.add(CachedBlock(id=block, hits=0, depth=0))
    for block in (1, 1, 0, 0, 2):
        ranking.remove(block)
        hits[block] += 1
        ranking.add(CachedBlock(id=block, hits=hits[block], depth=0))
    assert ranking.evict() == victim


def test_equal_hashes_with_other_tokens_are_no_hit():
    pool = BlockPool(1, ORDERS["lru"]())
    pool.make_findable(pool.take(), (b"name", 0), (1, 2), 0)
    assert pool.find((b"name", 0), (1, 2)) == 0
    assert pool.find((b"name", 0), (2, 1)) == NULL_BLOCK
