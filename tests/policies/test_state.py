"""What a policy of one's own can do: keep state, evict while decoding, and summarise pages."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from nanoserve import policies
from nanoserve.policies import DecodeReader, Observer, PageReader, PrefillReader
from tests.helpers import answer, assert_idle, greedy, run
from tests.policies import cases
from tests.policies.cases import IDS


@dataclass
class Counting(DecodeReader, Observer):
    """Its state is every position that it has seen, and it reads by their count."""

    span: int = 8
    views: list = field(default_factory=list)

    def observe(self, view):
        seen = view.state.setdefault("seen", [])
        assert not seen or seen[-1] == view.first_position - 1
        seen += range(view.first_position, view.first_position + len(view.queries))
        self.views += [(view.first_position, len(view.queries))] if view.layer == 0 else []

    def select(self, view):
        return (view.slots % 3 == len(view.state.get("seen", ())) % 3)[None, None]


class CountingDecodes(Counting):
    observes_prompt = False


def test_an_observer_sees_spans_and_then_single_queries(make_engine):
    run(make_engine(kv_policy=(own := Counting()), max_num_batched_tokens=11), IDS[:20], greedy(3))
    assert own.views == [(0, 8), (8, 8), (16, 4), (20, 1), (21, 1)]


@pytest.mark.parametrize(("kind", "cached"), [(Counting, 0), (CountingDecodes, 68)])
def test_state_goes_back_with_a_rejected_draft(make_engine, kind, cached):
    params = greedy(
        30, logprobs=1, allowed_token_ids=[IDS[0], IDS[1], IDS[2]], temperature=2, seed=1
    )
    engine = make_engine(kv_policy=kind(), speculative_model="ngram", num_speculative_tokens=3)
    (plain,) = run(make_engine(kv_policy=kind()), IDS, params)
    outputs = run(engine, IDS, params) + run(engine, IDS, params)
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    assert list(map(answer, outputs)) == [answer(plain)] * 2
    assert outputs[1].num_cached_tokens == cached
    assert not engine.session.scheduler.blocks._memory.kept


def test_evicting_while_decoding_bounds_the_cache(make_engine):
    engine = make_engine(kv_policy=cases.H2O)
    short, long = (run(engine, IDS[:9], greedy(n))[0].metrics for n in (60, 300))
    dense = run(make_engine(), IDS[:9], greedy(300))[0].metrics
    assert short.kv_bytes_peak == long.kv_bytes_peak < dense.kv_bytes_peak / 4


@pytest.mark.parametrize("name", ["fading_hitters", "mean_pages"])
def test_an_example_is_short_and_uses_public_names_only(name):
    source = (Path(__file__).parents[2] / "examples" / f"{name}.py").read_text("utf-8")
    assert source.count("\n") < 40
    for node in ast.walk(ast.parse(source)):
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nanoserve"):
            assert {alias.name for alias in node.names} <= set(policies.__all__)


class Pages(PageReader):
    page, budget = 4, 8

    def summarize(self, page):
        return page.values.mean(0)[:, None]

    def score(self, view):
        return view.summaries().sum((2, 3)).T


@pytest.mark.parametrize("method", ["summarize", "score"])
def test_a_faulty_page_reader_is_named(make_engine, method):
    engine = make_engine(kv_policy=type("Mine", (Pages,), {method: lambda *_: [1.0]})())
    with pytest.raises(ValueError, match=rf"Mine\.{method}\(\) must return"):
        run(engine, IDS, greedy())
    assert_idle(engine)


def test_a_prefill_reader_cannot_keep_state(make_engine):
    kind = type("Mine", (PrefillReader, Observer), {"select": print, "observe": print})
    with pytest.raises(TypeError, match="an evictor or a decode reader"):
        make_engine(kv_policy=kind())


def test_an_observer_that_would_see_nothing_is_refused(make_engine):
    kind = type("Mine", (policies.SnapKV, Observer), {"observe": print, "observes_prompt": False})
    with pytest.raises(TypeError, match="must observe the prompt"):
        make_engine(kv_policy=kind())


def test_a_request_that_stays_within_h2os_budget_is_an_ordinary_one(make_engine, tmp_path, caplog):
    engine = make_engine(kv_policy="h2o:budget=80", kv_cache_dir=tmp_path)
    hits = [run(engine, IDS, greedy(n))[0].num_cached_tokens for n in (10, 10, 11)]
    assert hits == [0, 68, 0] and "stores no prompt that h2o acts on" in caplog.text
