"""A MemoryError inside an operation of the pool leaves the pool as it was."""

import copy

import pytest

from nanoserve.cache.pool import BlockPool, LeastRecentlyUsed


class Full(list):
    def append(self, _):
        raise MemoryError

    extend = __iadd__ = append


OPERATIONS = {
    "evict": (lambda pool: pool.take(), "evicted"),
    "release": (lambda pool: pool.release(2), "_blank"),
    "forget": (lambda pool: pool.forget_all(), "_blank"),
}


def state(pool):
    return copy.deepcopy(
        [pool.num_free, pool.blocks, pool.index, [*pool._blank], vars(pool._order)]
    )


@pytest.mark.parametrize(("operation", "growing"), OPERATIONS.values(), ids=OPERATIONS)
def test_an_operation_that_cannot_allocate_changes_nothing(operation, growing):
    pool = BlockPool(3, LeastRecentlyUsed())
    for block in [pool.take() for _ in range(3)]:
        pool.make_findable(block, (bytes([block]), 0), (block,), 0)
    for block in (0, 1):  # the third is never written
        pool.blocks[block].written = True
        pool.release(block)
    before = state(pool)
    setattr(pool, growing, Full())
    with pytest.raises(MemoryError):
        operation(pool)
    assert state(pool) == before
