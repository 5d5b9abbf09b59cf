"""Crowds, disconnects, slow readers, a full queue, a dead engine and a shutdown."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest

from nanoserve import Engine, SamplingParams, cli
from nanoserve.server.replies import Reply
from tests.helpers import assert_idle, random_ids, run
from tests.server.serving import (
    ENDLESS,
    KEY,
    MODEL,
    OPTIONS,
    PATIENCE,
    SHORT,
    TEXT,
    Served,
    events,
    held_up,
    serve,
    stepping_only_until,
    wait_for,
)


def test_200_clients_with_disconnects_and_bad_requests(served, oracle):
    prompts = [[7] * 8 + random_ids(4 + i % 20, seed=i) for i in range(200)]
    params = [SamplingParams(seed=i, max_tokens=24) for i in range(200)]
    expected, before = run(oracle, prompts, params), served.engine.stats

    async def visit(client, i):
        request = {"model": MODEL, "prompt": prompts[i], "seed": i, "max_tokens": 24}
        if i % 3 == 0:
            request |= {"max_tokens": 900, "extra_body": {"ignore_eos": True}}
            async with await client.completions.create(**request, stream=True) as stream:
                if i % 2:  # the others leave while they wait
                    await anext(stream)
        elif i % 10 == 1:
            with pytest.raises(openai.BadRequestError):
                await client.completions.create(**request | {"prompt": [prompts[i], [259]]})
        elif i % 2:
            stream = await client.completions.create(**request, stream=True)
            assert "".join([chunk.choices[0].text async for chunk in stream]) == expected[i].text
        else:
            assert (await client.completions.create(**request)).choices[0].text == expected[i].text

    async def crowd():
        async with openai.AsyncOpenAI(**served.settings) as client:
            with stepping_only_until(served.engine, 0):  # until the whole crowd is in
                visits = asyncio.gather(*(visit(client, i) for i in range(200)))
                staying = sum(i % 2 if i % 3 == 0 else i % 10 != 1 for i in range(200))
                await asyncio.to_thread(wait_for, lambda: served.metric("open_choices") >= staying)
            await visits

    asyncio.run(crowd())
    served.wait_until_idle()
    assert_idle(served.engine)
    assert served.engine.stats.preemptions > before.preemptions
    assert served.engine.stats.steps - before.steps < 120 * 24 / 2  # they were batched


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_blocks(served, stream):
    with stepping_only_until(served.engine, 3):
        with closing(served.send(TEXT, ENDLESS | {"stream": stream, "n": 2})):
            wait_for(lambda: served.metric("kv_bytes_used") > 0)
        served.wait_until_idle()
    assert_idle(served.engine)


def test_a_slow_reader_stalls_no_one_and_misses_nothing(served):
    body = ENDLESS | {"stream": True, "logprobs": 20, "n": 16, "max_tokens": 50}
    generated = served.metric("generated_tokens_total")
    with closing(served.send(TEXT, body)) as slow:
        wait_for(lambda: served.metric("generated_tokens_total") == generated + 800)
        assert served.ask(TEXT, SHORT)[0] == 200
        wait_for(lambda: served.metric("open_choices") == 16)  # the server is still trying to send
        assert len(events(slow.getresponse().read().decode())) == 800


def test_the_backlog_of_a_reader_that_leaves_is_dropped(served, monkeypatch):
    chunks, written = Reply.chunks, []
    monkeypatch.setattr(Reply, "chunks", lambda *args: written.append(1) or chunks(*args))
    body = ENDLESS | {"stream": True, "logprobs": 20, "n": 16, "max_tokens": 50}
    generated = served.engine.stats.generated_tokens
    with closing(served.send(TEXT, body)):
        wait_for(lambda: served.engine.stats.generated_tokens == generated + 800)
        assert served.metric("open_choices") == 16
    served.wait_until_idle()
    assert 0 < len(written) < 50  # formatting them all would hold up every other client


def test_a_request_that_is_being_tokenised_stalls_no_one(served):
    with held_up(served.engine.get_tokenizer(), "encode", lambda text: text == "huge") as waiting:
        huge = served.send(TEXT, SHORT | {"prompt": "huge"})
        wait_for(lambda: waiting)
        assert served.ask(TEXT, SHORT)[0] == 200
    with closing(huge):
        assert huge.getresponse().status == 200


def test_a_full_queue_gets_429_until_there_is_room(tiny):
    with serve(Engine(tiny, **OPTIONS), max_queue=3) as served:
        with stepping_only_until(served.engine, 0):
            with closing(served.send(TEXT, ENDLESS | {"n": 3})):
                wait_for(lambda: served.metric("open_choices") == 3)
                with pytest.raises(openai.RateLimitError, match="queue is full"):
                    served.client.completions.create(model=MODEL, **SHORT)
            served.wait_until_idle()
        assert served.ask(TEXT, SHORT)[0] == 200


def test_when_the_engine_dies_open_requests_and_health_fail(tiny, caplog):
    def die(**_):
        raise MemoryError("the card fell out")

    engine = Engine(tiny, **OPTIONS)
    with serve(engine) as served:
        with stepping_only_until(engine, 0), closing(served.send(TEXT, ENDLESS)) as whole:
            stream = served.client.completions.create(model=MODEL, prompt="a", stream=True)
            wait_for(lambda: served.metric("open_choices") == 2)
            assert served.ask("/health")[0] == 200
            engine.session.step_jobs = die
            with pytest.raises(openai.APIError, match="engine has failed"):
                list(stream)
            assert whole.getresponse().status == 503
        assert served.ask("/health")[0] == served.ask(TEXT, SHORT)[0] == 503
    assert "the card fell out" in caplog.text and served.ended_well is False


def test_a_fault_outside_the_engine_gets_openais_error_and_harms_no_one(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Reply, "pieces", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError) as caught:
            served.client.completions.create(model=MODEL, **SHORT)
    assert caught.value.type == "server_error" and served.ask(TEXT, SHORT)[0] == 200
    served.wait_until_idle()


@pytest.mark.processes
@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to catch")
def test_the_command_serves_on_loopback_logs_no_prompt_and_drains_on_sigterm(tiny):
    command = [sys.executable, "-m", "nanoserve", "serve", tiny, "--port=0", "--device=cpu"]
    command += ["--block-size=4", "--num-threads=1"]  # as in the other tests: nothing to compile
    command += ["--served-model-name=other", "--max-model-len=700", "--kv-cache-dtype=float32"]
    command += ["--seed=0"]
    env = os.environ | {"NANOSERVE_API_KEY": KEY}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as child:
        try:
            line = next(line for line in child.stdout if "Serving" in line)
            served = Served(None, int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1]))
            assert served.ask("/v1/models", None, {})[0] == 401
            (card,) = json.loads(served.ask("/v1/models")[1])["data"]
            assert (card["id"], card["max_model_len"]) == ("other", 700)
            assert served.ask(TEXT, {"prompt": "secret", "suffix": "secret"})[0] == 400
            served.send(
                TEXT, b"{", {"Authorization": f"Bearer {KEY}", "Content-Length": "9"}
            ).close()
            body = ENDLESS | {"prompt": "secret", "stream": True}
            with closing(served.send(TEXT, body)) as connection:
                response = connection.getresponse()
                child.send_signal(signal.SIGTERM)
                assert len(events(response.read().decode())) == 700 - len("secret") - 1
            log = child.communicate(timeout=PATIENCE)[0]
            assert "nanoserve: Stopping once" in log and child.returncode == 0
            statuses = re.findall(r"nanoserve: 127.0.0.1 [A-Z]+ /v1/\w+ (\d+) ", log)
            assert sorted(statuses) == ["200", "200", "400", "401", "499"]
            assert len(log.splitlines()) == 6 and "secret" not in log and KEY not in log
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("flags", "budget"),
    [([], 256), (["--kv-policy=minference"], None), (["--max-num-batched-tokens=9"], 9)],
)
def test_the_commands_budget_is_small_unless_a_policy_or_a_flag_needs_another(
    make_engine, tiny, monkeypatch, flags, budget
):
    started = []
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("sys.setswitchinterval", lambda _: None)
    monkeypatch.setattr(
        "nanoserve.server.app.Server",
        lambda engine, **_: started.append(engine) or SimpleNamespace(run=lambda _: True),
    )
    assert cli.main(["serve", "-m", str(tiny), "--port=0", "--backend=reference", *flags]) == 0
    budget = budget or make_engine(kv_policy="minference").step().token_budget
    assert started[0].step().token_budget == budget


def test_bad_settings_are_refused_before_the_model_loads(served, capsys, monkeypatch):
    for flag, cause in [
        ("--api-key=", "not empty"),
        ("--max-queue=0", "--max-queue"),
        ("--client-timeout=0", "--client-timeout"),
        ("--shutdown-timeout=nan", "--shutdown-timeout"),
        ("--host=", "--host"),
        ("--port=70000", "--port"),
        (f"--port={served.port}", str(served.port)),
    ]:
        assert cli.main(["serve", "no such model", "--port=0", flag]) == 1
        assert cause in capsys.readouterr().err
    monkeypatch.delitem(sys.modules, "nanoserve.server.app")
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert cli.main(["serve", "no such model"]) == 1
    assert "pip install 'nanoserve[server]'" in capsys.readouterr().err


def test_help_and_batch_import_neither_torch_nor_the_extra():
    heavy = {"torch", "fastapi", "uvicorn", "prometheus_client"}
    script = f"import sys, nanoserve.cli, nanoserve.server.batch; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
