"""States each branch of a schema as one plain schema, in which all its parts are merged."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations, islice, permutations, product
from typing import Any, NamedTuple

from nanoserve.features.structured.schemas import sets
from nanoserve.features.structured.schemas.branch import UNLIKE, Branch, item_schemas, type_of
from nanoserve.features.structured.schemas.document import (
    TYPES,
    Document,
    Keywords,
    Schema,
    restate_required,
)
from nanoserve.features.structured.schemas.logic import Logic
from nanoserve.features.structured.schemas.negation import between
from nanoserve.features.structured.schemas.scalars import (
    combined,
    conflict,
    matches,
    number_limits,
    other_than,
    overlap,
    string_limits,
)

MAX_SELECTIONS = 256  # of values for `uniqueItems`
MAX_KEY_SETS = 16  # for `minProperties` and `maxProperties`
_SIGNS = ({"maximum": -1}, {"minimum": 0})  # stated apart, they leave no way to write -0


class _Set(NamedTuple):
    array: Keywords  # as it is written
    source: frozenset[int]  # the parts of its branch, which are the same after a restart
    items: str | None  # their schema as JSON, or None if the array is cut to one item


class Writer:
    def __init__(
        self,
        root: Keywords,
        closed: bool,
        may_be_set: Callable[[str], bool],
        count_values: Callable[[Keywords], int | None],
    ) -> None:
        """With `closed`, an object that lists properties has no others, whatever it says.

        `may_be_set` says if `distinct.py` can look after the arrays of a name (`sets.py`), and
        `count_values` how many items such a set can have.
        """
        self._may_be_set = may_be_set
        self._count_values = count_values
        restate_required(root)
        self._root = root
        self._has_sets = '"uniqueItems"' in json.dumps(root)
        self._closed = closed
        self._logic = Logic(Document(root))
        self._impossible: set[frozenset[int]] = set()
        self._written: dict[frozenset[int], Schema] = {}
        self._definitions: dict[str, Schema] = {}
        self._graph = sets.Graph(self._definitions)
        self._sets: dict[int, _Set] = {}  # by the id of the array
        self._unfindable: set[frozenset[int]] = set()  # the sources of sets
        self._open: dict[frozenset[int], bool] = {}  # being written; whether referred to meanwhile
        self._must_restart = False
        self._last_conflict = "its keywords contradict each other"
        self.has_free_keys = False  # beside listed ones, which they must not spell in another way
        self.arrays: dict[str, set[str | None]] = {}  # for each name, its `sets.rules_by_name`
        self.rivals = 0  # arrays and objects that the parser may have to follow side by side

    def write(self) -> Keywords:
        while True:
            top = self._schema([self._root])
            if top is False:
                raise ValueError(f"no text can satisfy it: {self._last_conflict}")
            if not self._must_restart and self._locate_sets(top):
                self._refuse_cut_sets(top)
                return {"allOf": [top], "$defs": self._definitions}
            self._must_restart = False
            self.rivals = 0
            self._written.clear()
            self._definitions.clear()
            self._sets.clear()

    def _locate_sets(self, top: Schema) -> bool:
        """False if some cannot be told from other arrays, and must be written in another way."""
        for keys in range(1, sets.MAX_KEYS + 1):
            arrays = [(path, self._sets.get(id(a))) for path, a in self._graph.arrays(top, keys)]
            places = [(path, found.items if found else None) for path, found in arrays]
            kinds = set(places)
            barred = set()
            confused = set()
            for path, found in arrays:
                if found and found.items:
                    others = (other for other, items in kinds if items != found.items)
                    if not self._may_be_set(sets.name_of(path)):
                        barred.add(found.source)
                    elif any(sets.may_be_confused(path, other, keys) for other in others):
                        confused.add(found.source)
            if barred or not confused:
                break
        self._unfindable |= barred or confused
        self.arrays = {name: {rules} for name, rules in sets.rules_by_name(places).items()}
        return not (barred or confused)

    def _refuse_cut_sets(self, top: Schema) -> None:
        """One item in place of many would be a wrong answer, unless the set may be left out."""
        for path, array in self._graph.arrays(top, keys=1, only_required=True):
            if (found := self._sets.get(id(array))) and found.items is None:
                cause = "its items cannot be compared by their text, as with floats and free keys"
                if found.source in self._unfindable:
                    cause = "whitespace_pattern is given, or another kind of array has its place"
                name = sets.name_of(path)[:100] or "the outermost array"
                raise ValueError(
                    f"uniqueItems cannot be enforced for {name}, since {cause}. Make it a list"
                )

    def _schema(self, schemas: Iterable[Schema]) -> Schema:
        """What fits all of these. It is False if nothing does."""
        schemas = self._logic.essentials(schemas)
        key = frozenset(map(id, schemas))
        if not schemas or key in self._impossible:
            return not schemas
        if key in self._open:
            self._open[key] = True
        if key in self._written:
            return self._written[key]

        name = str(len(self._written))
        self._written[key] = {"$ref": f"#/$defs/{name}"}
        self._open[key] = False
        options = [new for branch in self._logic.branches(schemas) for new in self._options(branch)]
        is_recursive = self._open.pop(key)
        kinds = [option.get("type") for option in options]
        self.rivals += sum(kinds.count(k) for k in ("array", "object") if kinds.count(k) > 1)
        if not options:
            self._impossible.add(key)
            self._must_restart |= is_recursive  # what was written inside it has counted on it
            return False
        self._definitions[name] = options[0] if len(options) == 1 else {"anyOf": options}
        return self._written[key]

    def _options(self, branch: Branch) -> Iterator[Keywords]:
        if branch.values is not None:
            if values := self._fitting_values(branch):
                yield {"enum": values}
            return
        for kind in TYPES:
            if kind not in branch.types or (kind == "integer" and "number" in branch.types):
                continue
            if kind == "array":
                yield from self._arrays(branch)
            elif kind == "object":
                yield from self._objects(branch)
            else:
                yield from self._scalars(branch, kind)

    def _fitting_values(self, branch: Branch) -> list[Any]:
        for_strings = string_limits(branch.parts, has_values=True)
        for_numbers = number_limits(branch.parts)
        limits = {"string": for_strings, "integer": for_numbers, "number": for_numbers}
        found = []
        for value in branch.values or ():
            kind = type_of(value)
            if limits.get(kind) and self._conflicts(kind, [{"const": value}, *limits[kind]]):
                continue
            if kind != "string" or not any(matches(value, p) for p in branch.given(UNLIKE)):
                found.append(value)
        return found

    def _scalars(self, branch: Branch, kind: str) -> Iterator[Keywords]:
        excepted = [value for value in branch.excepted if type_of(value) == kind]
        if kind in ("null", "boolean"):
            values: list[Any] = [None] if kind == "null" else [True, False]
            if values := [value for value in values if value not in excepted]:
                yield {"enum": values}
        elif kind == "string":
            limits = string_limits(branch.parts, has_values=False)
            limits += [other_than(excepted)] if excepted else []
            unlike = ([*limits, {"pattern": pattern}] for pattern in branch.given(UNLIKE))
            if not self._conflicts(kind, limits) and all(self._conflicts(kind, u) for u in unlike):
                yield combined(kind, limits)
        else:
            signs = _SIGNS if kind == "integer" and self._has_sets else ({},)
            for stretch, sign in product(between(branch.excepted), signs):
                limits = number_limits([*branch.parts, stretch, sign])
                if not self._conflicts(kind, limits):
                    yield combined(kind, limits)

    def _conflicts(self, kind: str, limits: list[Keywords]) -> bool:
        cause = conflict(combined(kind, limits)) if limits else None
        self._last_conflict = cause or self._last_conflict
        return cause is not None

    def _arrays(self, branch: Branch) -> Iterator[Keywords]:
        least, most = branch.counts("Items")
        shapes = [item_schemas(part) for part in branch.parts]
        for part in branch.parts:
            if "contains" in part:  # the items that it asks for come first
                count = int(part.get("minContains", 1))
                shapes.append(([part["contains"]] * count, True))
                least = max(least, count)
        first = []
        for at in range(max((len(start) for start, _ in shapes), default=0)):
            first.append(self._schema(s[at] if at < len(s) else rest for s, rest in shapes))
        item = self._schema(rest for _, rest in shapes)
        if False in (*first, item):
            end = (*first, item).index(False)
            most = end if most is None else min(most, end)
        if most is not None and least > most:
            self._last_conflict = "an array cannot have as many items as minItems asks for"
            return
        array: Keywords = {"type": "array", "prefixItems": first, "items": item, "minItems": least}
        if most is not None:
            array["maxItems"] = most
        source = frozenset(map(id, branch.parts))
        if not any(branch.given("uniqueItems")) or (most is not None and most < 2):
            yield array
        elif source not in self._unfindable and (items := self._comparable_items(array)):
            yield from self._set(array, source, items)
        else:
            yield from self._unique_arrays(array, source)

    def _comparable_items(self, array: Keywords) -> Keywords | None:
        """Within an item, a set that can run out of values could leave no way to differ."""
        inner = (each for _, each in self._graph.arrays(array["items"], keys=1))
        if array["prefixItems"] or any(id(a) in self._sets and "maxItems" in a for a in inner):
            return None
        return self._graph.with_one_spelling(array["items"])

    def _set(self, array: Keywords, source: frozenset[int], items: Keywords) -> Iterator[Keywords]:
        """An array whose items `distinct.py` keeps apart."""
        self._sets[id(array)] = _Set(array, source, json.dumps(items))
        if (count := self._count_values(items)) is not None:
            array["maxItems"] = min(count, array.get("maxItems", count))
        if count is None or array["minItems"] <= count:
            yield array

    def _unique_arrays(self, array: Keywords, source: frozenset[int]) -> Iterator[Keywords]:
        """A grammar cannot compare items, but it can list the selections of a few values."""
        least = array["minItems"]
        values = (
            None if array["prefixItems"] else self._graph.definition(array["items"]).get("enum")
        )
        if values is None:
            if least > 1:
                raise ValueError("uniqueItems with a minItems over 1 cannot be enforced here")
            array["maxItems"] = 1
            self._sets[id(array)] = _Set(array, source, None)
            yield array
            return
        if least < 2:
            yield array | {"maxItems": 1}
        sizes = range(max(least, 2), min(len(values), array.get("maxItems", len(values))) + 1)
        for select in (permutations, combinations):  # in any order, or else in the schema's
            every = (chosen for size in sizes for chosen in select(values, size))
            selections = list(islice(every, MAX_SELECTIONS + 1))
            if len(selections) <= MAX_SELECTIONS:
                break
        for chosen in selections:
            yield {"const": list(chosen)}

    def _objects(self, branch: Branch) -> Iterator[Keywords]:
        is_closed = branch.is_closed or (self._closed and branch.lists_properties)
        names = branch.given("propertyNames")
        keys = {**branch.listed, **branch.required}
        keys |= {key: None for listed in branch.given("properties") for key in listed}
        named = self._graph.definition(self._schema([_STRING, *names])) if names else _STRING
        if not is_closed:
            keys |= dict.fromkeys(named.get("enum", ()))

        properties: dict[str, Schema] = {}
        for key in keys:
            is_named = not names or self._schema([{"const": key}, *names]) is not False
            is_offered = not is_closed or key in branch.listed or key in branch.required
            properties[key] = False
            if is_named and is_offered:
                properties[key] = self._schema(branch.property_schemas(key))
            if properties[key] is False and key in branch.required:
                self._last_conflict += f", in the required property {key[:100]!r}"
                self._last_conflict = self._last_conflict[:400]
                return
        free = self._free_keys(branch, named, is_closed)
        free = self._apart_from_listed(free, properties)
        is_open = any(free["patternProperties"].values()) or bool(free["additionalProperties"])
        self.has_free_keys |= is_open and bool(properties or free["patternProperties"])
        whole = {"type": "object", "properties": properties, "required": list(branch.required)}
        yield from _with_counts(whole | free, is_open, *branch.counts("Properties"))

    def _free_keys(self, branch: Branch, named: Keywords, is_closed: bool) -> Keywords:
        """The keywords for keys that are not listed. `named` is what `propertyNames` allows."""
        patterns = list({p: None for listed in branch.given("patternProperties") for p in listed})
        others = False if is_closed else self._schema(branch.given("additionalProperties"))
        if not named or "enum" in named or not (patterns or others):
            return {"patternProperties": {}, "additionalProperties": False}
        if named != _STRING:
            if patterns:
                raise ValueError("propertyNames cannot be enforced beside patternProperties")
            return {"patternProperties": {_pattern(named): others}, "additionalProperties": False}

        # llguidance takes no patterns that overlap, so one of them stands for all that it meets.
        kept: dict[str, Schema] = {}
        for pattern in patterns:
            met = {other for other in patterns if other == pattern or overlap(pattern, other)}
            if met & kept.keys():
                others = False
                continue
            schemas = []
            for part in branch.parts:
                part_patterns = part.get("patternProperties", {})
                schemas += [schema for other, schema in part_patterns.items() if other in met]
                schemas.append(pattern in part_patterns or part.get("additionalProperties", True))
            kept[pattern] = self._schema(schemas)
        return {"patternProperties": kept, "additionalProperties": others}

    def _apart_from_listed(self, free: Keywords, properties: dict[str, Schema]) -> Keywords:
        """Without the patterns for objects and arrays that a listed key matches.

        That key's schema includes the pattern's already. llguidance would apply the pattern's
        again, closed as we have written it, and so forbid the properties that the key adds.
        """
        kept = {}
        for pattern, schema in free["patternProperties"].items():
            is_met = any(matches(key, pattern) for key in properties if properties[key])
            if not is_met or self._is_scalar(schema):
                kept[pattern] = schema
        if len(kept) == len(free["patternProperties"]):
            return free
        return {"patternProperties": kept, "additionalProperties": False}

    def _is_scalar(self, written: Schema) -> bool:
        found = self._graph.definition(written)
        kinds = {option.get("type") for option in found.get("anyOf", [found])}
        return isinstance(written, bool) or (bool(found) and not kinds & {"array", "object"})


_STRING: Keywords = {"type": "string"}


def _pattern(strings: Keywords) -> str:
    """One pattern for a schema of strings that we have written."""
    limits = [
        {keyword: value for keyword, value in limit.items() if keyword != "type"}
        for limit in strings.get("allOf", [strings])
    ]
    if len(limits) == 1 and "pattern" in limits[0]:
        return str(limits[0]["pattern"])
    if any(limit.keys() - {"minLength", "maxLength"} for limit in limits):
        raise ValueError("propertyNames can have only an enum, one pattern or a length")
    least, most = Branch(tuple(limits)).counts("Length")
    return rf"^[\s\S]{{{least},{'' if most is None else most}}}$"


def _with_counts(
    whole: Keywords, is_open: bool, least: int, most: int | None
) -> Iterator[Keywords]:
    """llguidance counts only free keys, so the listed keys that count are chosen here."""
    properties = whole["properties"]
    required = whole["required"]
    optional = [key for key in properties if properties[key] is not False and key not in required]
    missing = max(0, least - len(required))
    if most is not None and most < max(least, len(required)):
        return
    if not missing and (most is None or (not is_open and most >= len(required) + len(optional))):
        yield whole
    elif is_open and (not optional or missing > len(optional)):
        if missing > len(optional) + 1:
            raise ValueError("minProperties cannot be enforced, since free keys may be repeated")
        counts = {"minProperties": least} | ({} if most is None else {"maxProperties": most})
        yield whole | counts | {"required": required + optional}
    elif missing <= len(optional):
        room = len(optional) if most is None else min(len(optional), most - len(required))
        closing = {} if most is None else {"patternProperties": {}, "additionalProperties": False}
        every = (
            (offered, chosen)
            for offered in combinations(optional, room)
            for chosen in combinations(offered, missing)
        )
        for offered, chosen in islice(every, max(MAX_KEY_SETS, len(optional))):
            left_out = dict.fromkeys(set(optional) - set(offered), False)
            keys = {"properties": properties | left_out, "required": [*required, *chosen]}
            yield whole | closing | keys
