"""Describes the public surface as `{name: description}`, and says what a later one has broken.

A callable is a list of `[name, kind, default]`, with no default if the argument is required.
Any other member is null, or `{"value": ...}` if a subclass inherits that value.
A command lists what it requires, and a flag how it differs from one optional value with no default.
"""

import argparse
import importlib
import inspect
import runpy
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import is_typeddict
from unittest import mock

from nanoserve import SamplingParams
from nanoserve.cli import main
from nanoserve.families import Llama
from nanoserve.scheduler import Scheduler
from tests.release import cases, checkpoint

BENCH = Path(__file__).parents[2] / "bench.py"
MODULES = ["nanoserve", "nanoserve.families", "nanoserve.policies", "nanoserve.trace"]
RAY = "nanoserve.ray_data"
POSITIONAL = ("positional_only", "positional_or_keyword")
SPECIAL = "__enter__ __exit__ __aenter__ __aexit__ __getitem__ __call__ __len__ _repr_html_"


def parameters(function):
    if is_typeddict(function):  # it has no signature
        return [[name, "keyword_only"] for name in function.__annotations__]
    return [
        [p.name, p.kind.name.lower(), *([] if p.default is p.empty else [repr(p.default)])]
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and not p.name.startswith("_")
    ]


def members(title, thing):
    """Of a class or an instance. Fields and properties are alike, since users read both alike."""
    kind = thing if isinstance(thing, type) else type(thing)
    names = {*dir(thing), *getattr(kind, "__dataclass_fields__", ())}
    for builtin in (dict, tuple):
        names -= set(dir(builtin)) if issubclass(kind, builtin) else set()
    found = {}
    for name in sorted(names):
        if name in SPECIAL.split() or not name.startswith("_"):
            member = getattr(kind, name, None)
            is_method = inspect.isroutine(member) and not name.startswith("_")
            found[f"{title}.{name}"] = parameters(member) if is_method else None
            inherited = thing is kind and not is_dataclass(kind)
            if inherited and isinstance(member, int | str):
                found[f"{title}.{name}"] = {"value": member}
    return found


def exports(module_name):
    module, found = importlib.import_module(module_name), {}
    exported = {name: getattr(module, name) for name in module.__all__ if hasattr(module, name)}
    for name, thing in exported.items():
        title = f"{module_name}.{name}"
        is_protocol = getattr(thing, "_is_protocol", False)
        found[title] = parameters(thing) if callable(thing) and not is_protocol else None
        if isinstance(thing, type):
            found |= members(title, thing)
    return found


def records(folder):
    """What users get back. These classes have no public names, so an engine has to make them."""
    with cases.start(checkpoint.save(folder)) as engine:
        engine.add_request(cases.PROMPT, SamplingParams(max_tokens=2, ignore_eos=True))
        report, snapshot = engine.step(), engine.snapshot()
        things = {
            "metrics": engine.step().finished[0].metrics,
            "stats": engine.stats,
            "delta": report.deltas[0],
            "event": report.events[0],
            "plan": report.plan,
            "chunk": report.plan.chunks[0],
            "snapshot": snapshot,
            "snapshot request": snapshot.running[0],
            "snapshot block": snapshot.blocks[0],
            "tokenizer": engine.get_tokenizer(),
            "family": (family := Llama(checkpoint.CONFIG)),
            "family layer": family.config.layers[0],
        }
        return {k: v for title, thing in things.items() for k, v in members(title, thing).items()}


def parser_of(program):
    """Stops the program as it is about to read its arguments."""
    spy = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with spy as parse_args, suppress(SystemExit):
        program()
    return parse_args.call_args.args[0]


def flags(title, parser):
    found, required, position = {}, set(), 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                found |= flags(f"{title} {name}", command)
        elif action.help != argparse.SUPPRESS:
            position += not action.option_strings
            default = None if action.default == argparse.SUPPRESS else action.default
            repeats = isinstance(action, argparse._AppendAction) or None
            usage = {"nargs": action.nargs, "default": default, "repeats": repeats}
            for name in action.option_strings or [f"argument {position}"]:
                found[f"{title} {name}"] = {k: v for k, v in usage.items() if v is not None}
                found |= {f"{title} {name} {choice}": None for choice in action.choices or ()}
            if action.required and action.nargs != "*":
                required.add(min(action.option_strings or [name], key=len))
    return {title: {"required": sorted(required)}, **found}


def run_bench():
    runpy.run_path(str(BENCH), run_name="__main__")


def describe(part, folder):
    if part == "records":
        return records(folder)
    if part == "scheduler":
        return members("Scheduler", Scheduler)
    if part == "command":
        return flags("nanoserve", parser_of(lambda: main([])))
    if part == "bench":
        return flags("bench.py", parser_of(run_bench))
    return exports(part)


PARTS = [*MODULES, RAY, "records", "scheduler", "command", "bench"]


def breaks(old, new):
    """Each way in which code written for the surface `old` could fail on `new`."""
    for name, was in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif isinstance(was, list) and isinstance(new[name], list):
            yield from (f"{name}: {why}" for why in broken_calls(was, new[name]))
        elif isinstance(was, dict) and "required" in was:
            added = set(new[name]["required"]) - set(was["required"])
            yield from (f"{name} now requires {flag}" for flag in sorted(added))
        elif was is not None and was != new[name] and not is_wider(was, new[name]):
            yield f"{name} was {was}, and is now {new[name]}"


def is_wider(was, now):
    """A flag or argument whose value was required may make it optional."""
    return isinstance(was, dict) and "nargs" not in was and now == was | {"nargs": "?"}


def broken_calls(old, new):
    now = {name: (i, kind, default) for i, (name, kind, *default) in enumerate(new)}
    for position, (name, kind, *default) in enumerate(old):
        if kind == "positional_only" and position < len(new):
            name = new[position][0]  # no caller spells it
        if kind.startswith("var_"):  # its name is nothing to a caller
            if kind not in (parameter[1] for parameter in new):
                yield f"{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        else:
            new_position, new_kind, new_default = now.pop(name)
            if new_kind not in (kind, "positional_or_keyword"):
                yield f"{name} is now {new_kind}"
            elif kind in POSITIONAL and new_position != position:
                yield f"{name} has moved"
            if default and default != new_default:
                yield f"{name} no longer defaults to {default[0]}"
    for name, (_, kind, default) in now.items():
        if not (default or kind.startswith("var_")):
            yield f"{name} is new and required"
