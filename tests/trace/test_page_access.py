"""The page on a phone, in the dark, by keyboard alone, and through a link."""

import pytest

from nanoserve.trace import run_scenario
from tests.trace.helpers import DESKTOP, HOSTILE, PHONE, WORLDLY, scenario

# For each run of text on the page: its size, and the contrast with what is painted behind it.
TEXTS = """() => {
    const numbers = colour => colour.match(/[\\d.]+/g).map(Number);
    const behind = part => {
        const [r, g, b, alpha = 1] = numbers(getComputedStyle(part).backgroundColor);
        if (alpha === 1) return [r, g, b];
        return behind(part.parentElement).map((v, i) => v * (1 - alpha) + [r, g, b][i] * alpha);
    };
    const bar = part => {
        const {x, y, width, height} = part.getBoundingClientRect();
        const point = new DOMPoint(x + width / 2, y + height / 2);
        const paths = [...part.closest('.lane')?.querySelectorAll('path[fill]') ?? []];
        const within = p => p.isPointInFill(point.matrixTransform(p.getScreenCTM().inverse()));
        const path = paths.findLast(within);
        return path && !part.matches('.scale') && numbers(getComputedStyle(path).fill);
    };
    const light = rgb => [0.2126, 0.7152, 0.0722].reduce(
        (sum, weight, i) => sum + weight * ((rgb[i] / 255 + 0.055) / 1.055) ** 2.4, 0.05);
    return [...document.querySelectorAll('body *')]
        .filter(part => part.checkVisibility())
        .filter(part => [...part.childNodes].some(node => node.data?.trim()))
        .map(part => {
            const {color, fontSize} = getComputedStyle(part);
            const [ink, paper] = [light(numbers(color)), light(bar(part) || behind(part))];
            const contrast = Math.max(ink / paper, paper / ink);
            return {text: part.textContent, size: parseFloat(fontSize), contrast, paper};
        });
}"""
OVERPRINTED = """() => [...document.querySelectorAll('#ticks, .lane')].flatMap(lane => {
    const labels = [...lane.querySelectorAll('span:not([hidden])')];
    const boxes = labels.map(label => label.getBoundingClientRect());
    const meet = (a, b) => a.left < b.right && b.left < a.right
        && a.top + 2 < b.bottom - 2 && b.top + 2 < a.bottom - 2;
    return labels.filter((_, i) => boxes.slice(0, i).some(box => meet(box, boxes[i])));
}).map(label => label.textContent)"""
IN_SIGHT = """part => {
    const {left, top, bottom} = part.getBoundingClientRect();
    return [top + 3, bottom - 3].every(y => part.contains(document.elementFromPoint(left + 9, y)));
}"""


@pytest.fixture(scope="module")
def crowded():
    """More steps than columns can be numbered for, and more blocks than there can be cards for."""
    prompts = [" ".join(["fox"] * 270), HOSTILE, *WORLDLY]
    return run_scenario("chunked-prefill", prompts=prompts, max_tokens=1, num_blocks=128)


@pytest.fixture(scope="module")
def many():
    """400 requests, of which 200 run at a time, for two steps each."""
    prompts = ["needle" if i == 333 else "fox" for i in range(400)]
    options = {"num_blocks": 256, "max_num_seqs": 200, "max_num_batched_tokens": 256}
    return run_scenario("eviction", prompts=prompts, max_tokens=2, **options)


def is_scrolled_to(page, selector):
    """Whether it is in sight once the window shows the list that it is in."""
    entry = page.locator(selector).first
    position = page.evaluate("scrollY")
    entry.evaluate("entry => entry.parentElement.scrollIntoView({block: 'start'})")
    seen = entry.evaluate(IN_SIGHT)
    page.evaluate("y => scrollTo(0, y)", position)
    return seen


def in_sight(page, selector):
    return page.locator(selector).first.evaluate(IN_SIGHT)


def focused(page):
    return " ".join(page.evaluate("document.activeElement.innerText").split())


def tab_to(page, text):
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == text or focused(page).startswith(text):
            return
    pytest.fail(f"Tab never reaches {text}")


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_all_text_is_readable(show, crowded, size, theme):
    links = {
        scenario("speculation"): "#step=7&request=0",
        scenario("sliding-window"): "#step=10&block=0",
        scenario("kv-compression"): "#step=2&request=0",
        scenario("prefix-sharing"): "#step=1&request=1",
        crowded: "#step=45&request=1",
    }
    for trace, link in links.items():
        page = show(trace, size=size, theme=theme, link=link)
        texts = page.evaluate(TEXTS)
        assert [text for text in texts if text["size"] < 12 or text["contrast"] < 4.5] == []
        assert (texts[0]["paper"] < 0.1) == (theme == "dark")
        assert page.evaluate(OVERPRINTED) == []
        assert page.locator("#ticks span").count() >= 5
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]


def test_labels_are_fitted_again_when_the_window_narrows(show):
    page = show(run_scenario("sliding-window", max_tokens=38))
    assert page.locator("#rows .lane span").first.is_visible()
    page.set_viewport_size(PHONE)
    page.locator("#rows .lane span").first.wait_for(state="hidden")
    assert page.evaluate(OVERPRINTED) == []


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_what_a_click_opens_comes_into_view(show, size):
    for clicked, results in {
        "#findings button": ["#headline"],
        "#jumps button:has-text('preempted')": ["#headline", "#story > div"],
        "#memory": ["#headline"],
        "#rows button": ["#details h2", "#details .table"],
        "#pool .card:last-child": ["#details h2", "#details .card", "#pool .card:last-child"],
    }.items():
        page = show(scenario("preemption"), size=size)
        page.click(clicked)
        assert [part for part in [*results, "#forward"] if not in_sight(page, part)] == [], clicked


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_the_keyboard_reaches_everything_and_stepping_keeps_the_focus(show, size):
    page = show(scenario("preemption"), size=size)
    press = page.keyboard.press
    tab_to(page, "preempted")
    press("Enter")
    assert page.inner_text("#position") == "Step 7 of 14"
    tab_to(page, "request 2")
    for _ in range(4):
        press("ArrowDown")
    press("Enter")
    press("ArrowRight")
    assert focused(page) == "request 1" and page.inner_text("#details h2").startswith("Request 1")
    tab_to(page, "Close")
    press("Enter")
    assert page.is_hidden("#close") and page.evaluate("document.activeElement.id") == "story"
    tab_to(page, "Block 4")
    for key, state in [("Space", "cached"), ("ArrowRight", "cached"), ("Shift+ArrowLeft", "blank")]:
        press(key)
        assert focused(page).startswith("Block 4") and in_sight(page, ":focus")
        assert page.inner_text("#details h2").startswith(f"Block 4 is {state}")
    press("Escape")
    assert focused(page).startswith("Block 4") and page.is_hidden("#close")


def test_the_keyboard_chooses_among_small_squares(show, crowded):
    page = show(crowded, link="#step=40")
    tab_to(page, "block-id")
    page.keyboard.type("65")
    page.keyboard.press("ArrowUp")
    assert page.inner_text("#details h2").startswith("Block 66 is ")
    page.keyboard.press("Backspace")
    page.keyboard.press("Home")
    page.keyboard.type("1")
    assert page.inner_text("#details h2").startswith("Block 16 is ")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Delete")
    assert page.inner_text("#details h2").startswith("Block 6 is ")
    assert page.inner_text("#position").startswith("Step 40 ")
    assert page.evaluate("document.activeElement.id") == "block-id"


def test_a_block_that_cannot_be_shown_gets_a_message_and_no_other_is_shown(show, crowded):
    page = show(crowded)
    for typed, message in {
        "500": "There is no such block. The pool has blocks 0 to 127.",
        "1.5": "There is no such block.",
        "127": "Block 127 stays blank",
    }.items():
        page.fill("#block-id", "")
        page.keyboard.type(typed)
        assert page.inner_text("#block-message").startswith(message)
        assert page.is_hidden("#close")
    page.keyboard.press("Backspace")
    assert page.inner_text("#details h2").startswith("Block 12 is ")
    assert not page.inner_text("#block-message")


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_one_of_400_requests_comes_into_view(show, many, size):
    page = show(many, size=size, link="#step=3&request=370")
    assert in_sight(page, "#rows .chosen:has-text('Request 370')")
    assert is_scrolled_to(page, "#story .chosen")

    page = show(many, size=size, link="#step=3")
    page.click("#story button[data-request='290']")
    assert is_scrolled_to(page, "#rows .chosen:has-text('Request 290')")
    assert in_sight(page, ":focus")

    page = show(many, size=size)
    for first in (0, 200):
        page.click("#jumps button:has-text('finished')")
        assert in_sight(page, f"#story div:has([data-request='{first}'][data-what=finished])")
        assert is_scrolled_to(page, f"#rows .strip:nth-child({first + 1})")


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_a_search_finds_one_of_400_requests_by_text_or_id(show, many, size):
    page = show(many, size=size)
    press = page.keyboard.press
    tab_to(page, "search")
    page.keyboard.type("EEDLE")
    press("Home")
    page.keyboard.type("n")
    assert page.inner_text("#matches").startswith("1 of 400 requests")
    assert page.locator("#rows .strip:not([hidden]) b").all_text_contents() == ["Request 333 "]
    press("Enter")
    assert page.inner_text("#details h2").startswith("Request 333 ")
    assert in_sight(page, "#rows .chosen") and page.inner_text("#position").startswith("Step 1 ")
    page.fill("#search", "request 77")
    press("Enter")
    assert page.inner_text("#details h2").startswith("Request 77 ")
    page.fill("#search", "<b>")
    assert page.inner_text("#matches") == "No request matches."
    page.click("#story button[data-request='3']")  # which the search had hidden
    assert page.input_value("#search") == "" and is_scrolled_to(page, "#rows .chosen")


def test_tab_stops_once_in_each_list_of_400_requests(show, many):
    page = show(many)
    press = page.keyboard.press
    tab_to(page, "Request 0")
    for key in ("PageDown", "PageDown", "ArrowDown", "ArrowDown", "ArrowUp"):
        press(key)
    assert focused(page).startswith("Request 21 ") and in_sight(page, ":focus")
    press("Tab")
    assert focused(page) == "admitted"
    press("Shift+Tab")
    press("Enter")
    assert page.inner_text("#details h2").startswith("Request 21 ")
    tab_to(page, "request 21")
    press("Tab")
    assert focused(page) == "Close"


def test_the_squares_follow_a_change_of_theme(show, crowded):
    red = "document.querySelector('#pool canvas').getContext('2d').getImageData(5, 5, 1, 1).data[0]"
    page = show(crowded)
    assert page.evaluate(red) > 200
    page.emulate_media(color_scheme="dark")
    page.locator("#pool").evaluate("() => new Promise(requestAnimationFrame)")
    assert page.evaluate(red) < 150


def test_a_link_brings_back_the_step_and_the_choice(show):
    page = show(scenario("preemption"))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.click("#jumps button:has-text('preempted')")
    page.click("#rows button:has-text('Request 2')")
    page.wait_for_url(lambda url: url.endswith("#step=7&request=2"))
    page.click("#link")
    page.wait_for_selector("#link:text-is('Link copied')")
    assert page.evaluate("navigator.clipboard.readText()") == page.url
    page.reload()
    assert page.inner_text("#position") == "Step 7 of 14"
    assert page.inner_text("#details h2").startswith("Request 2 is waiting")
    page.evaluate("location.hash = 'step=start&block=3'")
    page.wait_for_selector("#details h2:text-is('Block 3 is blank')")
    assert page.inner_text("#position") == "Start"


def test_a_link_to_what_is_not_there_opens_the_first_step(show):
    page = show(scenario("preemption"), link="#step=99&block=-1&request=<img>%")
    assert page.inner_text("#position") == "Step 1 of 14" and page.is_hidden("#close")


def test_a_page_that_a_notebook_loads_while_it_is_hidden_has_all_its_numbers(show):
    numbers = "#ticks span, .lane span:not([hidden])"
    page = show(scenario("preemption"))
    expected = page.locator(numbers).all_text_contents()
    page.goto("about:blank")
    page.set_content(f"<div hidden>{scenario('preemption')._repr_html_()}</div>")
    page.evaluate("document.querySelector('div').hidden = false")
    frame = page.frames[-1]
    frame.wait_for_selector("#ticks span")
    assert frame.locator(numbers).all_text_contents() == expected


def test_a_notebook_offers_no_link(show):
    frame = show(scenario("preemption"), inline=True).frames[-1]
    frame.wait_for_selector("#ticks span")  # the page starts once its frame has a size
    frame.click("#forward")
    assert frame.inner_text("#position") == "Step 2 of 14" and frame.is_hidden("#link")
