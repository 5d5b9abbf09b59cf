"""Small templates of our own. Each loses or refuses what the real template of its name does."""

from tests.structured.models import TEMPLATES

_REFUSE = "{{ raise_exception('not like that') }}"
_OFFER = "{% if tools %}tools: {{ tools | tojson }}<end>{% endif %}"
_REPLY = "{% if add_generation_prompt %}assistant: {% endif %}"
_OPENING_SYSTEM = "{% if messages[0].role == 'system' %}{{ messages[0].content }}<end>{% endif %}"
_HERMES = (
    '{% for c in m.tool_calls or [] %}<tool_call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}'
)


def _each(body, where="true"):
    return "{% for m in messages if " + where + " %}" + body + "{% endfor %}"


def _if(condition, text, otherwise=""):
    return "{% if " + condition + " %}" + text + "{% else %}" + otherwise + "{% endif %}"


_TURN = "{{ m.role }}: {{ m.content }}<end>"
_ALTERNATION = _if("m.role != loop.cycle('user', 'assistant')", _REFUSE)
_SINCE_THE_USER = "'user' not in messages[loop.index:] | map(attribute='role')"
_IS_ANSWERED = (
    "messages[loop.index:] | selectattr('role', 'eq', 'assistant') "
    "| rejectattr('tool_calls') | list"
)

FUSSY = {
    # No system message, no tools, and strictly alternating turns.
    "gemma 2": _each(_ALTERNATION + _TURN) + _REPLY,
    # It reads tools only from a key of the system message.
    "phi-4-mini": _each("{{ m.role }}: {{ m.content }}{{ m.tools }}<end>") + _REPLY,
    # It shows the system message only in a last message of the user, and no text beside calls.
    # Like its successors, it refuses an empty reply.
    "mistral nemo": "{% set system = messages[0].content if messages[0].role == 'system' %}"
    "{% set messages = messages[1:] if messages[0].role == 'system' else messages %}"
    + _each(_ALTERNATION, "m.role != 'tool' and not m.tool_calls")
    + _each(_REFUSE, "m.role == 'assistant' and not m.content and not m.tool_calls")
    + _each(
        _if(
            "m.role == 'user' and m == messages | selectattr('role', 'eq', 'user') | list | last",
            "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}",
        )
        + _if(
            "m.tool_calls",
            "[TOOL_CALLS][{% for c in m.tool_calls %}"
            + _if("c.id | length != 9", _REFUSE, "{{ c.function | tojson }}")
            + "{% endfor %}]",
            "{{ m.role }}: "
            + _if("m.role == 'user' and loop.last and system", "{{ system }}\n\n")
            + "{{ m.content }}<end>",
        )
    ),
    # One system message, a question of the user, and only the reasoning since that question.
    "qwen3.5": _if("'user' not in messages | map(attribute='role')", _REFUSE)
    + _OFFER
    + _each(
        _if("m.role == 'developer' or (m.role == 'system' and not loop.first)", _REFUSE)
        + "{{ m.role }}: "
        + _if(
            f"m.reasoning_content and {_SINCE_THE_USER}", "<think>{{ m.reasoning_content }}</think>"
        )
        + "{{ m.content.split('</think>')[-1] }}"
        + _HERMES
        + "<end>"
    )
    + _if("add_generation_prompt", "assistant: <think>"),
    # It drops later system messages, all calls but the first, and text beside answered calls.
    "gpt-oss": _OPENING_SYSTEM
    + "{% for t in tools or [] %}{{ '// ' + t.function.description }} {{ t.function.name }}"
    "{% for key, x in t.function.parameters.properties.items() %} {{ key }}"
    "{{ ' = ' + x.default if x.default }}{% endfor %}<end>{% endfor %}"
    + _each(
        _if(
            "m.role == 'tool' and not messages[:loop.index] | selectattr('tool_calls') | list",
            _REFUSE,
        )
        + _if("m.tool_calls and m.content and m.thinking", _REFUSE)
        + _if(
            "m.tool_calls",
            _if(
                f"(m.content or m.thinking) and not {_IS_ANSWERED}",
                "<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>",
            )
            + " to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json"
            "<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<end>",
            _if("m.role in ('user', 'assistant', 'tool')", _TURN),
        )
    )
    + _REPLY,
    # One call in a message, with no text beside it.
    "llama 3": _OFFER
    + _each(
        _if(
            "m.tool_calls",
            _if("m.tool_calls | length > 1", _REFUSE)
            + '{"name": "{{ m.tool_calls[0].function.name }}", '
            '"parameters": {{ m.tool_calls[0].function.arguments | tojson }}}<end>',
            _TURN,
        )
    )
    + _REPLY,
    # It shows no calls and no reasoning, and a word in the system message turns the tools off.
    "smollm3": _OPENING_SYSTEM
    + _if("tools and '/override' not in messages[0].content", "{{ tools }} Use <tool_call>.")
    + _each(_TURN, "m.role in ('user', 'assistant', 'tool')")
    + _REPLY
    + _if("enable_thinking is false", "<think></think>"),
    # Its calls are Python, which the parser does not read.
    "olmo 3": _OFFER
    + _each(
        "{{ m.role }}: {{ m.content }}{% for c in m.tool_calls or [] %}"
        "<calls>{{ c.function.name }}(**{{ c.function.arguments }})</calls>{% endfor %}<end>"
    )
    + _REPLY,
    # Only the last system message counts.
    "deepseek r1": "{{ messages | selectattr('role', 'eq', 'system') "
    "| map(attribute='content') | list | last }}" + _each(_TURN, "m.role != 'system'") + _REPLY,
    # It cannot do without a list of tools, and shows only the documents' text.
    "hermes": "{% for t in tools %}{{ t | tojson }}{% endfor %}"
    "{% for d in documents or [] %}document: {{ d.text }}{% endfor %}"
    + _each("{{ m.role }}: {{ m.content }}" + _HERMES + "<end>")
    + _REPLY,
    "gemma 4": TEMPLATES["gemma"],
    "granite": TEMPLATES["granite"],
}
