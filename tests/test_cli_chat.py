"""`nanoserve chat`, through a pipe and on a terminal."""

import io
import os
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from nanoserve import Engine, cli
from tests.helpers import greedy
from tests.structured import models

# It refuses markup in a message's content, as gpt-oss's template does.
CHANNELS = (
    "{% for m in messages if '<|channel|>' in m.content %}{{ raise_exception('markup') }}"
    "{% endfor %}{{ reasoning_effort }}" + models.TEMPLATES["channels"]
)
REASONED = "<think>hm</think>ok"


@pytest.fixture(scope="module")
def marked(tiny, tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("marked"), tiny)


@pytest.fixture(scope="module")
def speller(marked):
    with Engine(marked, backend="reference", device="cpu", num_blocks=4) as engine:
        yield engine


@pytest.fixture
def chat(marked, speller, capsys, monkeypatch):
    """Pipes text into a chat in which the model always says the same, and notes each prompt."""
    add_request = Engine.add_request

    def call(text, *flags, says="ok", encoding="utf-8"):
        prompts = []

        def noting(engine, prompt, params):
            prompts.append(prompt.text)
            return add_request(engine, prompt, params)

        piped = io.BufferedReader(io.BytesIO(text.encode(encoding)))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped, "utf-8"))
        monkeypatch.setattr(Engine, "add_request", noting)
        capsys.readouterr()
        with models.saying(speller, says) if says else nullcontext():
            status = cli.main(["chat", str(marked), "--backend=reference", *flags])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, prompts=prompts)

    return call


@pytest.fixture
def typed(chat, monkeypatch):
    """The same for entries that are typed, where an error does not end the talk."""

    def call(entries, *flags, **options):
        monkeypatch.setattr("nanoserve.cli.chat_editor.typed_entries", lambda: entries)
        monkeypatch.setattr(io, "TextIOWrapper", Terminal)
        return chat("", *flags, **options)

    class Terminal(io.TextIOWrapper):
        def isatty(self):
            return True

    return call


def prompt(*questions, answer="ok"):
    return f"{answer}<end>".join(f"user: {question}<end>assistant: " for question in questions)


def test_chat_remembers_until_cleared(chat, marked):
    engine = Engine(marked, backend="reference")
    talk = [{"role": "system", "content": "s"}]
    answers = []
    for line in ("one", "two"):
        talk.append({"role": "user", "content": line})
        (output,) = engine.chat(talk, greedy(12, ignore_eos=False), use_tqdm=False)
        answers.append(output.content)
        talk.append(output.outputs[0].message)
    flags = ["--system=s", "--temperature=0", "--max-tokens=12"]
    result = chat("one\n\ntwo\n/clear\none", *flags, says=None)
    assert answers[0] != answers[1]
    assert (result.status, result.out) == (0, "\n".join([*answers, answers[0], ""]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_piped_line_or_block_is_a_turn(chat, encoding):
    text = 'é\r\n"""\r\n  a\r\n\r\n/bye\r\n"""\r\n"""/help"""\r\n'
    result = chat(text, encoding=encoding)
    assert result.out == "ok\n" * 3
    assert result.prompts[-1] == prompt("é", "  a\n\n/bye", "/help")


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [('"""a\nb\n', "utf-8", "inside a block"), ("aaaé\n", "cp1252", "not UTF-8")],
)
def test_piped_input_that_cannot_be_read_is_an_error(chat, text, encoding, cause):
    result = chat(text, encoding=encoding)
    assert (result.status, result.prompts) == (1, [])
    assert cause in result.err


@pytest.mark.parametrize("last", ["/bye", "/exit"])
def test_commands_do_not_reach_the_model(chat, last):
    result = chat(f"/help\n/?\n{last}\nHi\n")
    assert (result.status, result.out, result.prompts) == (0, "", [])
    assert result.err.count("/set nothink") == 2


@pytest.mark.parametrize("line", ["/hlep", "/load x", "/set verbose", "/clear the table"])
def test_an_unknown_command_is_not_sent_and_forgets_nothing(chat, typed, line):
    assert chat(f"{line}\nb\n").status == 1
    result = typed(["a", line, "b"])
    assert result.prompts == [prompt("a"), prompt("a", "b")]
    assert f"unknown command '{line}'" in result.err


def test_a_slash_may_start_a_message(typed):
    folder = "/" + min(name for name in os.listdir("/") if name.isalpha())
    messages = ["/no/such/file is lost", "/a.txt", f"{folder} is full", "/* c */", "/clear\nthat"]
    messages.append('"""Doc."""\nx = """y"""')  # pasted code, and no block
    assert typed(messages).prompts[-1] == prompt(*messages)


def test_the_system_message_and_the_last_answer_can_be_replaced(chat):
    result = chat('a\n/set system """b\nc"""\n/regen\nd\n', "--system=s")
    system = "system: b\nc<end>"
    assert result.prompts[1:] == [system + prompt("a"), system + prompt("a", "d")]


def test_reasoning_is_shown_apart_and_stored_apart(chat):
    result = chat("a\n/set hidethinking\nb\n", says=REASONED)
    assert result.out == "ok\nok\n"
    assert result.err.count("Thinking...\nhm\n...done thinking.\n") == 1
    assert result.prompts[1] == prompt("a", "b")
    hidden = chat("a\n", "--hidethinking", says=REASONED)
    assert hidden.out == "ok\n"
    assert "hm" not in hidden.err


def test_the_second_turn_works_with_gpt_oss_markup(chat):
    reply = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
    reply += "<|channel|>final<|message|>ok"
    result = chat("a\nb\n", "--chat-template", CHANNELS, "--think=low", says=reply)
    assert (result.status, result.out) == (0, "ok\nok\n")
    assert result.prompts[1] == "low" + prompt("a", "b")


@pytest.mark.parametrize(
    "flag",
    ["--no-think", "--think=false", '--default-chat-template-kwargs={"enable_thinking": false}'],
)
def test_reasoning_can_be_turned_off_and_on(chat, flag):
    result = chat("a\n/set think\nb\n/set nothink\nc\n", flag)
    assert [text.endswith("<think></think>") for text in result.prompts] == [True, False, True]


@pytest.mark.parametrize(
    ("template", "flag", "cause"),
    [
        (models.OPENED, "--no-think", "cannot turn reasoning off"),
        (models.THINKING, "--think=high", "no levels"),
        (models.TEMPLATES["no tools"], "--think", "no reasoning"),
    ],
)
def test_a_switch_that_the_template_ignores_is_refused(chat, template, flag, cause):
    result = chat("a\n", "--chat-template", template, flag)
    assert (result.status, result.prompts) == (1, [])
    assert cause in result.err


def test_a_talk_that_outgrows_the_context_loses_nothing(typed):
    long = "c" * 20
    entries = ["a", "b", long, "x" * 5000, "/regen", long, "/forget", "/regen"]
    result = typed(entries, "--max-model-len=75")
    assert result.err.count("has outgrown the context of 75 tokens") == 2
    assert result.err.count("even alone") == 2
    assert result.prompts == [prompt("a"), prompt("a", "b"), prompt("b", long)]


@pytest.mark.parametrize(
    ("flag", "cause"), [("--max-tokens=3", "--max-tokens 3"), ("--max-model-len=22", "is full")]
)
def test_a_reply_that_is_cut_says_why(chat, flag, cause):
    result = chat("a\n", flag, says="abcdef")
    assert (result.status, result.out) == (0, "abc\n")
    assert cause in result.err


@pytest.mark.parametrize(("says", "kept"), [("uvwxyz", ["a"]), (REASONED, [])])
def test_ctrl_c_keeps_the_answer_so_far(typed, monkeypatch, says, kept):
    step = Engine.step
    engines = []

    def interrupted(engine):
        engines.append(engine)
        if len(engines) == 3:
            raise KeyboardInterrupt
        return step(engine)

    monkeypatch.setattr(Engine, "step", interrupted)
    result = typed(["a", "b"], says=says)
    assert result.prompts[1] == prompt(*kept, "b", answer="uv")
    assert not engines[0].has_unfinished_requests()


def test_escapes_from_the_model_do_not_reach_a_terminal(chat, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    result = chat("a\n", says="<think>\x1b[2Ja</think>\x1b]0;b\x07")
    assert result.out == "\\x1b]0;b\\x07\n"
    assert "\\x1b[2Ja" in result.err
    assert "\x1b" not in result.err


# The program itself, but it prints each prompt.
SPY = """
import sys
from nanoserve import Engine, cli
add_request = Engine.add_request
def noting(engine, prompt, params):
    print("sent", repr(prompt.text))
    return add_request(engine, prompt, params)
Engine.add_request = noting
sys.exit(cli.main())
"""


@pytest.mark.processes
@pytest.mark.skipif(sys.platform == "win32", reason="pexpect needs a pseudo-terminal")
def test_on_a_terminal_a_paste_or_a_block_is_one_turn(marked):
    import pexpect
    import pyte

    screen = pyte.Screen(100, 80)
    stream = pyte.Stream(screen)
    flags = ["--backend=reference", "--device=cpu", "--choice=ok", "--seed=0"]
    template = "{% for message in messages %}|{{ message.content }}{% endfor %}"
    args = ["-c", SPY, "chat", str(marked), *flags, f"--chat-template={template}"]
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}

    def enter(*keys):
        """Returns the prompts that were sent before the editor started again."""
        for some in keys:
            child.send(some)
        child.expect_exact("\x1b[?2004h")  # the editor asks for pastes to be marked
        stream.feed(child.before)
        return re.findall(r"sent '.*\|(.*)'", child.before)

    with pexpect.spawn(sys.executable, args, env=env, encoding="utf-8", timeout=180) as child:
        enter()
        assert enter("\x1b[200~one\r  two\rthree\r\x1b[201~", "\r") == [r"one\n  two\nthree"]
        assert enter("not\rmarked\r") == [r"not\nmarked"]
        child.send('"""a\r')
        child.expect_exact("...")
        stream.feed(child.before + child.after)
        assert enter('b"""\r') == [r"a\nb"]
        assert enter("c\x1b\rd\r") == [r"c\nd"]
        assert enter("ac\x1b[Db\r") == ["abc"]  # with the left arrow
        assert enter("dropped\x03") == []
        assert enter("\x03") == []
        assert enter("/hlep\r") == []
        assert enter("/?\r") == []
        shown = [line.rstrip() for line in screen.display]
        first = shown.index(">>> one")
        assert shown[first + 1 : first + 3] == ["...   two", "... three"]
        assert shown.count("ok") == 5
        assert shown.count("To quit, press Ctrl-D or type /bye.") == 1
        assert any(line.startswith("/bye, /exit") for line in shown)
        line = "x" * 511  # so a line ends where the editor's read of 1,024 bytes does
        assert enter(f"{line}\r{line}\ry\r") == [rf"{line}\n{line}\ny"]
        child.sendeof()
        child.expect(pexpect.EOF)
        assert child.wait() == 0
