"""No one request can stall the server or exhaust its memory, and real requests fit the limits."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanoserve import Engine, SamplingParams
from nanoserve.server import intake, protocol
from nanoserve.server.batch import run_batch
from nanoserve.server.errors import ApiError
from nanoserve.server.json_text import Rows, json_pieces, read_object, to_json
from nanoserve.server.limits import MAX_BODY, MAX_JSON_PARTS, MAX_LOGPROBS, MAX_TOKENS, fit_reply
from nanoserve.server.logprobs import LogprobFormat
from nanoserve.session.session import Session
from nanoserve.text import sandbox
from tests.checkpoints import edit_json
from tests.helpers import assert_idle, random_ids
from tests.server.serving import (
    CHAT,
    ENDLESS,
    HELLO,
    OPTIONS,
    SHORT,
    TEXT,
    events,
    held_up,
    post,
    refusal,
    serve,
    wait_for,
    within,
)

SCORED = {"prompt": random_ids(1000), "echo": True, "logprobs": 20, "max_tokens": 1}
LONG_CONTEXT = 2**17


def compact(body):
    return json.dumps(body, separators=(",", ":")).encode()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, SCORED),
        (TEXT, SCORED | {"stream": True}),
        (TEXT, ENDLESS | {"logprobs": 20}),
        (CHAT, {"messages": HELLO, "max_tokens": 900, "logprobs": True, "top_logprobs": 20}),
    ],
)
def test_a_reply_that_would_be_too_large_is_refused_before_any_work(served, path, body):
    steps = served.engine.stats.steps
    with within():
        status, message = refusal(served, path, body | {"n": 256})
    assert status == 400 and f"log-probabilities, and the limit is {MAX_LOGPROBS}" in message
    assert served.engine.stats.steps == steps


@pytest.mark.parametrize(
    ("count", "length", "settings"),
    [
        (256, 4096, {"logprobs": 1, "prompt_logprobs": 1, "max_tokens": 1}),  # lm-eval's scoring
        (64, 2048, {"logprobs": 10, "prompt_logprobs": 10, "max_tokens": 0}),
        (1, 100, {"logprobs": 20, "max_tokens": None}),
        (1, 100, {"logprobs": 20, "max_tokens": 10**9}),
        (1, 2000, {"n": 256, "max_tokens": 32768}),  # many tries at a hard problem
        (1, 120_000, {"n": 64, "max_tokens": None}),
    ],
)
def test_what_harnesses_ask_for_is_within_the_limits(count, length, settings):
    params = SamplingParams(**settings)
    assert fit_reply([range(length)] * count, params, LONG_CONTEXT) == params


def test_a_chat_without_a_token_limit_gets_the_longest_reply_that_fits():
    params = SamplingParams(n=8, logprobs=20, max_tokens=None)
    assert fit_reply([range(100)], params, LONG_CONTEXT).max_tokens == MAX_LOGPROBS // (8 * 21)
    params = SamplingParams(n=256, max_tokens=None)
    assert fit_reply([range(100)], params, LONG_CONTEXT).max_tokens == MAX_TOKENS // 256 - 100
    with pytest.raises(ApiError, match=f"each choice's prompt, and the limit is {MAX_TOKENS}"):
        fit_reply([range(100_000)], params, LONG_CONTEXT)


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_is_built_as_it_is_read_and_holds_up_nobody(served, monkeypatch, stream):
    """It is 90 MB, and several times that as lists and dicts."""
    format_row, rows = LogprobFormat._by_name, []
    monkeypatch.setattr(LogprobFormat, "_by_name", lambda *a: rows.append(1) or format_row(*a))
    with within(), closing(served.send(TEXT, SCORED | {"n": 140, "stream": stream})) as large:
        assert len(large.getresponse().read(2**20)) == 2**20
        assert served.ask(TEXT, SHORT)[0] == 200
    served.wait_until_idle()
    assert 1000 < len(rows) < 140_000 / 4


def test_a_batch_writes_a_large_result_as_it_is_made(tiny, tmp_path, monkeypatch):
    source = tmp_path / "in.jsonl"
    target = tmp_path / "out.jsonl"
    source.write_text(json.dumps(SCORED | {"n": 2}))
    format_row = LogprobFormat._by_name
    sizes = []

    def note_size(*args):
        sizes.append(target.stat().st_size)
        return format_row(*args)

    monkeypatch.setattr(LogprobFormat, "_by_name", note_size)
    run_batch(source, target, str(tiny), OPTIONS | {"backend": "reference"})
    assert sizes[-1] > 0.8 * target.stat().st_size
    assert len(json.loads(target.read_text())["response"]["body"]["choices"]) == 2


def test_a_reply_of_many_blocks_arrives_whole(served):
    whole = served.answer(TEXT, SCORED | {"n": 2, "seed": 0})["choices"]
    chunks = events(served.ask(TEXT, SCORED | {"n": 2, "seed": 0, "stream": True})[1])
    assert [chunk["choices"][0] for chunk in chunks] == whole
    assert [len(column) for column in whole[1]["logprobs"].values()] == [1001] * 4


def test_the_engines_thread_neither_checks_prompts_nor_names_tokens(served, monkeypatch):
    threads = {"step_jobs": [], "decode": [], "_check_params": []}

    def record(owner, name):
        function = getattr(owner, name)

        def recorded(*args, **keywords):
            threads[name].append(threading.get_ident())
            return function(*args, **keywords)

        monkeypatch.setattr(owner, name, recorded)

    engine = served.engine
    for owner, name in zip(
        (engine.session, engine.get_tokenizer(), engine.session.inputs), threads, strict=True
    ):
        record(owner, name)
    served.answer(TEXT, SCORED | {"prompt": [[64] * 50] * 2, "max_tokens": 0})
    assert all(threads.values())
    (stepping,) = set(threads["step_jobs"])
    assert stepping not in threads["_check_params"]
    assert threads["decode"].count(stepping) == 2  # it ends each choice's text, and no more


def test_255_long_prompts_and_then_a_bad_one_never_reach_the_engine(served):
    body = {"prompt": [[7] * 1000] * 255 + [[259]], "logit_bias": dict.fromkeys(range(259), 1)}
    with within(), held_up(Session, "submit") as added:
        status, message = refusal(served, TEXT, body)
    assert status == 400 and message.startswith("prompt 255") and not added


@pytest.mark.parametrize("part", [[], {}, "", [[]]], ids=str)
def test_a_body_with_a_million_parts_is_refused_without_being_parsed(served, part):
    body = compact(SHORT | {"metadata": [part] * (MAX_BODY // (len(str(part)) + 3) - 100)})
    with within(megabytes=50):
        status, message = refusal(served, TEXT, body)
    assert status == 400 and f"{MAX_JSON_PARTS:,} lists, objects and strings" in message


def test_parts_hidden_in_the_arguments_of_tool_calls_count_too(served):
    call = {"function": {"name": "f", "arguments": json.dumps([[]] * 100_000)}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call]}] * 8}
    with within(megabytes=50):
        assert "lists, objects and strings" in refusal(served, CHAT, body)[1]


def test_numbers_and_the_brackets_inside_strings_are_not_parts():
    body = {"prompt": ['\\"[{' * MAX_JSON_PARTS + "\\", "[" * MAX_JSON_PARTS], "ids": [7] * 10**6}
    with within():
        assert read_object(compact(body), "the body") == body


@pytest.mark.slow
@given(st.recursive(st.none() | st.text(), lambda v: st.lists(v) | st.dictionaries(st.text(), v)))
def test_json_in_pieces_is_the_same_json(value):
    for count in (0, 1, 129):
        lazy = {"rows": Rows([value] * count), "items": iter([value, value])}
        expected = json.dumps({"rows": [value] * count, "items": [value, value]})
        assert "".join(json_pieces(lazy)) == expected
    assert to_json({"rows": Rows(iter([value]))}) == json.dumps({"rows": [value]})


def test_large_bodies_wait_for_each_other_and_are_limited_in_total(served, monkeypatch):
    monkeypatch.setattr(intake, "MAX_OPEN_BODIES", 2**20)
    large = SHORT | {"user": "u" * 400_000}
    with within(), held_up(protocol, "check_fields", lambda body, _: "user" in body) as waiting:
        connections = [served.send(TEXT, large) for _ in range(2)]
        wait_for(lambda: waiting and served.server._intake._open_bytes > 800_000)
        assert refusal(served, TEXT, large)[0] == 429
        assert served.ask(TEXT, SHORT)[0] == 200 and len(waiting) == 1
    for connection in connections:
        with closing(connection):
            assert connection.getresponse().status == 200
    assert served.ask(TEXT, large)[0] == 200


@pytest.mark.parametrize("path", [TEXT, "/tokenize"])
def test_requests_whose_clients_left_while_they_waited_are_never_checked(served, path):
    large = SHORT | {"user": "u" * 400_000}  # large ones take turns
    taking = served.server._intake
    steps = served.engine.stats.steps
    with held_up(served.server, "_read") as checked:
        connections = [served.send(path, large) for _ in range(5)]
        wait_for(lambda: checked and taking._open_bytes == 5 * len(json.dumps(large)))
        for connection in connections:
            connection.close()
        wait_for(lambda: taking._open_bytes == len(json.dumps(large)))  # the one that has begun
    wait_for(lambda: taking._open_bytes == 0)
    assert len(checked) == 1 and served.engine.stats.steps == steps
    assert served.ask(path, large)[0] == 200


def test_a_stream_whose_reader_falls_too_far_behind_is_ended(served, monkeypatch):
    monkeypatch.setattr(served.server._driver, "_max_backlog", 100)
    body, before = ENDLESS | {"stream": True, "logprobs": 20, "n": 4}, served.engine.stats
    with within(), served.connect(post(body, headers="Connection: close\r\n")) as slow:
        wait_for(lambda: served.engine.stats.generated_tokens > before.generated_tokens + 100)
        wait_for(lambda: served.metric("kv_bytes_used") == 0)
        assert b"fell behind the stream by more than 100 tokens" in slow.makefile("rb").read()
    assert served.engine.stats.generated_tokens - before.generated_tokens < 4000
    served.wait_until_idle()
    assert_idle(served.engine)


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'x' * 10**9 }}",
    ],
)
def test_runaway_templates_get_errors_and_hold_up_nobody(tiny_copy, template):
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=template)
    with serve(Engine(tiny_copy, **OPTIONS)) as served, within(), ThreadPoolExecutor(6) as pool:
        chats = [pool.submit(refusal, served, CHAT, {"messages": HELLO}) for _ in range(6)]
        assert served.answer(TEXT, SHORT)["usage"]["completion_tokens"] == 2
        for status, message in (chat.result() for chat in chats):
            assert status == 400 and "chat template" in message and "limit" in message


def test_the_longest_list_of_bad_words_is_tokenised_once_for_all_prompts(served):
    words = [f"{i:064}" for i in range(1024)]
    with within(seconds=20):
        answer = served.answer(TEXT, {"prompt": ["a"] * 256, "max_tokens": 1, "bad_words": words})
    assert len(answer["choices"]) == 256
    assert served.engine.session.inputs._read_words.cache_info().hits >= 256


@pytest.mark.parametrize("padding", [0, 300_000], ids=["small", "large"])
def test_stuck_chats_hold_up_no_completion(served, padding):
    extra = {"user": "x" * padding}
    with held_up(sandbox, "render_within_limits") as waiting:
        chats = [served.send(CHAT, {"messages": HELLO, "max_tokens": 1} | extra) for _ in range(10)]
        wait_for(lambda: len(waiting) >= (1 if padding else 8))
        with within():
            assert served.ask(TEXT, SHORT | extra)[0] == 200
    for chat in chats:
        with closing(chat):
            assert chat.getresponse().status == 200
