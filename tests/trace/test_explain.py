from dataclasses import replace
from xml.etree import ElementTree

import pytest

from nanoserve.outputs import Delta
from nanoserve.step import NULL_BLOCK, format_blocks
from tests.trace.helpers import HOSTILE, experiment, lines, reports, under_policy


def test_a_report_says_who_ran_what_and_how_the_budget_went():
    report = reports(experiment("chunked-prefill").engine)[1]
    (event,), (delta,) = report.events, report.deltas
    assert lines(str(report)) == [
        "Step 2 spent 8 of its budget of 8 tokens: 1 decode, 7 prefill",
        f"request 1 chunked: {event.reason}",
        "request 0 decode: position 5, reads its newest token",
        "request 1 prefill: positions 3..9, reads its prompt",
        f"request 0 gained: {delta.text!r}",
    ]
    assert repr(report) == "StepReport(step 2, 8 of 8 tokens, 1 event)"


def test_a_verifying_step_names_its_drafts_and_ends_with_the_finish():
    *_, report = reports(experiment("speculation").engine)
    (chunk,), rows = report.plan.chunks, lines(str(report))[1:]
    assert rows[0].endswith(f"checks drafts: ids {list(chunk.token_ids[1:])}")
    assert [row.split()[2] for row in rows] == ["verify:", "gained:", "drafted:", "finished:"]


def test_an_idle_step_and_a_chunk_that_outlives_its_request_are_explained():
    engine = experiment(prompts=["a b", "c d"], async_scheduling=True).engine
    engine.step()
    engine.abort_request("1")
    assert "request 1 wasted: position 2, in vain: it has already ended" in lines(
        str(engine.step())
    )
    reports(engine)
    assert str(engine.step()) == "Nothing ran"


@pytest.mark.parametrize("policy", ["rolling", "snapkv", "pyramidkv", "kivi", "both"])
def test_every_block_that_a_running_request_gives_up_is_named(policy):
    engine = under_policy(policy)
    named = 0
    while engine.has_unfinished_requests():
        report = engine.step()
        after = {request.id: request.tables for request in engine.snapshot().running}
        for chunk in report.plan.chunks:
            if chunk.request_id not in after:
                continue
            kept = set().union(*after[chunk.request_id], [NULL_BLOCK])
            gone = set().union(*chunk.tables) - kept
            own = [event for event in report.events if event.request_id == chunk.request_id]
            events = [event for event in own if event.kind in ("released", "compressed")]
            given_up = {block for event in events for block in event.blocks}
            # A block may be filled with survivors and packed in one step, and never be in a table.
            assert gone == given_up or (policy == "both" and gone < given_up)
            assert not given_up & kept
            assert all(format_blocks(e.blocks) in e.reason for e in events if e.blocks)
            named += len(gone)
    assert named


def test_output_stays_text_in_a_terminal_and_in_a_notebook():
    delta = Delta(
        request_id="0", index=1, text=HOSTILE, token_ids=[1], logprobs=None, finish_reason=None
    )
    report = replace(experiment().engine.step(), deltas=[delta])
    assert lines(str(report))[-1] == f"request 0.1 gained: {HOSTILE!r}"
    tree = ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
    rows = [[cell.text for cell in row] for row in tree.iter("tr")]
    assert rows[-1] == ["request 0.1", "gained", repr(HOSTILE)]
    assert len(rows) == len(report.events) + len(report.plan.chunks) + 1


def test_snapshots_have_short_reprs():
    engine = experiment("prefix-sharing", max_num_seqs=2).engine
    engine.step()
    snapshot = engine.snapshot()
    blocks = "4 held, 2 shared, 0 cached, 10 blank"
    assert repr(snapshot) == f"Snapshot(2 running, 1 waiting; blocks: {blocks})"
    assert repr(snapshot.blocks[0]) == "BlockState(0, shared, 2 refs)"
    request = "RequestState(1, 14 of 15 tokens computed, tables ((0, 1, 4, 5),))"
    assert repr(snapshot.running[1]) == request
