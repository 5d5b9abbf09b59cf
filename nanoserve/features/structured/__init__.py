"""Replies with a form: structured output, tool calls and reasoning.

`grammars.py` states a form in llguidance's terms, and `matcher.py` holds a completion to it.
`trial.py` first rewrites its schemas (`schemas/`) and GBNF (`gbnf.py`) in a worker process.
`formats.py` describes how models mark calls and reasoning, and `parser.py` reads those marks.
"""
