"""What is refused, and what the error says."""

import json
import re
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from nanoserve.features.pooling.recipe import Recipe
from nanoserve.features.pooling.texts import TextReader, pairs_of
from nanoserve.session import calls
from tests import checkpoints as decoders
from tests.checkpoints import edit_json
from tests.helpers import assert_idle
from tests.pooling import checkpoints
from tests.pooling.checkpoints import (
    LENGTH,
    LETTERS,
    RERANKING_TEMPLATE,
    SPECIAL,
    TEXTS,
    VOCABULARY,
)
from tests.pooling.helpers import scores, vectors

CHAT = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize(
    "long", ["a" * (LENGTH - 1), "ab " * 5_000_000, [5] * LENGTH + [2]], ids=len
)
def test_a_long_text_is_refused_with_its_index_unless_it_may_be_cut(make_engine, embedder, long):
    engine = make_engine(embedder)
    with pytest.raises(
        ValueError, match=r"text 1: it is too long.* 64 .*truncate_prompt_tokens=-1"
    ):
        engine.embed(["a" * (LENGTH - 2), long])
    assert engine.stats.steps == 0
    for keep, length in [(-1, LENGTH), (10, 10), (1000, LENGTH)]:
        (output,) = engine.embed([long], truncate_prompt_tokens=keep, use_tqdm=False)
        assert len(output.prompt_token_ids) == length
        assert output.prompt_token_ids[-1] == VOCABULARY.index("[SEP]")


def test_a_long_pair_is_refused_too(make_engine, cross_encoder):
    with pytest.raises(ValueError, match="document 1: with its query, it is too long"):
        make_engine(cross_encoder).score("a" * 40, ["b", "b" * 40])


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", ""], {}, "text 1: it is empty"),
        ([[]], {}, "text 0: it is empty"),
        ([float("nan"), "a"], {}, "text 0: it must be text or token ids, not nan"),
        ({"a", "b"}, {}, "not a set"),
        (SimpleNamespace(columns=["text"]), {}, "pass one of its columns"),
        (["\ud800"], {}, "text 0: "),
        ([[len(VOCABULARY)]], {}, "the vocabulary is ids 0 to"),
        ("a", {"dimensions": 49}, "dimensions must be from 1 to 48"),
        ("a", {"truncate_prompt_tokens": 2}, "leaves no room for the text"),
        ("a", {"prompt_name": "query"}, "has no named prompts"),
        ("a", {"dimension": 3}, "dimension.*dimensions"),
    ],
)
def test_bad_arguments(make_engine, embedder, texts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_engine(embedder).embed(texts, **options)


@pytest.mark.parametrize("options", [[], ["a", "a"], ["a", ""], "ab", [1]], ids=str)
def test_bad_options(make_engine, options):
    with pytest.raises((TypeError, ValueError), match="option"):
        make_engine().choose("q", options)


def test_no_inputs_give_no_outputs(make_engine, embedder, cross_encoder):
    assert make_engine(embedder).embed([]) == make_engine(cross_encoder).score("q", []) == []
    assert make_engine().choose([], ["a"]) == []


ACTIONS = {
    "generate": lambda engine: engine.generate("a"),
    "chat": lambda engine: engine.chat(CHAT),
    "add_request": lambda engine: engine.add_request([5]),
    "choose": lambda engine: engine.choose("a", ["b"]),
    "embed": lambda engine: engine.embed("a"),
    "score": lambda engine: engine.score("a", ["b"]),
}


@pytest.mark.parametrize(
    ("name", "able"),
    [
        ("embedder", ["embed"]),
        ("embedding_decoder", ["embed"]),
        ("cross_encoder", ["score"]),
        ("tiny", ["generate", "chat", "add_request", "choose"]),
    ],
)
def test_a_model_says_what_it_can_do(make_engine, request, name, able):
    engine = make_engine(request.getfixturevalue(name))
    for action in ACTIONS.keys() - able:
        with pytest.raises(ValueError, match=rf"call {able[0]}\(\)"):
            ACTIONS[action](engine)


@pytest.mark.parametrize("kind", ["sentence_transformers.models.Dense", "custom_st.Normalize"])
def test_a_module_that_we_lack_is_refused_by_name(make_engine, embedder_copy, kind):
    path = embedder_copy / "modules.json"
    path.write_text(json.dumps([*json.loads(path.read_text())[:2], {"path": "2", "type": kind}]))
    with pytest.raises(ValueError, match=f"the module '{kind}' is not supported"):
        make_engine(embedder_copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ({"auto_map": {"AutoModel": "theirs.Bert"}}, "no code of its own"),
    ],
)
def test_other_kinds_of_encoder_are_refused(make_engine, embedder_copy, changes, message):
    edit_json(embedder_copy / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        make_engine(embedder_copy)


@pytest.mark.parametrize(
    "option",
    [
        {"kv_policy": "snapkv"},
        {"enable_lora": True},
        {"kv_offloading_size": 0.1},
        {"speculative_model": "ngram"},
        {"tensor_parallel_size": 3},
        {"max_num_batched_tokens": LENGTH - 1},
    ],
    ids=str,
)
def test_options_that_an_encoder_cannot_honour(make_engine, embedder, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        make_engine(embedder, **option)


def test_settings_that_we_cannot_obey_are_refused(make_engine, embedder_copy):
    edit_json(embedder_copy / "tokenizer_config.json", truncation_side="left")
    with pytest.raises(ValueError, match="truncation_side='left'"):
        make_engine(embedder_copy).embed("a", truncate_prompt_tokens=-1)
    edit_json(embedder_copy / "sentence_bert_config.json", tokenizer_args={"strip_accents": False})
    with pytest.raises(ValueError, match="'strip_accents' is not supported"):
        make_engine(embedder_copy)


def test_sentencepiece_pieces_cannot_forge_a_special_token(make_engine, tmp_path):
    model = checkpoints.save_embedder(tmp_path, "xlm-roberta")
    pieces = [(token, 0.0) for token in SPECIAL] + [(letter, -5.0) for letter in "▁" + LETTERS]
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.model = models.Unigram(pieces, unk_id=3)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.save(str(model / "tokenizer.json"))
    (output,) = make_engine(model).embed("a [PAD][SEP] ")
    spelt = [pieces[token][0] for token in output.prompt_token_ids]
    assert spelt == ["[CLS]", *"▁a▁[PAD][SEP]", "[SEP]"]


def test_a_template_cuts_the_text_with_more_tokens(make_engine):
    inputs, query = (engine := make_engine()).session.inputs, "q" * 40
    options = {"limit": 200, "truncate_to": 110, "prompt": "", "template": RERANKING_TEMPLATE}
    reader = TextReader(inputs, Recipe(), None, **options)
    ids = reader.read(pairs_of(query, ["中" * 35]), "document")[0].ids
    assert 107 <= len(ids) <= 110
    assert re.fullmatch(f"<s>Q: {query}<end>D: 中+<end>A:", engine.get_tokenizer().decode(ids))


def test_a_text_that_spells_a_special_token_stays_text(make_engine, embedder, cross_encoder):
    separator = VOCABULARY.index("[SEP]")
    (safe,) = make_engine(embedder).embed("a [SEP] b")
    (pair,) = make_engine(cross_encoder).score("a [SEP] b", "c [SEP]")
    (parsed,) = make_engine(embedder, parse_special_tokens=True).embed("a [SEP] b")
    assert [out.prompt_token_ids.count(separator) for out in (safe, pair, parsed)] == [1, 2, 2]


@pytest.mark.parametrize("cache", ["float32", "auto"])
def test_a_non_finite_output_fails_only_its_own_text(make_engine, embedder_copy, cache):
    expected = vectors(make_engine(embedder_copy, kv_cache_dtype=cache), ["a b", "c"])
    decoders.spoil(embedder_copy, "embeddings.word_embeddings.weight", VOCABULARY.index("z"))
    engine = make_engine(embedder_copy, kv_cache_dtype=cache)
    first, bad, last = engine.embed(["a b", "a z", "c"])
    assert bad.embedding is None and "non-finite" in bad.error and engine.stats.failed_requests == 1
    assert ([first.embedding, last.embedding] == expected).all()
    with pytest.raises(RuntimeError, match="non-finite"):
        engine.embed("z")
    assert_idle(engine)


def test_a_non_finite_score_or_probability_is_an_error(make_engine, tiny_copy, tmp_path):
    model = checkpoints.save_encoder(tmp_path / "cross", labels=1)
    with pytest.raises(RuntimeError, match="non-finite"):
        scores(make_engine(decoders.spoil(model, "classifier.bias", 0)), "q", TEXTS[:2])
    engine = make_engine(decoders.spoil(tiny_copy, "model.embed_tokens.weight", decoders.CURSED))
    bad, good = engine.choose([[1, decoders.CURSED], [1, 2]], ["a", "b"])
    assert bad.probabilities is None and "non-finite" in bad.error
    assert sum(good.probabilities.values()) == pytest.approx(1)


def test_a_large_call_queues_a_part_at_a_time(make_engine, embedder):
    engine, longest = make_engine(embedder), []
    scheduler = engine.session.scheduler
    add = scheduler.add
    scheduler.add = lambda request: longest.append(len(scheduler.waiting)) or add(request)
    found = vectors(engine, ["a", "b", "c"] * calls.PART_GROUPS)
    assert max(longest) < calls.PART_GROUPS
    assert (found.reshape(-1, 3, 48) == vectors(engine, ["a", "b", "c"])).all()
