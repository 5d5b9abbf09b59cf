"""Turns `allOf`, `anyOf`, `oneOf`, `not`, `if`, dependencies and references into branches.

Schemas are told apart by their `id`, so whatever is derived from one is made once and kept. That
is also why the work on a recursive schema comes to an end.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nanoserve.features.structured.schemas.branch import (
    DERIVED,
    EXCEPT,
    UNLIKE,
    Branch,
    has_containers,
    identity,
    values_of,
)
from nanoserve.features.structured.schemas.document import (
    KEYWORDS,
    Document,
    Keywords,
    Schema,
    check_keywords,
)
from nanoserve.features.structured.schemas.negation import Way, ways_to_fail, wrong_property

# Each condition can double the branches. Beyond these numbers, a condition is met in only one way.
MAX_CONDITIONAL = 64
MAX_DEPENDENT = 16
MAX_NEGATED = 8

_RESTRICTING = KEYWORDS | {EXCEPT, UNLIKE}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")


class Logic:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._kept: dict[int, Keywords] = {}  # so that no id is used twice
        self._branches: dict[frozenset[int], list[Branch] | None] = {}
        self._derived: dict[tuple[int, str], Any] = {}

    def essentials(self, schemas: Iterable[Schema]) -> list[Schema]:
        """Each schema once, without those that allow anything, and with references followed."""
        found = {}
        for schema in schemas:
            followed = set()
            while isinstance(schema, dict) and self._checked(schema) & _RESTRICTING == {"$ref"}:
                followed.add(id(schema))
                schema = self._document.target(schema)
                schema = False if id(schema) in followed else schema
            if schema is False or (isinstance(schema, dict) and schema.keys() & _RESTRICTING):
                found[id(schema)] = schema
        return list(found.values())

    def branches(self, schemas: Iterable[Schema]) -> list[Branch]:
        """A value that fits one of the branches fits all the schemas."""
        schemas = self.essentials(schemas)
        key = frozenset(map(id, schemas))
        if (found := self._branches.get(key)) is None:
            self._branches[key] = None
            found = self._apply_all([Branch()], schemas)
            found = [settled for branch in found for settled in self._settle(branch)]
            self._branches[key] = found
        return found

    def _checked(self, schema: Keywords) -> set[Any]:
        """Its keywords."""
        if id(schema) not in self._kept:
            check_keywords(schema)
            self._kept[id(schema)] = schema
        return set(schema)

    def _apply_all(self, branches: list[Branch], schemas: Iterable[Schema]) -> list[Branch]:
        for schema in schemas:
            branches = [new for branch in branches for new in self._apply(branch, schema)]
        return branches

    def _apply(self, branch: Branch, schema: Schema) -> list[Branch]:
        """The branches that are left if the schema must hold too."""
        if isinstance(schema, bool):
            return [branch] if schema else []
        if any(part is schema for part in branch.parts):
            return [branch]
        self._checked(schema)

        # Properties come in the order in which the text of the schema has them.
        keywords = list(schema)
        split = keywords.index("properties") if "properties" in schema else 0
        branches = [branch]
        for keyword in keywords[:split]:
            branches = self._apply_keyword(branches, schema, keyword)
        branches = [Branch((*each.parts, schema), each.unwanted) for each in branches]
        branches = list(filter(self._is_possible, branches))
        for keyword in keywords[split:]:
            branches = self._apply_keyword(branches, schema, keyword)
        if "unevaluatedProperties" in schema:
            branches = [_with_unevaluated(each, len(branch.parts), schema) for each in branches]
            self._kept.update((id(each.parts[-1]), each.parts[-1]) for each in branches)
        return branches

    def _apply_keyword(self, branches: list[Branch], schema: Keywords, name: Any) -> list[Branch]:
        value = schema[name]
        if name == "$ref":
            return self._apply_all(branches, [self._document.target(schema)])
        if name == "allOf":
            return self._apply_all(branches, value)
        if name in ("const", "enum") and has_containers(schema):
            return self._apply_all(branches, [self._once(schema, "values", _values_spelt_out)])
        if name == "not":
            return _without(branches, [value])
        if name == "anyOf":
            return [new for option in value for new in self._apply_all(branches, [option])]
        if name == "oneOf":
            return list(self._exactly_one(branches, value))
        if name == "if" and ("then" in schema or "else" in schema):
            return self._either(branches, self._once(schema, "if", _outcomes), MAX_CONDITIONAL)
        if name in _DEPENDENCIES:
            for options in self._once(value, "dependencies", _dependency_options):
                branches = self._either(branches, options, MAX_DEPENDENT)
        return branches

    def _exactly_one(self, branches: list[Branch], options: list[Schema]) -> Iterator[Branch]:
        """Options that a tag tells apart need no negation, whose work grows with their square."""
        tags = [self._tags(option) for option in options]
        distinct = []
        for place in set(tags[0]).intersection(*tags) if tags else ():
            values = [value for each in tags for value in each[place]]
            if len(set(values)) == len(values):
                distinct.append(place)
        for number, option in enumerate(options):
            for branch in self._apply_all(branches, [option]):
                has_tag = branch.types == {"object"} and branch.required.keys() & distinct
                if has_tag or None in distinct:
                    yield branch
                else:
                    yield from _without([branch], options[:number] + options[number + 1 :])

    def _tags(self, option: Schema) -> dict[str | None, set[Any]]:
        """The scalars that it lists for each property, and under None for the value itself."""
        tags = {}
        for whole in self._plain([option]):
            for place, inner in [(None, whole), *whole.get("properties", {}).items()]:
                for schema in self._plain([inner]):
                    values = values_of(schema)
                    is_known = self._document.draft > 4 or "const" not in schema
                    if values is not None and is_known and not has_containers(schema):
                        tags[place] = set(map(identity, values))
        return tags

    def _plain(self, schemas: list[Schema]) -> list[Keywords]:
        """Those whose keywords count in every draft, since no `$ref` stands beside them."""
        return [s for s in self.essentials(schemas) if isinstance(s, dict) and "$ref" not in s]

    def _either(self, branches: list[Branch], options: Sequence[Schema], most: int) -> list[Branch]:
        """Each branch with each option. If those are too many, with its first possible option."""
        found: list[Branch] = []
        for number, branch in enumerate(branches):
            fitting = [new for option in options for new in self._apply(branch, option)]
            has_room = len(found) + len(fitting) + len(branches) - number - 1 <= most
            found += fitting if has_room else fitting[:1]
        return found

    def _settle(self, branch: Branch) -> list[Branch]:
        """Deal with what must not match. That comes last, when all the listed keys are known."""
        branches = [Branch(branch.parts)]
        for unwanted in branch.unwanted:
            found: list[Branch] = []
            for each in branches:
                room = max(1, MAX_NEGATED - len(found) - len(branches) + 1)
                found += self._failing(each, unwanted, room)
            branches = found
        return branches

    def _failing(self, branch: Branch, unwanted: Schema, room: int) -> list[Branch]:
        """Parts of a branch whose values do not match a schema."""
        if isinstance(unwanted, bool):
            return [] if unwanted else [branch]
        ways = list(self._ways(branch, unwanted))
        # If the branch cannot keep some rule anyway, then breaking that rule loses nothing.
        for way in ways:
            if not self._apply(branch, way.rule) and (found := self._breaking(branch, way)):
                return found
        found = []
        for way in ways:
            if len(found) < room:
                found += self._breaking(branch, way)
        return found[:room]

    def _breaking(self, branch: Branch, way: Way) -> list[Branch]:
        return [new for each in self._apply(branch, way.breach) for new in self._settle(each)]

    def _ways(self, branch: Branch, schema: Keywords) -> Iterator[Way]:
        self._checked(schema)
        yield from self._once(schema, "ways", lambda s: list(ways_to_fail(s, self._document)))
        others = schema.get("additionalProperties", True)
        if others is not True and not schema.keys() & {"patternProperties", "$ref"}:
            for key in branch.listed:
                if key not in schema.get("properties", ()):
                    yield self._once(
                        schema, f"key {key}", lambda _, k=key: wrong_property(k, others)
                    )

    def _is_possible(self, branch: Branch) -> bool:
        """A quick test, which misses some conflicts. The writer finds the rest."""
        if not branch.types or branch.values == []:
            return False
        if branch.types != {"object"}:
            return True
        newest = branch.parts[-1]
        invents_a_key = DERIVED in newest and set(newest.get("required", ())) - branch.listed.keys()
        if invents_a_key and branch.is_closed and not branch.given("patternProperties"):
            return False
        return all(self._may_fit(branch.property_schemas(key)) for key in branch.required)

    def _may_fit(self, schemas: list[Schema]) -> bool:
        schemas = self.essentials(schemas)
        if len(schemas) < 2:
            return schemas != [False]
        is_being_worked_on = self._branches.get(frozenset(map(id, schemas)), []) is None
        return is_being_worked_on or bool(self.branches(schemas))

    def _once(self, schema: Keywords, purpose: str, derive: Any) -> Any:
        key = id(schema), purpose
        if key not in self._derived:
            self._derived[key] = derive(schema)
        return self._derived[key]


def _without(branches: list[Branch], unwanted: list[Schema]) -> list[Branch]:
    return [Branch(branch.parts, (*branch.unwanted, *unwanted)) for branch in branches]


def _outcomes(schema: Keywords) -> list[Schema]:
    return [
        {"allOf": [schema["if"], schema.get("then", True)]},
        {"allOf": [{"not": schema["if"]}, schema.get("else", True)]},
    ]


def _dependency_options(dependencies: Keywords) -> list[list[Schema]]:
    """For each key: either what it depends on holds, or the key is absent."""
    return [
        [
            {"required": needs} if isinstance(needs, list) else needs,
            {DERIVED: True, "properties": {key: False}},
        ]
        for key, needs in dependencies.items()
    ]


def _values_spelt_out(schema: Keywords) -> Keywords:
    """Arrays and objects in `enum` or `const` become schemas, which a branch can hold."""
    values = values_of(schema) or []
    options: list[Schema] = [{"enum": [v for v in values if not isinstance(v, list | dict)]}]
    for value in values:
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            shape = {"prefixItems": items, "items": False, "minItems": len(items)}
            options.append({"type": "array", **shape})
        elif isinstance(value, dict):
            listed = {key: {"const": item} for key, item in value.items()}
            shape = {"properties": listed, "additionalProperties": False, "required": list(value)}
            options.append({"type": "object", **shape})
    return {"anyOf": options}


def _with_unevaluated(branch: Branch, start: int, schema: Keywords) -> Branch:
    """The parts from `start` on are those that the schema has brought."""
    written = Branch(tuple(part for part in branch.parts[start:] if DERIVED not in part))
    part = {"additionalProperties": schema["unevaluatedProperties"]}
    for keyword in ("properties", "patternProperties"):
        if written.given(keyword):
            part[keyword] = {key: True for listed in written.given(keyword) for key in listed}
    covered = written.given("additionalProperties")
    return Branch((*branch.parts, {} if covered else part), branch.unwanted)
