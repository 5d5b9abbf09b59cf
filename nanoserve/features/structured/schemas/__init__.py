"""Rewrites a JSON Schema with only the keywords that llguidance enforces.

The result may be narrower than the schema and is never wider: a reply has to be valid, but not
every valid reply has to be possible. That makes room for `oneOf`, `not` and `uniqueItems`.

`document.py` checks keywords and follows references. `logic.py` turns a schema into alternatives
(`branch.py`), with `negation.py` for what must not match. `writer.py` states each alternative as
one plain schema, with `scalars.py` for strings and numbers and `sets.py` for `uniqueItems`. All of
it runs in the worker of `trial.py`, because the work can grow much faster than the schema.
"""
