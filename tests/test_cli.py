import io
import json
import logging
import subprocess
import sys

import pytest

from nanoserve import Engine, cli
from nanoserve.cli.commands import _parser
from nanoserve.cli.flags import engine_options
from nanoserve.support.log import logger
from tests.helpers import greedy, run

PARAMS = greedy(12, ignore_eos=False)
SUBCOMMANDS = ["generate", "chat", "serve model", "batch in -o out", "debug", "trace -o out"]


def parse(*words):
    return _parser().parse_args(map(str, words))


@pytest.fixture
def refusal(capsys):
    def call(*words):
        with pytest.raises(SystemExit, match="2"):
            parse(*words)
        message, _ = capsys.readouterr().err.splitlines()
        return message

    return call


@pytest.fixture
def command(tiny, capsys, monkeypatch):
    def call(*args, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        status = cli.main(
            [args[0], "-m", str(tiny), "--temperature=0", "--max-tokens=12", *args[1:]]
        )
        return status, *capsys.readouterr()

    return call


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generate_takes_an_argument_or_a_piped_file(command, tiny, encoding):
    expected = (0, run(Engine(tiny), "é\nb", PARAMS)[0].text + "\n")
    assert command("generate", "é\nb", "--no-enable-prefix-caching")[:2] == expected
    assert command("generate", stdin="é\r\nb\r\n".encode(encoding))[:2] == expected


def test_errors_are_one_line(command):
    for args, message in [
        (["--top-p=7"], "top_p"),
        (["--block-size=5"], "block_size"),
        ([], "empty"),
    ]:
        status, out, err = command("generate", "", *args)
        assert (status, out) == (1, "") and message in err.splitlines()[-1]


def test_escapes_from_the_model_do_not_reach_a_terminal(command, monkeypatch):
    pieces = ["a\x1b[2J", "\x9b\tb\n"]
    monkeypatch.setattr(Engine, "stream", lambda *_: (piece for piece in pieces))
    assert command("generate", "Hi")[1] == "a\x1b[2J\x9b\tb\n\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command("generate", "Hi")[1] == "a\\x1b[2J\\x9b\tb\n\n"


def test_help_lists_the_engines_options():
    shown = subprocess.check_output(
        [sys.executable, "-m", "nanoserve", "chat", "--help"], text=True
    )
    assert "--max-num-batched-tokens" in shown and cli.flags.DEFAULT_MODEL[:13] in shown


@pytest.mark.parametrize("subcommand", SUBCOMMANDS)
def test_every_subcommand_takes_vllms_spellings(subcommand):
    flags = "--kv-cache-memory-bytes 2G --max_model_len=32k --max_num_batched_tokens 1K -tp 2"
    flags += " -q int8 --torch-dtype bfloat16 --no_enable_prefix_caching --swap-space 4"
    flags += " --disable-log-stats --enable-chunked-prefill --pipeline-parallel-size 1"
    flags += ' --speculative-config {"method":"ngram","num_speculative_tokens":3}'
    assert engine_options(parse(*subcommand.split(), *flags.split())) == {
        "kv_cache_memory_bytes": 2 * 1024**3,
        "max_model_len": 32_000,
        "max_num_batched_tokens": 1024,
        "tensor_parallel_size": 2,
        "quantization": "int8",
        "dtype": "bfloat16",
        "enable_prefix_caching": False,
        "speculative_model": "ngram",
        "num_speculative_tokens": 3,
    }


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[("77", 77), ("2g", 2 * 10**9), ("3m", 3 * 10**6), ("3M", 3 * 2**20), ("1T", 2**40)],
        *[("25.6k", 25_600), ("1.5K", 1536), ("auto", None), ("-1", None)],
        ("1.001k", 1001),  # in floating point, the product is just below that
    ],
)
def test_sizes_follow_vllms_rule(text, size):
    assert engine_options(parse("chat", "--max-model-len", text)).get("max_model_len") == size


@pytest.mark.parametrize("text", ["2GB", "1.5", "G", ""])
def test_another_size_is_refused_with_examples(refusal, text):
    assert "2G (2 GiB)" in refusal("chat", "--kv-cache-memory-bytes", text)


def test_a_flag_of_vllm_that_cannot_be_honoured_is_refused(command):
    status, out, err = command("generate", "Hi", "--pipeline-parallel-size", "2")
    assert (status, out) == (1, "")
    assert "use tensor_parallel_size" in err


def test_underscores_stay_in_values_and_prompts():
    args = parse("generate", "--stop=--top_k", "--top_k=3", "--", "--max_tokens")
    assert (args.stop, args.top_k, args.prompt) == (["--top_k"], 3, "--max_tokens")


@pytest.mark.parametrize(
    ("flag", "hint"),
    [
        ("--temprature", "; did you mean --temperature?"),
        ("--temp", "; did you mean --temperature?"),
        ("--kv-cache-memory", "; did you mean --kv-cache-memory-bytes?"),
        ("--ctx_size", "; did you mean --max-model-len?"),
        ("--enable-foo", ""),
    ],
)
def test_an_unknown_flag_gets_a_right_hint_or_none(refusal, flag, hint):
    assert refusal("chat", flag, "1") == f"nanoserve chat: error: unknown flag {flag}{hint}"


def test_chat_takes_its_model_with_or_without_a_flag(refusal):
    for words in (["a"], ["-m", "a"], ["--model=a"], ["--think", "a"], ["a", "--system", "b"]):
        assert parse("chat", *words).model == "a"
    assert parse("chat").model == cli.flags.DEFAULT_MODEL
    assert "not allowed with" in refusal("chat", "a", "-m", "b")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_is_source_or_a_file(tmp_path, encoding):
    source = "{{ messages[0].content }} é"
    (tmp_path / "a.jinja").write_text(source, encoding)
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": source}), encoding)
    for given in (source, tmp_path / "a.jinja", tmp_path / "a.json"):
        assert parse("chat", "--chat-template", given).chat_template == source
    assert parse("chat", "--chat-template", source * 500).chat_template == source * 500


def test_bad_templates_and_variables_are_refused_before_the_model_loads(refusal, tmp_path):
    (tmp_path / "empty").touch()
    assert "neither a file nor" in refusal("chat", "--chat-template", tmp_path / "lost.jinja")
    assert "one Jinja template" in refusal("chat", "--chat-template", tmp_path / "empty")
    assert "cannot read" in refusal("chat", "--chat-template", tmp_path)
    for text, cause in [("{a: 1}", "JSON object"), ("[]", "JSON object"), ('{"self":1}', "self")]:
        assert cause in refusal("chat", "--default-chat-template-kwargs", text)


def test_the_log_level_quietens_the_start(command, caplog):
    caplog.set_level(logging.INFO, logger.name)  # which also restores the level in the end
    command("generate", "Hi")
    assert caplog.records
    caplog.clear()
    command("generate", "Hi", "--log-level", "WARNING")
    assert not caplog.records


def test_a_log_line_cannot_control_the_terminal(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    logger.error("a\x1b[2J")
    assert capsys.readouterr().err == "nanoserve: a\\x1b[2J\n"
