"""Finds the tools whose parameters a template does not show in full, and inlines references.

Some templates write a schema in a notation of their own, and leave out what that has no words for.
To see what arrives, each name and each listed value gets a rare character in place of its last.
A longer mark would change the result: gpt-oss's template hides a type whose text is long.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from nanoserve.features.structured.schemas.document import KEYWORDS, Document, inner_schemas
from nanoserve.text.template_probe import QUESTION, Probe

MAX_DEPTH = 24  # of the schemas around a reference that is inlined
MAX_GROWTH = 8  # what is inlined may be this many times as long as the schema
_RARE = range(0x20000, 0x2A6D7)  # ideographs, which have no case and which Python prints
_DEFINITIONS = ("$defs", "definitions")
_MISTAKEN_FOR_KEYWORDS = KEYWORDS | {"description", "nullable", "title", "default"}


def parameters_of(tool: Any) -> Any:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    parameters = function.get("parameters") if isinstance(function, Mapping) else None
    return parameters if isinstance(parameters, dict) else {}


def hidden_parameters(tools: Sequence[Any], probe: Probe) -> tuple[frozenset[int], frozenset[int]]:
    """The numbers of the tools whose references must be inlined, and of those that need text."""
    return _hidden(json.dumps(list(map(parameters_of, tools)), default=str), probe)


@lru_cache(16)
def _hidden(text: str, probe: Probe) -> tuple[frozenset[int], frozenset[int]]:
    schemas = json.loads(text)
    # If the template refuses these tools, the check of the whole conversation deals with that.
    lossy = _lossy(dict(enumerate(schemas)), probe) or frozenset()
    if not lossy:
        return lossy, lossy
    still_lossy = _lossy({number: inlined(schemas[number]) for number in lossy}, probe)
    return (frozenset(), lossy) if still_lossy is None else (lossy, still_lossy)


def _lossy(schemas: dict[int, Any], probe: Probe) -> frozenset[int] | None:
    """The schemas of which a name or a value does not arrive. None if the template refuses."""
    used = set(json.dumps(schemas, ensure_ascii=False))
    unused = (chr(code) for code in _RARE if chr(code) not in used)
    copies = {number: json.loads(json.dumps(schema)) for number, schema in schemas.items()}
    marks = {number: _mark(schema, unused, probe) for number, schema in copies.items()}
    prompt = _offer(probe, list(copies.values()))
    if not prompt:
        return None
    found = set(prompt)
    if "\\ud8" in prompt:  # the template escapes what is not ASCII
        pieces = prompt.split("\\ud8")[1:]
        escapes = {"\\ud8" + piece[:8] for piece in pieces}
        found |= {chr(code) for code in _RARE if json.dumps(chr(code))[1:-1] in escapes}
    return frozenset(number for number, needed in marks.items() if not needed <= found)


def _mark(schema: dict[str, Any], unused: Iterator[str], probe: Probe) -> set[str]:
    """Changes the schema, and returns the marks. An empty one stands for a part that is lost."""
    marks = set()

    def marked(text: str) -> str:
        mark = next(unused, "")
        marks.add(mark)
        return text[:-1] + mark if mark else text

    for part in list(_all_parts(schema)):
        if isinstance(listed := part.get("properties"), dict):
            if any(_drops_name(probe, name) for name in listed.keys() & _MISTAKEN_FOR_KEYWORDS):
                marks.add("")
            names = {name: marked(name) for name in listed}
            part["properties"] = {names[name]: inner for name, inner in listed.items()}
            if isinstance(required := part.get("required"), list):
                part["required"] = [names.get(str(name), name) for name in required]
        if isinstance(values := part.get("enum"), list):
            texts = [at for at, value in enumerate(values) if isinstance(value, str)]
            for at in texts[-1:]:
                values[at] = marked(values[at])
        elif isinstance(part.get("const"), str):
            part["const"] = marked(part["const"])
    return marks


def _all_parts(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        yield part
        waiting += inner_schemas(part)


@lru_cache(256)
def _drops_name(probe: Probe, name: str) -> bool:
    """Gemma 4's template skips a parameter that is called `description` or `type`."""
    listed = {"a": {"type": "string", "description": "A"}}
    without = _offer(probe, [{"type": "object", "properties": listed}])
    with_name = _offer(probe, [{"type": "object", "properties": listed | {name: listed["a"]}}])
    return bool(without) and with_name == without


def _offer(probe: Probe, schemas: list[Any]) -> str:
    functions = ({"name": "f", "description": "A", "parameters": schema} for schema in schemas)
    return probe.render([QUESTION], tools=[{"type": "function", "function": f} for f in functions])


def inlined(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy with the targets in place of references. Recursive ones stay, with the definitions."""
    document = Document(schema)
    room = MAX_GROWTH * len(json.dumps(schema, default=str))
    has_references = False

    def copy(part: dict[str, Any], around: tuple[int, ...]) -> dict[str, Any]:
        nonlocal room, has_references
        around = (*around, id(part))
        inlined = _with_inner(part, lambda inner: copy(inner, around))
        if not isinstance(part.get("$ref"), str):
            return inlined
        target = _target(document, part)
        if target is None or id(target) in around or len(around) > MAX_DEPTH or room < 0:
            has_references = True
            return inlined
        room -= len(json.dumps(target, default=str))
        del inlined["$ref"]
        whole = copy(target, around)
        if (inlined.keys() & whole.keys() & KEYWORDS) - {"type"}:  # neither may replace the other
            return inlined | {"allOf": [whole, *inlined.get("allOf", ())]}
        return whole | inlined

    whole = copy(schema, ())
    kept = {key: schema[key] for key in _DEFINITIONS if key in schema and has_references}
    return whole | kept


def _target(document: Document, part: dict[str, Any]) -> dict[str, Any] | None:
    try:
        target = document.target(part)
    except ValueError:  # a tool that is not enforced may refer to anything
        return None
    return target if isinstance(target, dict) else None


def _with_inner(
    part: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """A copy without definitions, in which the schemas directly inside it are changed."""
    without_definitions = {key: value for key, value in part.items() if key not in _DEFINITIONS}
    inner = set(map(id, inner_schemas(without_definitions)))

    def changed(value: Any) -> Any:
        if id(value) in inner:
            return change(value)
        if isinstance(value, dict):
            return {key: change(x) if id(x) in inner else x for key, x in value.items()}
        if isinstance(value, list):
            return [change(x) if id(x) in inner else x for x in value]
        return value

    return {key: changed(value) for key, value in without_definitions.items()}
