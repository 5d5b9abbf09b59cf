import io
import subprocess
import sys

import pytest

from nanoserve import Engine, cli
from tests.helpers import greedy, run

PARAMS = greedy(12, ignore_eos=False)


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


def test_chat_remembers_until_cleared(command, tiny):
    engine, talk, answers = Engine(tiny), [{"role": "system", "content": "s"}], []
    for line in ("one", "two"):
        talk.append({"role": "user", "content": line})
        answers.append(engine.chat(talk, PARAMS, use_tqdm=False)[0].text)
        talk.append({"role": "assistant", "content": answers[-1]})
    status, out, _ = command("chat", "--system=s", stdin=b"one\n\ntwo\n/clear\none")
    assert (status, out) == (0, "\n".join([*answers, answers[0], ""]))


def test_errors_are_one_line(command):
    for args, message in [
        (["--top-p=7"], "top_p"),
        (["--block-size=5"], "block_size"),
        ([], "empty"),
    ]:
        status, out, err = command("generate", "", *args)
        assert (status, out) == (1, "") and message in err.splitlines()[-1]


def test_escapes_from_the_model_do_not_reach_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    cli.commands._show(piece for piece in ["a\x1b[2J", "\x9b\tb\n"])
    assert capsys.readouterr().out == "a\\x1b[2J\\x9b\tb\n\n"


def test_help_lists_the_engines_options():
    shown = subprocess.check_output(
        [sys.executable, "-m", "nanoserve", "chat", "--help"], text=True
    )
    assert "--max-num-batched-tokens" in shown and cli.flags.DEFAULT_MODEL[:13] in shown
