"""How each family of models writes tool calls and reasoning. A format is a record of markers."""

import json
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any

from nanoserve.config import EngineConfig
from nanoserve.features.structured import bare
from nanoserve.support import checks


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Without `name_end`, `tags` or `bare_keys`, a call is JSON with a name and arguments."""

    opener: str  # without one, a call can only be the start of the reply
    other_opener: str = ""  # which some models write, whatever their template says
    closer: str = ""
    padding: str = ""  # inside those two, and between calls
    listed: bool = False  # one opener has all calls, as a JSON list
    arguments_key: str = "arguments"
    lead: str = ""  # a special token that may come before a call, and means nothing
    name_end: str = ""  # the name is plain text up to this marker, and the arguments follow
    id_start: str = ""  # between the name and `name_end` stands this marker, and an id
    tags: bool = False  # the name and each argument have a tag, and strings have no quotes
    bare_keys: bool = False  # Gemma 4's: `call:`, the name, and arguments as `bare.py` has them
    channels: bool = False  # gpt-oss's: a reply is messages, whose headers say what each one is

    @property
    def markers(self) -> tuple[str, ...]:
        if self.channels:
            return HEADER_MARKERS
        quote = bare.QUOTE if self.bare_keys else ""
        return self.opener, self.closer, self.name_end, self.id_start, quote

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.other_opener)))

    def write(self, calls: list[tuple[str, str, Any]]) -> str:
        """As a model would write these calls. Each has an id, a name and arguments."""
        if self.channels:
            header = "{} to=functions.{}" + CHANNEL + "commentary json" + MESSAGE
            starts = chain([""], repeat(f"{END}{START}assistant"))
            return "".join(header.format(next(starts), name) + to_json(x) for _, name, x in calls)
        texts = [self._write_one(*call) for call in calls]
        texts = [f"[{', '.join(texts)}]"] if self.listed else texts
        pad = self.padding
        return pad.join(f"{self.opener}{pad}{text}{pad}{self.closer}" for text in texts)

    def _write_one(self, call_id: str, name: str, arguments: Any) -> str:
        if self.tags:
            pairs = arguments.items() if isinstance(arguments, dict) else ()
            values = ((key, x if isinstance(x, str) else to_json(x)) for key, x in pairs)
            lines = "".join(f"{PARAMETER}{key}>\n{x}\n{END_PARAMETER}\n" for key, x in values)
            return f"{FUNCTION}{name}>\n{lines}{END_FUNCTION}"
        if self.bare_keys:
            return f"{CALL}{name}{bare.write(arguments)}"
        if self.name_end:
            marked_id = self.id_start and self.id_start + call_id
            return f"{name}{marked_id}{self.name_end}{to_json(arguments)}"
        return to_json({"name": name, self.arguments_key: arguments})


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    label: str = ""  # a word that follows the opener, and is not part of the reasoning

    @property
    def markers(self) -> tuple[str, ...]:
        return HEADER_MARKERS if self == CHANNELS else (self.opener, self.closer)


to_json = json.JSONEncoder(ensure_ascii=False).encode
CALL = "call:"
FUNCTION = "<function="
END_FUNCTION = "</function>"
PARAMETER = "<parameter="
END_PARAMETER = "</parameter>"
START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
HEADER_MARKERS = START, CHANNEL, CONSTRAIN, MESSAGE, END
# What follows an opener that reasoning only talks about, as in "I should use <tool_call> tags".
MENTION = r"""[`'".,]| [^\s{\[<]"""

HERMES = ToolFormat(opener="<tool_call>", closer="</tool_call>", padding="\n")
_TAGGED = replace(HERMES, other_opener=FUNCTION, tags=True)
_LLAMA = ToolFormat(opener="", arguments_key="parameters", lead="<|python_tag|>")
# By vLLM's names. Where a name has several formats, the chat template chooses among them.
TOOL_FORMATS = {
    "hermes": (HERMES,),
    "qwen3_coder": (_TAGGED,),
    "qwen3_xml": (_TAGGED,),
    "mistral": (
        ToolFormat(opener="[TOOL_CALLS]", listed=True),
        ToolFormat(opener="[TOOL_CALLS]", name_end="[ARGS]"),
        ToolFormat(opener="[TOOL_CALLS]", name_end="[ARGS]", id_start="[CALL_ID]"),
    ),
    "granite": (ToolFormat(opener="<|tool_call|>", other_opener="<tool_call>", listed=True),),
    "granite4": (HERMES,),
    "llama3_json": (_LLAMA,),
    "openai": (ToolFormat(opener=CHANNEL, channels=True),),
    "gemma4": (ToolFormat(opener="<|tool_call>", closer="<tool_call|>", bare_keys=True),),
}
CHANNELS = ReasoningFormat(f"{CHANNEL}analysis{MESSAGE}", END)
_THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = {
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
    "olmo3": _THINK,
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "openai_gptoss": CHANNELS,
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", label="thought"),
    "none": None,
}


def is_analysis(header: str) -> bool:
    """Whether this header of gpt-oss's starts reasoning. Calls are sent in that channel too."""
    return f"{CHANNEL}analysis" in header and "to=functions." not in header


def check_overrides(config: EngineConfig) -> None:
    for option, known in (
        ("tool_call_parser", TOOL_FORMATS),
        ("reasoning_parser", REASONING_FORMATS),
    ):
        if (name := getattr(config, option)) is not None:
            checks.one_of(option, name, known)
