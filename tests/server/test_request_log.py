"""Each request leaves one line, which holds no prompt and which a client cannot forge."""

import json
import re
from contextlib import closing

import pytest

from nanoserve import Engine
from nanoserve.server.replies import Reply
from tests.server.serving import (
    ENDLESS,
    KEY,
    OPTIONS,
    SHORT,
    TEXT,
    post,
    serve,
    stepping_only_until,
    wait_for,
)

SECRET = {"prompt": "secret", "max_tokens": 2, "ignore_eos": True}


@pytest.fixture
def logged(tiny, caplog):
    """A server, and a function that waits for its next line. No line may be left over."""
    taken = []

    def lines():
        return [r.getMessage() for r in caplog.get_records("call") if r.module == "request_log"]

    def next_line():
        wait_for(lambda: len(lines()) > len(taken))
        taken.append(lines()[len(taken)])
        return re.sub(r" \d+\.\d{3}s", "", taken[-1])

    with serve(Engine(tiny, **OPTIONS, backend="reference"), client=1) as served:
        yield served, next_line
    assert lines() == taken


def test_a_line_gives_the_route_the_status_and_the_counts_of_tokens(logged):
    served, next_line = logged
    served.ask(f"{TEXT}?key=secret", SECRET)
    assert next_line() == f"127.0.0.1 POST {TEXT} 200 prompt=7 cached=0 generated=2"
    served.ask(TEXT, SECRET | {"stream": True})
    assert next_line() == f"127.0.0.1 POST {TEXT} 200 prompt=7 cached=4 generated=2"
    served.ask("/health")
    assert next_line() == "127.0.0.1 GET /health 200"


def test_refusals_and_faults_are_logged_without_their_messages(logged, monkeypatch):
    served, next_line = logged
    for request, ending in [
        (({"prompt": {"secret": 1}},), "400"),
        ((SECRET | {"secret": 1},), "400 code=unsupported_parameter"),
        ((SECRET, {"Authorization": "Bearer secret"}), "401 code=invalid_api_key"),
        ((SECRET, {"Origin": "https://secret.example"}), "403 code=origin_not_allowed"),
    ]:
        served.ask(TEXT, *request)
        assert next_line() == f"127.0.0.1 POST {TEXT} {ending}"
    monkeypatch.setattr(Reply, "pieces", lambda *_: 1 / 0)
    served.ask(TEXT, SHORT)
    assert next_line().startswith(f"127.0.0.1 POST {TEXT} 500 ")


def test_requests_that_never_end_well_are_told_apart(logged):
    served, next_line = logged
    for stream, status in [(False, 499), (True, 200)]:
        with stepping_only_until(served.engine, 0):
            with closing(served.send(TEXT, ENDLESS | {"stream": stream})) as connection:
                wait_for(lambda: served.server._driver.open_choices)
                if stream:
                    connection.getresponse().close()
            line = next_line()
        assert line.startswith(f"127.0.0.1 POST {TEXT} {status} ") and line.endswith("unfinished")
    with served.connect(post(SHORT, "/v1/messages")[:-5]) as slow, slow.makefile("rb") as reply:
        body = json.loads(reply.read().partition(b"\r\n\r\n")[2])
    assert body["error"]["type"] == "timeout_error"
    assert next_line() == "127.0.0.1 POST /v1/messages 408 unfinished"


def test_a_path_or_a_header_cannot_forge_a_line_or_control_the_terminal(logged):
    served, next_line = logged
    served.ask("/a%0Ananoserve:%20b%1B[2J%E2%80%AE")
    assert next_line() == "127.0.0.1 GET /a%0Ananoserve:%20b%1B%5B2J%E2%80%AE 404"
    served.ask("/" + "a" * 20_000)
    assert next_line() == f"127.0.0.1 GET /{'a' * 199}... 404"
    served.ask("/health", None, {"X-Forwarded-For": "a b\x9b2J", "x-api-key": KEY})
    assert re.fullmatch(r"[!-~]+ GET /health 200", next_line())
