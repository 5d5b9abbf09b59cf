"""Every two settings give the plain run's answer together, or are refused as the manual says."""

import random
from itertools import combinations

import pytest

from nanoserve.backends.select import BACKENDS
from nanoserve.features.kv_policies.policy_set import NAMED
from tests.combinations import check
from tests.combinations.cases import DIMENSIONS, OBSERVING, POLICIES, masks, refusals
from tests.combinations.pairs import HARMLESS, is_wanted, pairs_of, refused_cases, running_cases
from tests.helpers import run

pytestmark = pytest.mark.combinations

RUNNING, REFUSED = running_cases(), refused_cases()


def name_of(case):
    """By what is not harmless in it."""
    return ",".join(f"{name}={value}" for name, value in case.items() if value != HARMLESS[name])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return check.Models(tmp_path_factory.mktemp("families"))


def test_the_cases_cover_every_pair():
    assert not any(map(refusals, RUNNING))
    met = set().union(*map(pairs_of, RUNNING))
    for a, b in combinations(DIMENSIONS, 2):
        for x in DIMENSIONS[a]:
            for y in (y for y in DIMENSIONS[b] if is_wanted({a: x, b: y})):
                # A refusal counts only if these two, and no third, are its cause.
                refused = HARMLESS | {a: x, b: y} in REFUSED and refusals({a: x, b: y})
                assert bool(refused) != (frozenset([(a, x), (b, y)]) in met), (a, x, b, y)


def test_the_dimensions_have_every_back_end_and_policy():
    apart = {"flashinfer"}  # it needs larger heads than these models have: see tests/gpu
    assert {name.rstrip("23") for name in DIMENSIONS["backend"]} == set(BACKENDS) - apart
    assert {text.partition(":")[0] for text in POLICIES.values()} == set(NAMED)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_changes_the_answer_even_to_the_shortest_prompts(models, policy):
    case = HARMLESS | {"policy": policy, "backend": "triton"}
    prompts, params = check.workload(case, random.Random(0))
    lossy, dense = (
        run(check.build(models, case | own, "reference"), prompts, params)
        for own in ({}, {"layers": check.layers_for(case), "policy": "none"})
    )
    assert check.distance(lossy, dense) > 0.02


def marked(case):
    """CI has no time for the back end that is only a stand-in here."""
    is_flash = case["backend"].startswith("flash")
    return pytest.param(case, marks=[pytest.mark.exhaustive] if is_flash else [])


@pytest.mark.parametrize("case", [marked(case) for case in RUNNING], ids=name_of)
def test_a_case_gives_the_plain_runs_answer(models, case):
    happened = check.check_same_answer(models, case)
    assert "overlapped" in happened or not case["overlap"] or "overlap" in masks(case)
    if case["policy"] not in OBSERVING:  # tests/policies has their hits, which need a boundary
        assert "cache_hit" in happened or not case["cache"] or "cache" in masks(case)
        assert f"{case['tier']}_hit" in happened or case["tier"] == "none"
    assert "drafted" in happened or case["proposer"] == "none" or "proposer" in masks(case)
    assert "chunked" in happened or case["budget"] == 512
    assert happened & {"preempted", "short of blocks"} or case["pool"] == "roomy"


@pytest.mark.parametrize("case", REFUSED, ids=name_of)
def test_a_refused_pair_gets_the_manuals_reason(models, case):
    check.check_refused(models, case)


def test_adapters_change_the_answer(models):
    prompts, params = check.workload(HARMLESS, random.Random(0))
    cases = HARMLESS, HARMLESS | {"adapters": True}
    base, adapted = (models.run(check.build(models, case), case, prompts, params) for case in cases)
    assert all(check.distance([a], [b]) > 0.02 for a, b in zip(base, adapted, strict=True))
