"""No client keeps its place, or the server, for ever; and /health fails when work is stuck."""

import json
import time
from contextlib import ExitStack, closing

import pytest

from nanoserve import Engine
from nanoserve.server import protocol
from tests.helpers import assert_idle
from tests.server.serving import (
    ENDLESS,
    OPTIONS,
    SHORT,
    TEXT,
    events,
    held_up,
    post,
    refusal,
    serve,
    stepping_only_until,
    wait_for,
    within,
)

BULKY = ENDLESS | {"logprobs": 20, "n": 4, "max_tokens": 60}  # more than the sockets can buffer


@pytest.fixture(scope="module")
def impatient(tiny):
    with serve(Engine(tiny, **OPTIONS), max_queue=4, client=0.5, stall=0.5) as served:
        yield served


def rest(connection):
    """All that arrives until the server closes the connection."""
    with connection, connection.makefile("rb") as file:
        return file.read()


def test_a_request_that_never_arrives_in_full_loses_its_connection(impatient):
    request = post(SHORT)
    with within():
        sent = b"", request[:20], request[:-5]
        nothing, headers, body = map(rest, [impatient.connect(data) for data in sent])
    assert nothing == headers == b"" and body.startswith(b"HTTP/1.1 408")
    assert "within 0.5 seconds" in json.loads(body.partition(b"\r\n\r\n")[2])["error"]["message"]


@pytest.mark.parametrize(
    "start",
    [
        b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /",  # a connection's second request
        post("a" * 10**5)[:200],
        post("a" * 10**5, "/nowhere")[:200],  # it is refused at once, and its body goes on
    ],
    ids=["headers", "body", "refused"],
)
def test_a_trickle_of_bytes_does_not_extend_the_deadline(impatient, start):
    with within(), impatient.connect(start) as connection, pytest.raises(ConnectionError):
        for _ in range(600):
            time.sleep(0.05)
            connection.sendall(b"a")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_loses_its_places_in_the_queue(impatient, stream):
    with within(), ExitStack() as stack:
        with stepping_only_until(impatient.engine, 0):
            stack.enter_context(impatient.connect(post(BULKY | {"stream": stream})))
            wait_for(lambda: impatient.metric("open_choices") == 4)
            assert impatient.ask(TEXT, SHORT)[0] == 429
        wait_for(lambda: not impatient.server.http.server_state.connections)
        impatient.wait_until_idle()
        assert impatient.ask(TEXT, SHORT)[0] == 200
    assert_idle(impatient.engine)


def test_waiting_for_the_engine_or_between_requests_has_no_deadline(impatient):
    with closing(impatient.send("/v1/models")) as idle:
        idle.getresponse().read()
        with stepping_only_until(impatient.engine, 0):
            waiting = [impatient.send(TEXT, SHORT | {"stream": stream}) for stream in (False, True)]
            time.sleep(1)
        idle.request("GET", "/metrics")
        assert idle.getresponse().status == 200
    for connection in waiting:
        with closing(connection):
            assert b'"length"' in connection.getresponse().read()


def test_health_fails_while_a_step_is_stuck(impatient):
    with within(), held_up(impatient.engine.session, "step_jobs"):
        wait_for(lambda: impatient.ask("/health")[0] == 503)
        assert "the engine has made no progress" in refusal(impatient, "/health")[1]
    wait_for(lambda: impatient.ask("/health")[0] == 200)


def test_health_fails_while_no_thread_is_free_to_check_requests(impatient):
    with within(), ExitStack() as stack, held_up(protocol, "check_fields") as waiting:
        for _ in range(8):
            stack.enter_context(closing(impatient.send(TEXT, {})))
        wait_for(lambda: len(waiting) == 8 and impatient.ask("/health")[0] == 503)
        assert "threads for requests" in refusal(impatient, "/health")[1]
    wait_for(lambda: impatient.ask("/health")[0] == 200)


def test_shutting_down_ends_every_kind_of_open_request(tiny):
    with serve(Engine(tiny, **OPTIONS), shutdown=0.2) as served, ExitStack() as stack:
        stack.enter_context(served.connect(post(SHORT)[:-5]))
        stack.enter_context(served.connect(post(BULKY | {"stream": True})))
        wait_for(lambda: served.engine.stats.generated_tokens == 240)
        stack.enter_context(stepping_only_until(served.engine, 0))
        whole, stream = (
            stack.enter_context(closing(served.send(TEXT, ENDLESS | {"stream": stream})))
            for stream in (False, True)
        )
        unchecked = stack.enter_context(held_up(protocol, "check_fields", lambda body, _: not body))
        stack.enter_context(closing(served.send(TEXT, {})))
        wait_for(lambda: unchecked and served.metric("open_choices") == 6)
        with within(seconds=20):
            served.server.http.should_exit = True
            wait_for(lambda: served.ended_well)
        assert whole.getresponse().status == 503
        (last,) = events(stream.getresponse().read().decode())
        assert "shutting down" in last["error"]["message"]
