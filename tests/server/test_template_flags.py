"""`--chat-template` and `--default-chat-template-kwargs`, for the server and for batch files."""

import json

import pytest

from nanoserve import Engine, cli
from nanoserve.server.template_defaults import TemplateDefaults
from tests.server.serving import CHAT, HELLO, OPTIONS, serve

TEMPLATE = "{{ mood }}/{{ enable_thinking }}/{% for m in messages %}{{ m.content }}{% endfor %}"
VARIABLES = {"mood": "calm", "enable_thinking": False}
ASKED = {"messages": HELLO, "max_tokens": 1}


def test_every_route_uses_them_and_a_requests_own_variables_win(tiny):
    engine = Engine(tiny, **OPTIONS, backend="reference")
    decode = engine.get_tokenizer().decode
    with serve(engine, template=TemplateDefaults(TEMPLATE, VARIABLES)) as served:
        for own, start in [
            ({}, "calm/False/"),
            ({"chat_template_kwargs": {"mood": "wild"}}, "wild/False/"),
            ({"reasoning_effort": "high"}, "calm/True/"),
        ]:
            answer = served.answer(CHAT, ASKED | own | {"return_token_ids": True})
            assert decode(answer["prompt_token_ids"]) == start + "Héllo"
            assert served.answer("/tokenize", ASKED | own)["tokens"] == answer["prompt_token_ids"]
        usages = [
            served.answer("/v1/messages/count_tokens", {"messages": HELLO}),
            served.answer("/v1/responses", {"input": "Héllo", "max_output_tokens": 16})["usage"],
            served.answer("/v1/messages", ASKED | {"cache_salt": "new"})["usage"],
        ]
        assert {usage["input_tokens"] for usage in usages} == {len("calm/False/Héllo".encode())}


@pytest.fixture
def batch(tiny, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text(2 * (json.dumps(ASKED | {"return_token_ids": True}) + "\n"))
    command = ["batch", str(source), "-o", str(tmp_path / "out.jsonl"), "-m", str(tiny)]
    return lambda *flags: cli.main([*command, "--backend=reference", "--num-threads=1", *flags])


def test_a_batch_uses_them_and_resumes_only_with_the_same(batch, oracle, tmp_path, capsys):
    template = tmp_path / "chat.jinja"
    template.write_text(TEMPLATE)
    flags = f"--chat-template={template}", f"--default-chat-template-kwargs={json.dumps(VARIABLES)}"
    assert batch(*flags) == 0
    target = tmp_path / "out.jsonl"
    first, _ = target.read_text().splitlines(keepends=True)
    ids = json.loads(first)["response"]["body"]["prompt_token_ids"]
    assert oracle.get_tokenizer().decode(ids) == "calm/False/Héllo"

    target.write_text(first)
    template.write_text(TEMPLATE + "!")
    assert batch(*flags) == batch(flags[1]) == 1
    assert capsys.readouterr().err.count("--chat-template has changed") == 2
    template.write_text(TEMPLATE)
    assert batch(flags[0]) == 1 and "chat_template_kwargs was" in capsys.readouterr().err
    assert target.read_text() == first
    assert batch(*flags) == 0 and len(target.read_text().splitlines()) == 2


def test_a_resume_file_without_their_keys_resumes_only_without_them(batch, tmp_path):
    assert batch() == 0
    assert "chat_template_" not in (tmp_path / "out.jsonl.resume").read_text()
    assert batch(f"--chat-template={TEMPLATE}") == 1
    assert batch() == 0


@pytest.mark.parametrize("template", ["no_such_name", "{% if %}"])
def test_a_template_that_cannot_work_is_refused_at_the_start(
    batch, tiny, tmp_path, capsys, template
):
    flag = f"--chat-template={template}"
    assert batch(flag) == 1 and not (tmp_path / "out.jsonl").exists()
    assert cli.main(["serve", str(tiny), "--port=0", "--backend=reference", flag]) == 1
    assert capsys.readouterr().err.count("error: --chat-template: ") == 2
