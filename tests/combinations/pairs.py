"""A seeded, small set of cases in which every two values of different dimensions meet."""

import random
from itertools import combinations, product

from tests.combinations.cases import ALIKE, DIMENSIONS, INTERPRETED, THEIR_POLICIES, masks, refusals

HARMLESS = {name: values[0] for name, values in DIMENSIONS.items()}


def is_wanted(pair):
    return pair.get("family") not in ALIKE or pair.get("policy", "none") in THEIR_POLICIES


def all_pairs():
    return [
        frozenset([(a, x), (b, y)])
        for a, b in combinations(DIMENSIONS, 2)
        for x, y in product(DIMENSIONS[a], DIMENSIONS[b])
        if is_wanted({a: x, b: y})
    ]


def pairs_of(case):
    """Those that meet in it: no third setting keeps either from acting."""
    masked = masks(case).items()
    return {
        frozenset([(a, case[a]), (b, case[b])])
        for a, b in combinations(case, 2)
        if not any(name in (a, b) and by not in (a, b) for name, by in masked)
    }


def refused_cases():
    """One for each refused pair, among harmless values: it says nothing of the other pairs."""
    return [HARMLESS | dict(pair) for pair in all_pairs() if refusals(dict(pair))]


def _allowed(part):
    """On `cpu`, policies and int8 compile kernels for each type of cache; one is enough here."""
    own_kernels = part.get("policy", "none") != "none" or part.get("weights") == "int8"
    slow = own_kernels and part.get("backend") == "cpu" and part.get("kv", "float32") != "float32"
    idle_tier = part.get("tier", "none") != "none" and part.get("cache") is False
    return not slow and not idle_tier and not refusals(part)


def _filled(pair, unmet, rng):
    """Each further dimension takes the value that makes most new pairs meet.

    The interpreter is slow. It gets only the cases that it needs, and those get harmless values
    wherever it needs no other.
    """
    case = dict(pair)
    if case.get("tier", "none") != "none":
        case["cache"] = True
    if slow := case.get("backend") in INTERPRETED:
        unmet = {other for other in unmet if ("backend", case["backend"]) in other}
    for name in [name for name in DIMENSIONS if name not in case]:
        values = [value for value in DIMENSIONS[name] if value not in INTERPRETED]
        options = [case | {name: v} for v in (values if slow else rng.sample(values, len(values)))]
        options = [option for option in options if _allowed(option) and pair in pairs_of(option)]
        case = max(options, key=lambda option: len(pairs_of(option) & unmet))
    return {name: case[name] for name in DIMENSIONS}


def running_cases(seed=0):
    rng, cases = random.Random(seed), []
    wanted = [pair for pair in all_pairs() if not refusals(dict(pair))]
    # Policies have the most values, so the cases that they need have room for most other pairs.
    wanted.sort(key=lambda p: (dict(p).get("backend") not in INTERPRETED, "policy" not in dict(p)))
    unmet = set(wanted)
    for pair in wanted:
        if pair in unmet:
            cases.append(_filled(pair, unmet, rng))
            unmet -= pairs_of(cases[-1])
    return cases
