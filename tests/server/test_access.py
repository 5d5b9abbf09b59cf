"""A web page can use the server only if its owner has named the page's origin."""

import json
import socket
from argparse import Namespace
from contextlib import closing
from types import SimpleNamespace

import pytest

from nanoserve import Engine, cli
from nanoserve.cli.server import _allowed_hosts
from tests.server.serving import CHAT, HELLO, MODEL, OPTIONS, SHORT, TEXT, serve

PAGE = "https://page.example"
ROUTES = {
    TEXT: SHORT,
    CHAT: {"messages": HELLO, "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 16},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
    "/v1/models": None,
    f"/v1/models/{MODEL}": None,
    "/health": None,
    "/metrics": None,
}


def keyless(tiny, **settings):
    return serve(Engine(tiny, **OPTIONS, backend="reference"), api_key=None, **settings)


@pytest.fixture(scope="module")
def default(tiny):
    with keyless(tiny) as served:
        yield served


def status(served, **headers):
    return served.ask(TEXT, SHORT, headers)[0]


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_refuses_a_foreign_origin_or_host_in_its_protocols_form(default, path):
    steps = default.engine.stats.steps
    for header, flag in [({"Origin": PAGE}, "origins"), ({"Host": "page.example"}, "hosts")]:
        code, text = default.ask(path, ROUTES[path], header | {"Content-Type": "text/plain"})
        body = json.loads(text)
        assert code == 403 and f"--allowed-{flag}" in body["error"]["message"]
        if path.startswith("/v1/messages"):
            assert (body["type"], body["error"]["type"]) == ("error", "permission_error")
        else:
            assert body["error"].keys() == {"message", "type", "param", "code"}
    assert default.engine.stats.steps == steps
    as_curl_sends = {"Content-Type": "application/x-www-form-urlencoded"}
    assert default.ask(path, ROUTES[path], as_curl_sends)[0] == 200


@pytest.mark.parametrize(
    "host",
    ["localhost", "LocalHost.:1", "app.localhost", "127.0.0.2:80", "[::1]:8000", "0.0.0.0:8000"],
)
def test_the_names_of_loopback_are_served_on_any_port(default, host):
    assert status(default, Host=host) == 200


@pytest.mark.parametrize(
    "host",
    [
        *("localhost.page.example", "127.0.0.1.page.example", "notlocalhost", "192.0.2.1"),
        *("page.example@localhost", "localhost:1@page.example", "page.example/.localhost", "[", ""),
    ],
)
def test_names_that_only_look_local_are_refused(default, host):
    assert status(default, Host=host) == 403


def test_only_the_servers_own_origin_is_not_foreign(default):
    own = f"http://127.0.0.1:{default.port}"
    assert status(default, Origin=own) == 200
    for origin in ("null", "", "http://127.0.0.1:1", f"{own}.page.example", "file://"):
        assert status(default, Origin=origin) == 403


def test_named_origins_and_hosts_are_served_and_no_others(tiny):
    with keyless(tiny, origins=[PAGE], hosts=["LLM.example", "*.lab.example"]) as served:
        with closing(served.send(TEXT, SHORT, {"Origin": PAGE})) as connection:
            response = connection.getresponse()
            assert response.status == 200
            assert response.getheader("access-control-allow-origin") == PAGE
            response.read()
            for origin, expected in [(PAGE, 200), ("https://other.example", 403)]:
                asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
                connection.request("OPTIONS", TEXT, headers=asking)
                response = connection.getresponse()
                response.read()
                assert response.status == expected
        assert status(served, Host="llm.example:443") == status(served, Host="a.lab.example") == 200
        assert status(served, Host="llm.example", Origin="https://llm.example") == 200
        assert status(served, Host="a.llm.example") == status(served, Host="alab.example") == 403
        assert status(served, Host="page.example", Origin=PAGE) == 403


def test_any_host_does_not_let_in_a_page_that_has_rebound_its_name(tiny):
    with keyless(tiny, hosts=["*"]) as served:
        assert status(served, Host="page.example") == 200
        assert status(served, Host="page.example", Origin=PAGE) == 403


def test_any_origin_lets_in_every_page(tiny):
    with keyless(tiny, origins=["*"]) as served:
        assert status(served, Origin=PAGE) == status(served, Origin="null") == 200


def test_hosts_are_checked_on_loopback_or_if_any_are_named():
    with socket.create_server(("127.0.0.1", 0)) as local:
        assert _allowed_hosts(Namespace(host="box", allowed_hosts=[]), local) == ["box"]
    public = SimpleNamespace(getsockname=lambda: ("0.0.0.0", 8000))
    assert _allowed_hosts(Namespace(host="0.0.0.0", allowed_hosts=[]), public) == ["*"]
    named = Namespace(host="0.0.0.0", allowed_hosts=["llm.example"])
    assert _allowed_hosts(named, public) == ["0.0.0.0", "llm.example"]


@pytest.mark.parametrize("host", ["http://llm.example", "llm.example:80", "a*.example", ""])
def test_a_host_that_could_never_match_is_refused_at_the_start(host, capsys):
    with pytest.raises(SystemExit):
        cli.main(["serve", "no such model", "--port=0", f"--allowed-hosts={host}"])
    assert "is not like example.org" in capsys.readouterr().err
