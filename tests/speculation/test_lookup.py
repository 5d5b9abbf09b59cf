"""What lookup guesses, and whose text it may use."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanoserve import SamplingParams
from nanoserve.features.speculative import lookup
from nanoserve.features.speculative.lookup import Lookup
from nanoserve.features.speculative.odds import Draft, Odds
from nanoserve.request import Request


def request(tokens, salt=""):
    params = SamplingParams(temperature=0)
    return Request(id=str(tokens), params=params, tokens=tokens, max_length=99, cache_salt=salt)


def guess(source, asking, most=3, after=()):
    return [draft.token for draft in source.guess(asking, after, most)]


def answer(source, prompt, output, salt="", reason="stop"):
    finished = request(list(prompt), salt)
    finished.tokens += output
    finished.finish_reason = reason
    source.release(finished)


@given(st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), min_size=1, max_size=30))
def test_it_goes_on_from_the_latest_of_the_longest_matches(tokens):
    matches = [
        (length, end)
        for end in range(1, len(tokens))
        for length in range(1, end + 1)
        if tokens[end - length : end] == tokens[-length:]
    ]
    expected = (tokens[max(matches)[1] :] * 3)[:3] if matches else []
    assert guess(Lookup(across_requests=True), request(tokens)) == expected


def test_it_can_guess_what_follows_drafts():
    assert guess(Lookup(across_requests=True), request([1, 2, 3, 4, 9]), 2, after=[2]) == [3, 4]


def test_an_answer_drafts_only_for_its_own_salt_and_only_up_to_its_end():
    source = Lookup(across_requests=True)
    answer(source, [1, 2], [3, 4], salt="a")
    answer(source, [5], [6, 7], salt="a")
    assert [guess(source, request([1, 2], salt)) for salt in ("a", "b", "")] == [[3, 4], [], []]
    source.forget_answers()
    assert guess(source, request([1, 2], "a")) == []


def test_a_match_at_an_answers_end_does_not_hide_the_requests_own():
    source = Lookup(across_requests=True)
    answer(source, [1], [2, 5, 6])
    assert guess(source, request([6, 7, 1, 2, 5, 6]), 1) == [7]


@pytest.mark.parametrize(("across", "reason"), [(False, "stop"), (True, "abort"), (True, None)])
def test_an_answer_is_kept_only_if_it_ended_and_the_engine_caches(across, reason):
    source = Lookup(across_requests=across)
    answer(source, [1, 2], [3, 4], reason=reason)
    assert guess(source, request([1, 2])) == []


def test_the_oldest_answers_and_salts_are_forgotten(monkeypatch):
    monkeypatch.setattr(lookup, "ANSWER_TOKENS", 8)
    monkeypatch.setattr(lookup, "MOST_SALTS", 2)
    source = Lookup(across_requests=True)
    for salt in "abc":
        for first in (10, 20, 30):
            answer(source, [first], [first + 1, first + 2], salt)
    found = [[bool(guess(source, request([t], salt))) for t in (10, 20, 30)] for salt in "abc"]
    assert found == [[False] * 3, [False, True, True], [False, True, True]]


def test_the_odds_of_a_kind_follow_its_results_up_to_the_first_miss():
    odds = Odds()
    drafts = [Draft(1, "right", 0.5), Draft(2, "wrong", 0.5), Draft(3, "never tried", 0.5)]
    for _ in range(100):
        odds.settle(drafts, [1, 9, 3])
    right, wrong, untried = map(odds.chance, drafts)
    assert right > 0.95 and wrong < 0.05 and untried == 0.5
    assert odds.running_chances(drafts[:2]) == [right, right * wrong]
