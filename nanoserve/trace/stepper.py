"""The commands of `nanoserve debug`. Each `do_` method is one; `screen.py` draws for them."""

import cmd
import difflib
import io
import json
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import get_args

from nanoserve.session import step_report
from nanoserve.session.snapshot import RequestState, Snapshot
from nanoserve.session.step_report import StepReport
from nanoserve.step import Chunk, Event, EventKind
from nanoserve.support import checks
from nanoserve.support.terminal import harmless
from nanoserve.trace import screen
from nanoserve.trace.last_holders import LastHolders
from nanoserve.trace.recorder import aborted
from nanoserve.trace.scenarios import Experiment
from nanoserve.trace.spelling import CUT, CUT_DRAFT_NOTE, Speller

HELP = f"""\
  step [N]      run one step, or N. At the prompt, so does Enter
  until EVENT   run until one of: {", ".join(get_args(EventKind)[:4])},
                {", ".join(get_args(EventKind)[4:])}
  run           run to the end
  map           the queues, and every block that was ever used
  request ID    a request's text and block tables
  block ID      a block's holders and text
  add TEXT      queue a prompt
  abort ID      end a request now
  help, quit
On the map, a block is held by one request, shared by several, cached (free,
but findable until it is reused) or blank."""
MAP_BLOCKS = 40  # the most blocks shown after a step; more would scroll the step off screen


class Stepper(cmd.Cmd):
    def __init__(self, experiment: Experiment) -> None:
        super().__init__()
        self._experiment = experiment
        self._engine = experiment.engine
        self._spell = Speller(self._engine)
        self._ended: dict[str, RequestState] = {}
        self._last_holders = LastHolders()
        self._retold: dict[int, list[Event]] = {}  # events that are yet to be printed, by step
        self._engine.session.watchers.append(self._watch)
        self._interactive = sys.stdin.isatty()
        self._refusals = 0
        self.prompt = "(nanoserve) " if self._interactive else ""

    def run(self) -> int:
        """Run commands until input ends. With piped input, returns 1 if any was refused."""
        print(screen.paint(self._experiment.title, "bold"))
        print(harmless(self._experiment.about), end="\n\n")
        self._show_state()
        if self._interactive:
            hint = f", or try `until {event}`" if (event := self._experiment.event) else ""
            print(f"\nPress Enter to step{hint}. `help` lists the commands.")
        elif isinstance(sys.stdin, io.TextIOWrapper) and hasattr(sys.stdin.buffer, "peek"):
            encoding = json.detect_encoding(sys.stdin.buffer.peek(4))  # as Windows tools save it
            sys.stdin.reconfigure(encoding=encoding, newline=None)
        while True:
            try:
                self.cmdloop()
                return int(self._refusals > 0 and not self._interactive)
            except KeyboardInterrupt:
                if not self._interactive:
                    raise
                print("\nInterrupted. `quit` or Ctrl-D leaves.")

    def onecmd(self, line: str) -> bool:
        if not self._interactive and line.strip() not in ("", "EOF"):
            print(f"\n> {harmless(line)}")  # so that the output reads as a dialogue
        try:
            return super().onecmd(line)
        except (ValueError, TypeError) as error:
            self._refusals += 1
            print(harmless(str(error)))
            return False

    def emptyline(self) -> bool:
        return self._interactive and self.onecmd("step")

    def default(self, line: str) -> None:
        word = line.split()[0]
        names = [name for name in self.completenames("") if name != "EOF"]
        nearest = difflib.get_close_matches(word.lower(), names, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"There is no command {checks.brief(word)}.{hint}\n{HELP}")

    def do_help(self, _: str) -> None:
        print(HELP)

    def do_step(self, count: str) -> None:
        steps = _number("the number of steps", count or "1", 1)
        last = self._engine.stats.steps + steps
        self._step_until(lambda report: report.number >= last)

    def do_until(self, event: str) -> None:
        kind = checks.one_of("the event", event, get_args(EventKind))
        if not self._step_until(lambda report: any(e.kind == kind for e in report.events)):
            print(f"No {kind!r} event came.")

    def do_run(self, rest: str) -> None:
        if rest:
            raise ValueError("`run` goes to the end; `step N` and `until EVENT` stop sooner")
        self._step_until(lambda _: False)

    def do_map(self, _: str) -> None:
        snapshot = self._engine.snapshot()
        print(screen.overview(snapshot, snapshot.num_blocks))

    def do_request(self, request_id: str) -> None:
        print(screen.request_details(self._find(request_id), self._engine.snapshot(), self._spell))

    def do_block(self, number: str) -> None:
        snapshot = self._engine.snapshot()
        block_id = _number("the block", number, 0, snapshot.num_blocks - 1)
        print(screen.block_details(block_id, snapshot, self._spell, self._last_holders))

    def do_add(self, prompt: str) -> None:
        if not prompt:
            raise ValueError("`add` needs a prompt, as in: add Tell me a story.")
        self.do_request(self._experiment.add(checks.text("the prompt", prompt)))

    def do_abort(self, request_id: str) -> None:
        request = self._find(request_id)
        if request.finish_reason:
            raise ValueError(f"request {request_id} has already ended")
        self._engine.abort_request(request_id)
        self._ended[request_id] = aborted(request)
        print(f"Request {request_id} is aborted.")
        self._show_state()

    def do_quit(self, _: str) -> bool:
        return True

    def do_EOF(self, _: str) -> bool:
        print(end="\n" if self._interactive else "")
        return True

    def _step_until(self, reached: Callable[[StepReport], bool]) -> bool:
        found = False
        while not found and self._engine.has_unfinished_requests():
            report = self._engine.step()
            report = replace(report, events=self._retold.pop(report.number, report.events))
            headline, *rows = step_report.as_text(report, self._spell_drafts).splitlines()
            if any(CUT in row for row in rows if " verify: " in row):
                rows.append(f"  {CUT_DRAFT_NOTE}")
            print(screen.paint(headline, "bold"), *rows, sep="\n")
            found = reached(report)
        print()
        self._show_state()
        return found

    def _spell_drafts(self, chunk: Chunk) -> list[str]:
        request = self._last_holders.requests[chunk.request_id]
        return self._spell.drafts(request, chunk.start + 1, chunk.token_ids[1:])

    def _show_state(self) -> None:
        if not self._engine.has_unfinished_requests():
            print("No request is left. `add TEXT` queues one.")
        print(screen.overview(self._engine.snapshot(), MAP_BLOCKS))

    def _find(self, request_id: str) -> RequestState:
        snapshot = self._engine.snapshot()
        known = self._ended | {r.id: r for r in snapshot.running + snapshot.waiting}
        return known[checks.one_of("the request", request_id, sorted(known, key=int))]

    def _watch(self, report: StepReport, snapshot: Snapshot) -> None:
        self._retold[report.number] = self._last_holders.retell(report, snapshot).events
        self._last_holders.note(report, snapshot)
        self._ended |= {request.id: request for request in snapshot.ended}


def _number(name: str, text: str, low: int, high: float = math.inf) -> int:
    if not text.removeprefix("-").isdecimal():
        raise ValueError(f"{name} must be a whole number, not {checks.brief(text)}")
    return checks.integer(name, int(text), low, high)
