"""The token that a slot is said to hold, against the KV that is really there."""

from collections import Counter

import pytest
import torch

from nanoserve.step import NULL_BLOCK
from nanoserve.trace import screen
from nanoserve.trace.last_holders import LastHolders
from nanoserve.trace.spelling import Speller
from nanoserve.trace.tables import NO_TABLE_NOTE, tables_of
from tests.helpers import worker_of
from tests.trace.helpers import POLICIES, experiment, lines, under_policy


def first_values(engine, table, block_id):
    """In the first layer, [slots, numbers]. These depend on nothing but the slot's token."""
    if table.packed is None:
        return worker_of(engine).caches[0][block_id, 1].flatten(1).float()
    layer = worker_of(engine).hooks[0].layers[0]
    pages = layer.packed[block_id]
    copy = layer.cache.new_zeros(len(pages), *layer.cache.shape[1:])
    blocks = torch.arange(len(pages))
    layer.pages.unpack(pages, layer.packing, copy, blocks)
    return layer.pages.read(copy, blocks, 1).flatten(1)


@pytest.fixture(scope="module")
def tokens_in():
    """Reads a block's tokens back from its values, by the nearest of an engine with no policy."""
    plain = experiment("kv-compression", kv_policy=None).engine
    plain.step()
    snapshot = plain.snapshot()
    (request,) = snapshot.running
    (table,) = tables_of(request, snapshot)
    known = torch.cat([first_values(plain, table, i) for i in table.blocks])[: request.computed]
    return lambda *block: [
        request.token_ids[i] for i in torch.cdist(first_values(*block), known).argmin(1)
    ]


@pytest.mark.parametrize("name", POLICIES)
def test_a_slot_holds_the_token_that_is_shown(name, tokens_in):
    engine, seen = under_policy(name), Counter()
    while engine.has_unfinished_requests():
        seen.update(event.kind for event in engine.step().events)
        snapshot = engine.snapshot()
        refs = Counter(i for request in snapshot.running for t in request.tables for i in t)
        for run in getattr(engine.session.scheduler.blocks, "_runs", {}).values():
            documents = run.blending._documents if run.blending else []  # held between its passes
            refs.update(i for document in documents for t in document.tables for i in t)
        assert all(block.refs == refs[block.id] for block in snapshot.blocks)
        for request in snapshot.running:
            tables = zip(tables_of(request, snapshot), request.contents, strict=True)
            slots = [
                (table.position(slot), token)
                for table in (table for table, own in tables if own.layer_group == 0)
                for depth, block_id in enumerate(table.blocks)
                if block_id != NULL_BLOCK
                for slot, token in zip(
                    table.slots(depth, request.computed),
                    tokens_in(engine, table, block_id),
                    strict=False,
                )
            ]
            assert all(at is None or request.token_ids[at] == token for at, token in slots)
            assert name == "rolling" or len(slots) == request.computed - request.contents[0].dropped
            seen["texts"] += sum(at is not None for at, _ in slots)
    assert seen[POLICIES[name][0]] and seen["texts"] > 100


def test_with_overlap_a_block_in_no_table_says_so():
    engine = under_policy("blend", async_scheduling=True)
    for _ in range(3):  # to the first step with another in flight
        engine.step()
    engine.add_request({"chunks": [[1, 2, 3, 4], [5, 6]]})
    engine.step()  # the step in flight blends the new document
    snapshot = engine.snapshot()
    listed = {block_id for request in snapshot.running for block_id in request.tables[0]}
    (spare,) = (block.id for block in snapshot.blocks if block.refs and block.id not in listed)
    assert lines(screen.block_details(spare, snapshot, Speller(engine), LastHolders()))[1:] == [
        NO_TABLE_NOTE
    ]


def test_a_report_tells_of_blending():
    report = under_policy("blend").step()
    assert "blended: its first 20 tokens, from 2 documents" in str(report)
