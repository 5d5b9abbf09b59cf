"""Adapters through the server, batch files, `AsyncEngine` and Ray's actors."""

import asyncio
import json
import shutil
import signal
from contextlib import contextmanager
from dataclasses import fields, replace

import pytest

from nanoserve import AsyncEngine, Engine, SamplingParams, cli
from nanoserve.outputs import Stats
from nanoserve.server.app import Server
from tests import checkpoints
from tests.lora import adapters
from tests.server.serving import CHAT, HELLO, MODEL, OPTIONS, TEXT, refusal, serve

GREEDY = {"temperature": 0, "max_tokens": 12}
PARAMS = SamplingParams(**GREEDY)
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
NAMES = ["sql", "acme/poems"]


@pytest.fixture(scope="module")
def modules(tiny):
    return [replace(adapters.random_for(tiny, i), lora_name=x) for i, x in enumerate(NAMES)]


@pytest.fixture(scope="module")
def expected(tiny, modules):
    """By adapter, the texts that Python gives for a prompt and for a chat."""
    with Engine(tiny, **OPTIONS, enable_lora=True) as engine:
        texts = {
            name: (
                engine.generate("abc", PARAMS, use_tqdm=False, lora_request=lora)[0].text,
                engine.chat(HELLO, PARAMS, use_tqdm=False, lora_request=lora)[0].text,
            )
            for name, lora in zip([None, *NAMES], [None, *modules], strict=True)
        }
    assert all(len(set(column)) == 3 for column in zip(*texts.values(), strict=True))
    return texts


@pytest.fixture
def folder(tiny, modules, tmp_path):
    """A copy of the first adapter, which names its base model."""
    copy = shutil.copytree(modules[0].lora_path, tmp_path / "a=b")
    checkpoints.edit_json(copy / "adapter_config.json", base_model_name_or_path=str(tiny))
    return copy


@pytest.fixture(scope="module")
def served(tiny, modules, tmp_path_factory):
    """Its adapters' files are deleted once it has started."""
    home = tmp_path_factory.mktemp("served")
    copies = [
        replace(m, lora_path=shutil.copytree(m.lora_path, home / m.lora_name)) for m in modules
    ]
    with serve(Engine(tiny, **OPTIONS, enable_lora=True, max_loras=1), adapters=copies) as running:
        shutil.rmtree(home)
        yield running


@pytest.mark.parametrize("name", [*NAMES, MODEL, None])
def test_every_route_answers_with_the_model_that_it_names(served, expected, name):
    text, chat = expected.get(name, expected[None])
    respond = {"input": HELLO, "temperature": 0, "max_output_tokens": 12}
    for path, body, read in [
        (TEXT, GREEDY | {"prompt": "abc"}, lambda r: r["choices"][0]["text"]),
        (CHAT, GREEDY | {"messages": HELLO}, lambda r: r["choices"][0]["message"]["content"]),
        ("/v1/responses", respond, lambda r: r["output"][0]["content"][0]["text"]),
        ("/v1/messages", GREEDY | {"messages": HELLO}, lambda r: r["content"][0]["text"]),
    ]:
        reply = served.answer(path, body | {"model": name})
        assert (reply["model"], read(reply)) == (name or MODEL, text if path == TEXT else chat)
        _, stream = served.ask(path, body | {"model": name, "stream": True})
        assert stream.count('"model": ') == stream.count(f'"model": "{name or MODEL}"') > 0


def test_adapters_are_listed_under_their_parent(served):
    cards = served.answer("/v1/models", None)["data"]
    parents = [(card["id"], card["parent"]) for card in cards]
    assert parents == [(MODEL, None), ("sql", MODEL), ("acme/poems", MODEL)]
    assert served.answer("/v1/models/acme/poems", None) == cards[2]
    assert served.answer("/tokenize", {"model": "sql", "prompt": "a"})["count"] == 2


def test_a_client_cannot_name_a_path(served, modules):
    path = str(modules[0].lora_path)
    for name in (path, "", ["sql"], {"path": path}):
        status, message = refusal(served, TEXT, {"prompt": "a", "model": name})
        assert status == 404 and "'sql'" in message
    assert refusal(served, TEXT, {"prompt": "a", "lora_request": {"lora_path": path}})[0] == 400


def test_the_metrics_have_every_count_and_the_loads_of_adapters(served):
    served.answer(TEXT, GREEDY | {"prompt": "a", "model": NAMES[0]})
    before = served.metric("adapter_loads_total")
    served.answer(TEXT, GREEDY | {"prompt": "a", "model": NAMES[1]})
    assert served.metric("adapter_loads_total") == before + 1
    text = served.ask("/metrics")[1]
    assert [field.name for field in fields(Stats) if f"nanoserve_{field.name}" not in text] == []


@pytest.fixture
def serve_command(monkeypatch):
    """Runs `nanoserve serve` up to the point of serving, and then serves what it has built."""

    @contextmanager
    def start(*arguments):
        built = []
        with monkeypatch.context() as patch:
            patch.setattr(signal, "signal", lambda *_: None)
            patch.setattr("gc.freeze", lambda: None)
            patch.setattr("sys.setswitchinterval", lambda _: None)
            patch.setattr(Server, "run", lambda server, _: built.append(server) or True)
            assert cli.main(["serve", *map(str, arguments), "--port=0", *FLAGS]) == 0
        monkeypatch.setattr("tests.server.serving.Server", lambda *_, **__: built[0])
        with serve(built[0]._engine) as running:
            yield running

    monkeypatch.delenv("NANOSERVE_API_KEY", raising=False)
    return start


def text_of(served, name):
    return served.answer(TEXT, GREEDY | {"prompt": "abc", "model": name})["choices"][0]["text"]


def test_the_flag_takes_both_of_vllms_forms(serve_command, tiny, folder, modules, expected):
    stated = json.dumps({"name": "json", "path": str(modules[1].lora_path), "base_model_name": "x"})
    flags = ["--lora-modules", f"plain={folder}", stated, "--max-loras=2", "--max-lora-rank=2"]
    with serve_command(tiny, *flags) as served:
        texts = [text_of(served, name) for name in (str(tiny), "plain", "json")]
    assert texts == [text for text, _ in expected.values()]


def test_an_adapters_folder_is_served_as_the_model(serve_command, folder, modules, expected):
    with serve_command(folder, "--lora-modules", f"other={modules[1].lora_path}") as served:
        texts = [text_of(served, name) for name in (str(folder), "other")]
    assert texts == [expected[name][0] for name in NAMES]


def test_tokens_that_sampling_rules_out_leave_the_json_valid(serve_command, tiny):
    with serve_command(tiny, "--logprobs-mode=processed_logprobs") as served:
        body = {"top_k": 1, "temperature": 1, "max_tokens": 1}
        text, chat = {"prompt": "a", "logprobs": 3}, {"messages": HELLO, "logprobs": True}
        for path, own in [(TEXT, text), (CHAT, chat | {"top_logprobs": 3})]:
            for stream in (False, True):
                status, reply = served.ask(path, body | own | {"stream": stream})
                assert (status, reply.count("-9999.0")) == (200, 2) and "Infinity" not in reply


def test_a_bad_adapter_or_name_stops_the_start(tiny, folder, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}')
    serving = ["serve", str(tiny), "--port=0"]
    batch = ["batch", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out"), "-m", str(tiny)]
    for command, flags, cause in [
        (serving, [f"a={folder}", "--lora-modules", f"a={folder}"], "two adapters are named 'a'"),
        (serving, [f"a={folder}", "--served-model-name=a"], "'a' is the model's own name"),
        (serving, [f"a={folder}", "--no-enable-lora"], "contradict"),
        (serving, [f"a={folder}", "--max-lora-rank=1"], "needs max_lora_rank=2"),
        (batch, [f"{tiny}={folder}"], "is the model's own name"),
        (batch, [f"a={tiny}"], f"--lora-modules a: {tiny} has no adapter_config.json"),
    ]:
        assert cli.main([*command, *FLAGS, "--lora-modules", *flags]) == 1
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        *((given, "not like NAME=PATH") for given in ("a", "a=", "=b", '{"name": "a", "path": 1}')),
        ("{name: a}", "not valid JSON"),
        ('{"name": "a", "paht": "b"}', "unknown key 'paht'"),
    ],
)
def test_a_module_in_neither_form_is_refused(given, cause, capsys):
    with pytest.raises(SystemExit):
        cli.main(["serve", "model", "--lora-modules", given])
    assert cause in capsys.readouterr().err


@pytest.fixture
def batch(tmp_path, capsys):
    """Answers a line for each model name. The output is out.jsonl."""

    def run(model, names, *modules):
        lines = [json.dumps(GREEDY | {"prompt": "abc", "model": name}) for name in names]
        (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
        command = ["batch", str(source), "-o", str(tmp_path / "out.jsonl"), "-m", str(model)]
        status = cli.main([*command, *FLAGS, *(["--lora-modules", *modules] if modules else [])])
        return status, capsys.readouterr().err

    return run


def answers(path):
    """In the order of the input: each line's model and text, or its error's code."""
    records = sorted(map(json.loads, path.read_text().splitlines()), key=lambda r: r["id"])
    bodies = [record["error"] or record["response"]["body"] for record in records]
    return [body.get("code") or (body["model"], body["choices"][0]["text"]) for body in bodies]


def test_each_line_of_a_batch_chooses_its_adapter(batch, tiny, modules, expected, tmp_path):
    given = [f"{module.lora_name}={module.lora_path}" for module in modules]
    assert batch(tiny, [*NAMES, str(tiny), None, "sqll"], *given)[0] == 0
    adapted, base = [(name, expected[name][0]) for name in NAMES], (str(tiny), expected[None][0])
    assert answers(tmp_path / "out.jsonl") == [*adapted, base, base, "model_not_found"]


def test_a_batch_resumes_only_with_the_same_adapters(batch, tiny, folder, modules, tmp_path):
    target, names, same = tmp_path / "out.jsonl", ["sql", "sql"], f"sql={folder}"
    assert batch(tiny, names, same)[0] == 0
    whole = answers(target)
    target.write_bytes(torn := target.read_bytes()[:-9])
    for given, cause in [
        ([f"sql={modules[1].lora_path}"], "the adapter 'sql' has changed"),
        ([same, f"more={folder}"], "the adapter 'more' is new"),
        ([f"tsql={folder}"], "the adapter 'sql' is no longer given"),
        ([], "enable_lora"),
    ]:
        status, log = batch(tiny, names, *given)
        assert status == 1 and cause in log and target.read_bytes() == torn
    assert batch(tiny, names, f"sql={modules[0].lora_path}")[0] == 0  # elsewhere, but the same
    assert answers(target) == whole


def test_a_batch_notices_that_its_model_was_trained_on(batch, folder, modules, expected, tmp_path):
    assert batch(folder, [None])[0] == 0
    assert answers(tmp_path / "out.jsonl") == [(str(folder), expected["sql"][0])]
    shutil.copy(modules[1].lora_path / "adapter_model.safetensors", folder)
    status, log = batch(folder, [None])
    assert status == 1 and "the adapter given as --model has changed" in log


def test_every_call_of_an_async_engine_takes_an_adapter(tiny, modules, expected):
    async def ask():
        async with AsyncEngine(tiny, **OPTIONS, enable_lora=True) as engine:
            texts = await engine.generate(["abc"] * 3, PARAMS, lora_request=[None, *modules])
            chats = await engine.chat([HELLO] * 3, PARAMS, lora_request=[None, *modules])
            pieces = [x async for x in engine.stream("abc", PARAMS, lora_request=modules[0])]
        return [(a.text, b.text) for a, b in zip(texts, chats, strict=True)], "".join(pieces)

    assert asyncio.run(ask()) == (list(expected.values()), expected["sql"][0])


def test_rays_actors_answer_with_an_adapter(tiny, folder, modules, expected, monkeypatch):
    """Ray is never started: the dataset hands its rows to one actor in this process."""
    pytest.importorskip("ray.data")
    import pyarrow as pa

    from nanoserve import ray_data

    class Rows:
        def map_batches(self, actor, fn_constructor_args, **_):
            table = pa.table({"prompt": ["abc", None], "messages": [None, HELLO]})
            return tuple(actor(*fn_constructor_args)(table)["generated_text"].to_pylist())

    monkeypatch.setattr(ray_data, "start_ray", lambda: None)
    options = {name: value for name, value in OPTIONS.items() if name != "seed"}
    named = ray_data.generate(Rows(), tiny, PARAMS, lora_request=modules[0], **options)
    assert named == ray_data.generate(Rows(), folder, PARAMS, **options) == expected["sql"]
    with pytest.raises(TypeError, match="must be a LoRARequest"):
        ray_data.generate(Rows(), tiny, lora_request=str(folder))
