"""A real server on loopback, in a thread of the test's own process."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from nanoserve import Engine
from nanoserve.server.app import Server
from nanoserve.server.limits import Timeouts
from nanoserve.server.template_defaults import MODELS_OWN

OPTIONS = {"block_size": 4, "kv_cache_dtype": "float32", "device": "cpu", "num_threads": 1}
OPTIONS |= {"seed": 0, "speculative_model": "none"}  # many tests count steps
MODEL, KEY, PATIENCE = "acme/tiny", "sesame", 120
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "b", "max_tokens": 2}
ENDLESS = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Héllo"}]


@dataclass
class Served:
    engine: Engine | None
    port: int
    server: Server | None = None
    ended_well: bool | None = None

    def __post_init__(self):
        self.settings = {"base_url": f"http://127.0.0.1:{self.port}/v1", "api_key": KEY}
        self.settings |= {"max_retries": 0, "timeout": PATIENCE}
        self.client = openai.OpenAI(**self.settings)

    def send(self, path, body=None, headers=None):
        """The open connection. Closing it is a client's disconnect."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        headers = {"Authorization": f"Bearer {KEY}"} if headers is None else headers
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, *request):
        with closing(self.send(*request)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def answer(self, path, body):
        status, text = self.ask(path, body)
        assert status == 200, text
        return json.loads(text)

    def connect(self, data=b""):
        """A bare connection that has sent these bytes, and buffers little of what comes back."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection

    def metric(self, name):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return {s.name: s.value for family in families for s in family.samples}[f"nanoserve_{name}"]

    def wait_until_idle(self):
        wait_for(lambda: self.metric("open_choices") == self.metric("kv_bytes_used") == 0)


@contextmanager
def serve(
    engine,
    api_key=KEY,
    max_queue=1024,
    origins=(),
    adapters=(),
    hosts=(),
    template=MODELS_OWN,
    **seconds,
):
    timeouts = Timeouts(**seconds)
    server = Server(
        engine,
        model=MODEL,
        api_key=api_key,
        max_queue=max_queue,
        timeouts=timeouts,
        allowed_origins=origins,
        allowed_hosts=hosts,
        lora_modules=adapters,
        template=template,
    )
    with engine, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # a slow reader soon shows
        served = Served(engine, listener.getsockname()[1], server)

        def run():
            served.ended_well = server.run(listener)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield served
        finally:
            served.client.close()
            server.http.should_exit = True
            thread.join(PATIENCE)
    assert not thread.is_alive()


def post(body, path=TEXT, headers=""):
    """A request as its bytes."""
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n{headers}"
    return f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode()


def refusal(served, *request):
    status, text = served.ask(*request)
    error = json.loads(text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return status, error["message"]


@contextmanager
def within(seconds=30, megabytes=100):
    """Caps on time, and on how far the memory of this process, server included, may rise."""
    process, done = psutil.Process(), threading.Event()
    began, sizes = time.monotonic(), [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    assert time.monotonic() - began < seconds
    assert max(sizes) - sizes[0] < megabytes * 2**20


@contextmanager
def held_up(owner, name, when=lambda *_: True):
    """Calls of this function wait until the block ends. Yields the arguments of those waiting."""
    function, waiting, released = getattr(owner, name), [], threading.Event()

    def wait(*args, **keywords):
        if when(*args):
            waiting.append(args)
            released.wait(2 * PATIENCE)
        return function(*args, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, wait)
        try:
            yield waiting
        finally:
            released.set()


@contextmanager
def stepping_only_until(engine, steps):
    """The engine takes this many steps and then only does its chores, so that no test races it."""
    session = engine.session
    last = engine.stats.steps + steps
    step_jobs = session.step_jobs
    has_work = session.has_work

    def step_if_allowed(**options):
        return step_jobs(**options) if engine.stats.steps < last else {}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "step_jobs", step_if_allowed)
        patch.setattr(session, "has_work", lambda: engine.stats.steps < last and has_work())
        yield


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


def events(text):
    *data, done = (
        event.removeprefix("data: ") for event in text.removesuffix("\n\n").split("\n\n")
    )
    assert done == "[DONE]"
    return [json.loads(event) for event in data]
