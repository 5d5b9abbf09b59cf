"""What the page says, in headless Chromium."""

import re

import pytest

from nanoserve import Engine, SamplingParams
from nanoserve.trace import Recorder, run_scenario, screen
from nanoserve.trace.last_holders import LastHolders
from nanoserve.trace.spelling import CUT, CUT_DRAFT_NOTE, CUT_NOTE, Speller
from tests.trace.helpers import (
    ARABIC,
    DESKTOP,
    FAMILY,
    HOSTILE,
    PHONE,
    WORLDLY,
    experiment,
    record,
    reports,
    scenario,
    under_policy,
    writing_chinese,
)

CARDS_AT = """frames => frames.map(frame => {
    choose({frame});
    return [...document.querySelectorAll('#pool .card')].map(card => [
        card.classList[1],
        [...card.querySelectorAll('.slots span:not(.empty)')].map(s => s.textContent.trim()),
    ]);
})"""
UNCOVERED = """dot => {
    dot.scrollIntoView({block: 'center'});
    const {x, y, width, height} = dot.getBoundingClientRect();
    return document.elementFromPoint(x + width / 2, y + height / 2) === dot;
}"""
# An element's characters in the order in which they stand on the screen, from left to right.
AS_PAINTED = """part => {
    const walker = document.createTreeWalker(part, NodeFilter.SHOW_TEXT);
    const range = document.createRange();
    const found = [];
    while (walker.nextNode()) {
        for (let i = 0; i < walker.currentNode.length; i++) {
            range.setStart(walker.currentNode, i);
            range.setEnd(walker.currentNode, i + 1);
            found.push([range.getBoundingClientRect().x, range.toString()]);
        }
    }
    return found.sort((a, b) => a[0] - b[0]).map(([, character]) => character).join('');
}"""


def test_slider_keys_buttons_and_timeline_all_choose_the_step(show):
    page = show(scenario("preemption"))
    assert page.inner_text("#position") == "Step 1 of 14"
    slider = page.locator("#slider").bounding_box()
    page.mouse.move(slider["x"] + 70, slider["y"] + 8)
    page.mouse.down()
    page.mouse.move(slider["x"] + slider["width"] / 2, slider["y"] + 8, steps=3)
    page.mouse.up()
    assert page.inner_text("#position") == "Step 7 of 14"
    for key, shown in [
        ("ArrowRight", "Step 8 of 14"),
        ("Shift+ArrowLeft", "Start"),
        ("End", "Step 14 of 14"),
        ("ArrowRight", "Step 14 of 14"),
    ]:
        page.keyboard.press(key)
        assert page.inner_text("#position") == shown
    page.click("#jumps button:has-text('preempted')")
    assert page.inner_text("#story div").split()[:3] == ["request", "2", "preempted"]
    page.click("#back")
    assert page.inner_text("#headline").startswith("Step 6 spent 3")
    page.click("#rows .lane span:text-is('9')")
    assert "recompute" in page.inner_text("#story .chosen:has-text('positions 4..11')")
    assert page.inner_text("#headline").endswith("8 recompute, 1 decode")
    assert page.inner_text("#budget-now").endswith("9 of 32 spent")


def test_choosing_a_request_lights_up_its_blocks(show):
    page = show(scenario("prefix-sharing"))
    page.click("#rows button:has-text('Request 1')")
    lit = page.locator("#pool .lit b")
    assert lit.all_inner_texts() == ["Block 0", "Block 1", "Block 4", "Block 5"]
    assert page.locator("#details .table span").all_inner_texts() == ["0", "1", "4", "5"]
    page.click("#pool .card")
    assert page.inner_text("#details h2") == "Block 0 is shared: 3 refs, 2 cache hits"
    page.keyboard.press("Escape")
    assert lit.count() == 0


@pytest.mark.parametrize("name", ["preemption", "speculation", "sliding-window"])
def test_the_pool_is_the_engines_at_every_step(show, name):
    engine, snapshots = experiment(name).engine, []
    with Recorder(engine) as trace:
        while engine.has_unfinished_requests():
            engine.step()
            snapshots.append(engine.snapshot())
    page, decode = show(trace), engine.get_tokenizer().decode
    verified = re.findall(
        r"(\d+)→(\d+)", " ".join(page.locator("#rows .lane span").all_inner_texts())
    )
    assert sum(int(size) - 1 for size, _ in verified) == engine.stats.draft_tokens
    assert sum(int(gain) - 1 for _, gain in verified) == engine.stats.accepted_tokens
    backwards = page.evaluate(CARDS_AT, list(range(len(snapshots), 0, -1)))
    for shown, snapshot in zip(backwards, reversed(snapshots), strict=True):
        tokens = {block.id: block.token_ids for block in snapshot.blocks}
        for request in snapshot.running:
            for depth, block_id in enumerate(request.tables[0]):
                tokens[block_id] = request.token_ids[: request.computed][4 * depth : 4 * depth + 4]
        expected = [[b.status, decode(tokens[b.id]).split()] for b in snapshot.blocks]
        assert shown == expected + [["blank", []]] * (len(shown) - len(expected))


@pytest.mark.parametrize("name", ["pyramidkv", "both", "rolling", "worldly"])
def test_the_page_agrees_with_the_stepper(show, name):
    worldly = {"prompts": [*WORLDLY, f"{FAMILY}\N{COMBINING ENCLOSING KEYCAP}"], "max_tokens": 6}
    engine = experiment(**worldly).engine if name == "worldly" else under_policy(name)
    spell, past, printed = Speller(engine), LastHolders(), []

    def describe(report, snapshot):
        past.note(report, snapshot)
        if report.number in (1, 2, 5, 16) or not snapshot.running:
            texts = [screen.block_details(b.id, snapshot, spell, past) for b in snapshot.blocks]
            printed.append((report.number, zip(snapshot.blocks, texts, strict=True)))

    engine.session.watchers.append(describe)
    page = show(record(engine))
    assert len(printed) >= 4
    for frame, blocks in printed:
        (cards,) = page.evaluate(CARDS_AT, [frame])
        for block, text in blocks:
            slots = re.search(r"\|(.*)\|", text)
            texts = [text.strip() for text in slots[1].split("|")] if slots else []
            assert cards[block.id] == [block.status, texts]


def test_cached_blocks_show_text_as_it_was_typed(show):
    page = show(run_scenario("eviction", prompts=WORLDLY, max_tokens=1, num_blocks=32))
    page.keyboard.press("End")
    texts = page.locator("#pool .cached .slots").all_text_contents()
    assert not {"\N{REPLACEMENT CHARACTER}", "\\"} & set("".join(texts))
    assert texts[:3] == [f" Hi {FAMILY}{CUT}", *[f"{CUT}{FAMILY}{CUT}"] * 2]
    assert texts[7:11] == [" 你好。", f"今天{CUT}", f"{CUT}天下{CUT}", f"{CUT}下雪"]
    assert CUT_NOTE in page.inner_text("#pool-note")
    words = page.locator("#pool .slots").filter(has_text=ARABIC).locator("span")
    lefts = [word.bounding_box()["x"] for word in words.all()]
    assert len(lefts) == 4 and lefts == sorted(lefts, reverse=True)  # from right to left
    for number, prompt in enumerate(WORLDLY):
        page.click(f"#rows button:has-text('Request {number}')")
        assert page.text_content("#details .text").startswith(prompt)


def test_an_eviction_and_a_preemption_say_who_lost_which_blocks_and_for_whom(show):
    page = show(scenario("preemption"), link="#step=7")
    preempted, first, second = (
        " ".join(line.split()) for line in page.locator("#story > div").all_inner_texts()[:3]
    )
    assert preempted == (
        "request 2 preempted no block is free for request 0, "
        "so it gives up blocks 4, 5 and 8 and waits"
    )
    lost = "request 2 evicted its cached block {} is overwritten, to make room for request {}"
    assert [first, second] == [lost.format(8, 0), lost.format(5, 1)]
    notes = page.locator("#pool .card:has(.loss) :is(b, .loss)").all_inner_texts()
    assert notes == [
        *("Block 4", "given up by request 2"),
        *("Block 5", "taken from request 2"),
        *("Block 8", "taken from request 2"),
    ]


def test_speculation_shows_each_drafts_fate_and_the_steps_saved(show):
    page = show(scenario("speculation"), link="#step=7")
    assert page.inner_text("#findings").startswith("Speculation saved 11 steps.")
    assert page.locator("#story .accepted bdi").all_inner_texts() == ["four", "one"]
    assert page.locator("#story .rejected bdi").all_inner_texts() == ["four"]
    page.click("#findings button")
    assert page.locator("#story .accepted").count() == 3


@pytest.mark.parametrize(
    ("name", "saver", "held", "saved"),
    [
        ("kv-compression", "compression", [12, 4, 4, 5, 5, 5, 5, 6], [4] * 7),
        ("sliding-window", "the window", [3, 3, 2, 3] * 4 + [3, 3], sorted([1, 2, 3, 4] * 4)),
    ],
)
def test_the_memory_plot_shows_the_saving_and_has_a_key(show, name, saver, held, saved):
    page = show(scenario(name))
    assert page.inner_text("#findings").startswith(f"{saver.capitalize()} saved up to 4 blocks")
    key = page.locator("#memory-legend span").all_inner_texts()
    assert key == ["held by one request", f"saved by {saver}"]
    assert page.locator("#memory span.held").all_inner_texts() == list(map(str, held))
    assert page.locator("#memory span.saved").all_inner_texts() == list(map(str, saved))
    page.click("#findings button")
    assert re.search(r"(\d) blocks held during this step, in place of", page.inner_text("#step"))


def test_a_plot_names_the_limit_only_if_it_draws_it(show):
    page = show(scenario("preemption"))
    assert page.locator("#memory .limit").count() == 1
    assert page.inner_text("#memory-legend span:last-child") == "the whole pool"
    assert page.locator("#budget .limit").count() == 0 and not page.inner_text("#budget-legend")


def test_a_request_that_fails_is_shown_as_failed(show):
    engine = experiment(prompts=["The red fox"]).engine
    with Recorder(engine) as trace:
        engine.step()
        for cache in engine.session.core.worker.caches:
            cache.fill_(float("nan"))
        reports(engine)
    page = show(trace, link="#step=2&request=0")
    assert page.inner_text("#findings").startswith("1 request ended with an error.")
    assert page.inner_text("#details h2").startswith("Request 0 ended with an error at 4 tokens")
    assert "gains" not in page.inner_text("#story")


def test_prompts_and_titles_stay_text_on_the_page_and_in_a_notebook(show):
    engine = experiment(prompts=[HOSTILE], max_tokens=2).engine
    with Recorder(engine, title=HOSTILE, about=HOSTILE) as trace:
        reports(engine)
    for inline in (False, True):
        page = show(trace, inline=inline).frames[-1]
        page.click("#rows button")
        assert repr(HOSTILE)[1:-1] in page.text_content("#details")
        assert page.text_content("#about") == HOSTILE
        assert page.locator("img").count() == 0 and page.evaluate("window.hacked") is None


def test_a_busy_engine_with_overlap_siblings_aborts_and_two_tables(show, hybrid):
    folder, options = hybrid
    engine = Engine(folder, num_blocks=100, async_scheduling=True, **options)
    with Recorder(engine) as trace:
        for i in range(12):
            engine.add_request([i] * 20, SamplingParams(n=2, max_tokens=4))
        engine.step()
        snapshot = engine.snapshot()
        engine.abort_request("1")
        engine.abort_request(engine.add_request("gone before any step"))
        reports(engine)
    page = show(trace)
    page.click("#pool canvas", position={"x": 65, "y": 5})  # the fourth square
    assert page.inner_text("#details h2").startswith(f"Block 3 is {snapshot.blocks[3].status}")
    page.click("#rows button:has-text('Request 1.1')")
    (sibling,) = (request for request in snapshot.running if request.id == "1.1")
    blocks = [str(i) if i >= 0 else "\N{MULTIPLICATION SIGN}" for t in sibling.tables for i in t]
    assert page.locator("#details .table span").all_inner_texts() == blocks
    page.fill("#slider", "2")
    assert page.inner_text("#details h2").startswith("Request 1.1 was aborted at 21 tokens")
    assert "wasted" in page.inner_text("#story") and "request 12" in page.inner_text("#story")


def test_a_long_timeline_follows_the_step(show):
    page = show(run_scenario("eviction", prompts=["fox"] * 30, max_tokens=1))
    in_sight = """() => {
        const row = requests.at(-1).row, {x, y} = row.getBoundingClientRect();
        return row.contains(document.elementFromPoint(x + 9, y + 9));
    }"""
    assert not page.evaluate(in_sight)
    page.keyboard.press("End")
    assert page.evaluate(in_sight)
    page.click("#story div")
    assert page.inner_text("#details h2").startswith("Request 29 has ended")


def test_the_dots_of_one_step_stand_apart_and_a_step_says_where_evicted_kv_went(show):
    for size in (PHONE, DESKTOP):
        page = show(scenario("offloading"), size=size, link="#step=4&request=2")
        for kind in ("host_hit", "cache_hit"):
            assert page.locator(f"#rows .chosen circle.{kind}").evaluate(UNCOVERED), kind
    assert "request 1, and that KV moves to host memory" in page.inner_text("#story")


@pytest.mark.parametrize(
    ("name", "step", "note", "count"),
    [
        ("sliding-window", 2, "released by request 0", 1),
        ("kv-compression", 1, "given up by request 0", 8),
    ],
)
def test_the_pool_marks_the_blocks_that_a_window_or_compression_frees(
    show, name, step, note, count
):
    page = show(scenario(name), link=f"#step={step}")
    notes = page.locator("#pool .card:has(.loss) :is(b, .loss)").all_inner_texts()
    assert notes == [text for block in range(count) for text in (f"Block {block}", note)]


def test_a_step_in_which_nothing_ran_has_its_own_number_and_link(show):
    engine = experiment(prompts=["a b"]).engine
    with Recorder(engine) as trace:
        engine.step()
        engine.step()
        engine.abort_request("0")
        engine.step()
        engine.abort_request(engine.add_request("c"))
        engine.step()
        engine.add_request("d", SamplingParams(max_tokens=1))
        engine.step()
    page = show(trace, link="#step=2.1")
    assert page.locator("#ticks span").all_inner_texts() == ["start", "1", "2", "2.1", "2.2", "3"]
    assert page.inner_text("#position") == "Step 2.1 of 3"
    assert "abort after 2 tokens" in page.inner_text("#story")
    page.click("#forward")
    assert page.get_attribute("#link", "href") == "#step=2.2"


def test_an_escape_reads_from_left_to_right_beside_arabic(show):
    page = show(run_scenario("eviction", prompts=["مرحبا\n\nبكم"], max_tokens=1), link="#request=0")
    for selector in ("#rows button", "#details .text", "#pool .slots"):
        assert "\\n\\n" in page.locator(selector).first.evaluate(AS_PAINTED), selector


def test_drafts_that_are_parts_of_characters_are_spelled_and_have_a_key(show):
    page = show(record(writing_chinese().engine), link="#step=2")
    drafts = page.locator("#story .draft").all_inner_texts()
    assert drafts == [f"✓ {CUT}雪{CUT}", f"✓ {CUT}雪", f"✓ 雪{CUT}"]
    assert page.inner_text("#draft-key").startswith("✓ is an accepted draft, and ✗ a rejected")
    assert CUT_DRAFT_NOTE in page.inner_text("#draft-key")


def test_an_empty_trace_opens(show):
    with Recorder(experiment(prompts=[]).engine) as trace:
        pass
    assert show(trace).inner_text("#position") == "Start"
