"""A form costs the engine's own process little, however much work it could cause."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from nanoserve.features.structured import remote, walker
from tests.structured.walks import accepts, allowed, matchers

pytestmark = pytest.mark.slow

# It writes up to 40 tokens of each form, and the system kills it if that takes too much.
CAPPED = """
import json, resource, sys, time
import psutil
from nanoserve.features.structured.formats import TOOL_FORMATS
from tests.structured.test_strict_calls import call_matchers
from tests.structured.walks import STOP, allowed, matchers

def outcome(form):
    try:
        if "tool" in form:
            matcher = call_matchers(form["tool"], TOOL_FORMATS[form["parser"]][0])()
        else:
            matcher = matchers(**form)()
    except ValueError as error:
        return str(error)
    for _ in range(40):
        matcher.forced()
        options = allowed(matcher)
        if matcher.error:
            return matcher.error
        if options[0] == STOP or matcher.advance(options[0]):
            break
    return "written"

forms = json.load(sys.stdin)
outcome({"regex": "a"})
# Only soft limits are set, so the workers can set their own.
memory = psutil.Process().memory_info().vms + (200 << 20)
resource.setrlimit(resource.RLIMIT_AS, (memory, resource.RLIM_INFINITY))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 5, resource.RLIM_INFINITY))
print(json.dumps({name: outcome(form) for name, form in forms.items()}))
"""


def outcomes(forms):
    command = [sys.executable, "-c", CAPPED]
    root = Path(__file__).parents[2]
    text = json.dumps(forms)
    done = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, cwd=root)
    assert done.returncode == 0
    return json.loads(done.stdout)


def doubling(levels, keyword):
    """Each definition refers to the next twice."""
    definitions = {str(levels): {"const": "a" * 100}}
    for level in range(levels):
        inner = {"$ref": f"#/$defs/{level + 1}"}
        shapes = {
            "prefixItems": {"type": "array", "prefixItems": [inner, inner], "minItems": 2},
            "anyOf": {"anyOf": [inner, inner | {"minLength": 1}]},
        }
        definitions[str(level)] = shapes[keyword]
    return {"$ref": "#/$defs/0", "$defs": definitions}


def ambiguous(start):
    names = [f"r{number}" for number in range(600)]
    rules = "".join(f'{name}: s s | "a"\n' for name in names)
    return f"start: {start}\ns: {' | '.join(names)}\n{rules}"


CHEAP = {
    "a long run": {"regex": "a{1000000}"},
    "nested runs": {"regex": "((a{1000}){1000}){1000}"},
    "a run after a choice": {"regex": "[ab]{9}(c{1000}){1000000}"},
    "a run in a schema": {"json": {"type": "string", "pattern": "^a*$", "minLength": 10**6}},
    "a long choice": {"choice": ["ab " * 25_000, "b"]},
    "many choices": {"choice": [f"w{number}" for number in range(12_000)]},
    "a run in GBNF": {"grammar": 'root ::= ("a"{2000}){2000} | "b" root "c"'},
    "blank lines": {"grammar": "\n" * 200_000 + 'start: "a"'},
    "constants that double": {"json": doubling(30, "prefixItems")},
    "a huge minItems": {"json": {"type": "array", "minItems": 10**9}},
    "a huge maxItems": {"json": {"type": "array", "maxItems": 10**9}},
    "many tagged objects": {
        "json": {
            "type": "object",
            "required": ["kind"],
            "oneOf": [{"properties": {"kind": {"const": number}}} for number in range(300)],
        }
    },
    "many titled constants": {
        "json": {"oneOf": [{"const": f"c{number}", "title": "C"} for number in range(3000)]}
    },
    "many dependencies": {
        "json": {
            "type": "object",
            "properties": {f"k{number}": {"type": "null"} for number in range(40)},
            "dependentRequired": {f"k{number}": [f"k{number + 20}"] for number in range(20)},
        }
    },
}
RUINOUS = {
    "alternatives that double": {"json": doubling(40, "anyOf")},
    "ambiguous at once": {"grammar": ambiguous('s "!"')},
    "ambiguous later": {"grammar": ambiguous('/[ab]{20}/ s "!"')},
}
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limits")


@only_linux
def test_cost_follows_the_tokens_that_are_written():
    assert outcomes(CHEAP) == dict.fromkeys(CHEAP, "written")


@only_linux
def test_a_ruinous_form_is_refused_or_ends_its_own_request():
    for name, outcome in outcomes(RUINOUS).items():
        assert outcome.startswith("the structured output is too complex"), name


@only_linux
@pytest.mark.parametrize("parser", ["qwen3_coder", "gemma4"])
def test_parameters_that_share_a_definition_do_not_multiply_the_work(parser):
    def tool(schema, count):
        keys = [f"p{number}" for number in range(count)]
        shared = {"$defs": {"big": {"enum": [0] * 30_000}}}
        whole = {"properties": dict.fromkeys(keys, schema), "required": keys, **shared}
        return {"tool": whole, "parser": parser}

    used = tool({"$ref": "#/$defs/big"}, 3000)
    found = outcomes({"unused": tool({"type": "null"}, 100), "used": used})
    assert found["unused"] == "written"
    assert ("1,000,000 characters" if parser == "qwen3_coder" else "written") in found["used"]


def test_slow_masks_end_all_the_completions_of_their_request_only(monkeypatch):
    look = walker.Walker.look
    monkeypatch.setattr(walker.Walker, "look", lambda *given: look(*given)._replace(seconds=1))
    new_matcher = matchers(regex="[ab]+")
    assert accepts(new_matcher, "aaa")
    assert not accepts(new_matcher, "aaa")
    other = new_matcher()
    other.advance(ord("a"))
    assert "masks take over 0.1 seconds" in other.error
    assert accepts(matchers(regex="[ab]+"), "aaa")


@pytest.mark.parametrize("fault", ["error", "time"])
def test_a_failed_mask_counts_only_if_its_draft_is_accepted(monkeypatch, fault):
    look = walker.Walker.look

    def failing_after_b(self, path):
        if path != walker.path_of(list(b"b")):
            return look(self, path)
        if fault == "time":
            return walker.Look(b"", error="too slow", seconds=float("inf"))
        return look(self, walker.path_of(list(b"?")))  # which puts llguidance into its error state

    monkeypatch.setattr(walker.Walker, "look", failing_after_b)
    rejecting, accepting = (matchers(regex="[ab][cd]+")() for _ in range(2))
    assert allowed(rejecting, list(b"b")) == allowed(accepting, list(b"b")) == []
    rejecting.advance(ord("a"))
    accepting.advance(ord("b"))
    assert (bytes(allowed(rejecting)), rejecting.error) == (b"cd", None)
    assert allowed(accepting) == [] and "too complex" in accepting.error


def test_a_completion_goes_on_when_its_worker_is_killed():
    matcher = matchers(grammar='start: "(" start ")" | "x"')()
    for token in b"(((":
        matcher.advance(token)
    workers = [p for p in psutil.Process().children() if remote.__file__ in p.cmdline()]
    assert workers
    for worker in workers:
        worker.kill()
    assert [matcher.advance(token) for token in b"x)))"] == [False, False, False, True]


def test_a_rejected_draft_leaves_no_trace_in_the_next_mask():
    matcher = matchers(grammar='start: "a" X "1" | "b" X "2"\nX: /x+/')()
    assert bytes(allowed(matcher, list(b"axx"))) == b"1x"
    assert bytes(allowed(matcher, list(b"bxx"))) == b"2x"
