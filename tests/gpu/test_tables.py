"""Block tables on the device follow any sequence of batches, and little is sent to them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nanoserve.runner import tables
from nanoserve.step import NULL_BLOCK, Chunk

TABLE = st.lists(st.integers(NULL_BLOCK, 3), min_size=1, max_size=4).map(tuple)
BATCH = st.dictionaries(st.sampled_from("abcde"), st.tuples(TABLE, TABLE), min_size=1, max_size=3)


def chunks(batch):
    return [Chunk(name, 0, 1, (0,), own, (), None) for name, own in batch.items()]


@given(st.lists(BATCH, max_size=12))
def test_each_chunk_gets_its_own_tables(batches):
    kept = tables.DeviceTables(torch.zeros(2, 3, 4, dtype=torch.int32))
    for batch in batches:
        for rows, own in zip(kept.select(chunks(batch)).unbind(1), batch.values(), strict=True):
            for row, table in zip(rows.tolist(), own, strict=True):
                assert row[: len(table)] == [max(block, 0) for block in table]


def test_only_new_blocks_are_sent_even_if_a_neighbour_leaves(monkeypatch):
    kept, sent, upload = (
        tables.DeviceTables(torch.zeros(1, 2, 9, dtype=torch.int32)),
        [],
        tables.upload,
    )
    monkeypatch.setattr(tables, "upload", lambda *given: sent.append(given[-1]) or upload(*given))
    for batch in [
        {"a": ((1, 2),), "b": ((3, 4, 5),)},
        {"a": ((1, 2),), "b": ((3, 4, 5),)},
        {"b": ((3, 4, 5, 6),)},
        {"b": ((3, 4, 5, 6),), "c": ((7,),)},
    ]:
        kept.select(chunks(batch))
    assert sent == [[1, 2, 3, 4, 5], [], [6], [7]]


def test_a_failed_copy_is_made_again(monkeypatch):
    kept, batch = (
        tables.DeviceTables(torch.zeros(1, 1, 2, dtype=torch.int32)),
        chunks({"a": ((1, 2),)}),
    )
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(tables, "upload", None)
        kept.select(batch)
    assert kept.select(batch).tolist() == [[[1, 2]]]
