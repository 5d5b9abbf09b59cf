import os
import sys

import pytest

from nanoserve.trace import screen, stand_in
from nanoserve.trace.stepper import HELP, Stepper
from tests.helpers import worker_of
from tests.trace.helpers import HOSTILE, experiment, lines


@pytest.fixture
def debug(command):
    """The exit status, and the answer to each command."""

    def call(*args, typed):
        status, out, err = command("debug", *args, stdin="\n".join(typed))
        assert not err or "-m" in args
        return status, [lines(answer)[1:] for answer in out.split("\n> ")[1:]]

    return call


def test_until_stops_at_the_event_and_blocks_show_their_text(debug):
    typed = ["until preempted", "request 2", "request 0", "block 4", "until drafted", "request 0"]
    status, (until, victim, oldest, block, never, ended) = debug("preemption", typed=typed)
    steps = [line for line in until if line.startswith("Step")]
    assert status == 0 and len(steps) == 7
    assert until[until.index(steps[-1]) + 1].startswith("request 2 preempted")
    assert victim[0] == "Request 2 is waiting again with 13 tokens"
    assert "block 0 held positions 0..3: | The| red| fox| ran|" in oldest
    assert block[0].startswith("Block 4 is cached") and "| My| old| cat| sleeps|" in block[1]
    assert never[-1] == "No 'drafted' event came."
    assert ended[0] == "Request 0 has ended (length) at 17 tokens"


def test_requests_can_be_added_and_aborted_on_the_way(debug):
    typed = ["step 2", "abort 1", "add You are a kind fox", "step", "block 0", "request 1"]
    status, (_, abort, add, step, block, gone) = debug("prefix-sharing", typed=typed)
    assert status == 0 and not any("req 1" in line or ",1," in line for line in abort)
    assert add[0] == "Request 3 is waiting with 5 tokens"
    assert any(line.startswith("request 3 cache_hit") for line in step)
    assert block[0] == "Block 0 is shared: 3 refs, 3 cache hits"
    assert gone[0] == "Request 1 has ended (abort) at 16 tokens"


def test_each_group_of_layers_shows_its_table(debug, hybrid):
    args = "sliding-window", "-m", hybrid[0], "--load-format=dummy", "--backend=reference"
    _, (_, request) = debug(*args, typed=["until released", "request 0"])
    window = request.index("Block table of layer group 0, window of 8 tokens:")
    assert request[window + 1] == "1 block released behind the window"
    assert request[request.index("Block table of layer group 1:") + 1].endswith(
        "| The| red| fox| ran|"
    )


def test_a_survivor_of_compression_is_given_no_text_and_a_later_token_its_own(debug):
    typed = ["until compressed", "request 0", "step", "block 11"]
    _, (_, request, _, block) = debug("kv-compression", typed=typed)
    assert [line for line in request if "held" in line] == [
        "block 8 held slots 0..3: |◆|◆|◆|◆|",
        "block 9 held slots 4..7: |◆|◆|◆|◆|",
        "block 10 held slots 8..11: |◆|◆|◆|◆|",
        "block 11 held empty so far",
    ]
    assert block[1] == f"request 0, slot 12, position 30: | {request[2].split()[1]}|"


def test_a_large_pool_is_cut_short_until_map_is_asked(debug):
    args = "--prompt", " ".join(["fox"] * 200), "--num-blocks=100"
    _, (step, whole) = debug(*args, typed=["step", "map"])
    assert step[-1] == "and 60 more: `map` shows all that were used"
    assert "[49 req 0 ]" in whole[-2] and whole[-1] == "and 50 more: never used"


def test_mistakes_get_help_and_change_nothing(debug):
    mistakes = {
        "stpe": "Did you mean 'step'?",
        "!ls": "There is no command '!ls'",
        "step two": "must be a whole number, not 'two'",
        "step 0": "at least 1",
        "run 3": "`step N`",
        "until": "one of admitted, ",
        "request 9": "one of 0, 1, 2; not '9'",
        "abort": "one of 0, 1, 2; not ''",
        "block 16": "from 0 to 15",
        "add": "needs a prompt",
        "add " + "fox " * 70: "too long",
    }
    status, (before, *answers, after) = debug(typed=["map", *mistakes, "map", ""])
    assert status == 1 and before == after
    for answer, message in zip(answers, mistakes.values(), strict=True):
        assert message in answer[0]
    assert answers[0][1:] == lines(HELP)


def test_help_names_every_command():
    commands = {name.removeprefix("do_") for name in vars(Stepper) if name.startswith("do_")}
    assert commands - set(HELP.replace(",", " ").split()) == {"EOF"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_of_commands_may_come_from_windows(command, encoding):
    typed = "add café\n\nstep\nquit\nrun\n"
    expected = command("debug", stdin=typed)
    assert "Step 1 " in expected[1] and "Step 2 " not in expected[1]
    assert command("debug", stdin=typed.replace("\n", "\r\n").encode(encoding)) == expected


def test_a_prompt_cannot_drive_the_terminal(command):
    typed = f"add {HOSTILE}\nstep\nrequest 0\nblock 9\n\x1b[2J\nrequest \x1b[2J\nrun"
    _, out, _ = command("debug", "--prompt", HOSTILE, "--max-tokens=4", stdin=typed)
    assert not {"\x1b", "\x9b"} & set(out)
    assert f"prompt: {repr(HOSTILE)[1:-1]}" in lines(out)


def test_no_color_is_respected(monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "")
    assert screen.paint("text", "held") != "text"
    monkeypatch.setenv("NO_COLOR", "1")
    assert screen.paint("text", "held") == "text"


@pytest.mark.processes
@pytest.mark.skipif(os.name != "posix", reason="it needs a pseudo-terminal")
def test_in_a_real_terminal():
    import pexpect
    import pyte

    args = ["-m", "nanoserve", "debug", "prefix-sharing"]
    env = os.environ | {"TERM": "xterm", "NO_COLOR": "", "COLUMNS": "80"}
    display = pyte.Screen(80, 24)
    stream = pyte.Stream(display)

    def shown_at_next_prompt():
        child.expect_exact("(nanoserve) ")
        stream.feed(child.before + child.after)
        return "\n".join(display.display)

    def background_of(text):
        row = max(i for i, line in enumerate(display.display) if text in line)
        return display.buffer[row][display.display[row].index(text)].bg

    with pexpect.spawn(sys.executable, args, env=env, encoding="utf-8", timeout=180) as child:
        assert stand_in.LABEL in shown_at_next_prompt()
        child.sendline("")
        assert "Step 1 spent 26" in shown_at_next_prompt()
        cells = ["[0 req 0,1,2", "[2 req 0", "[15 blank"]
        assert list(map(background_of, cells)) == ["magenta", "brown", "default"]
        child.sendline("stpe")
        assert "Did you mean 'step'?" in shown_at_next_prompt()
        child.sendline("run")
        assert "No request is left" in shown_at_next_prompt()
        assert background_of("[0 cached") == "cyan"
        child.sendline("quit")
        child.expect(pexpect.EOF)
        assert child.wait() == 0


def test_ctrl_c_in_a_step_returns_to_the_prompt_and_loses_no_token(monkeypatch, capsys):
    def interrupt(*_):
        del worker_of(trial.engine).launch
        raise KeyboardInterrupt

    trial, typed = experiment("preemption"), iter(["run", "run", "request 0", "quit"])
    trial.engine.step()
    worker_of(trial.engine).launch = interrupt
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    assert Stepper(trial).run() == 0
    out = capsys.readouterr().out
    assert "Interrupted" in out and "Request 0 has ended (length) at 17 tokens" in out
