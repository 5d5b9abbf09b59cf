"""How log-probabilities name their tokens, and where they say that each token starts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, processors

from nanoserve import Engine
from nanoserve.loading.files import ModelFiles
from nanoserve.loading.tokenizer import load_tokenizer
from nanoserve.server.offsets import DecodedOffsets, prompt_offsets
from nanoserve.text.token_bytes import token_bytes
from nanoserve.text.tokenizer import Tokenizer
from tests import checkpoints
from tests.checkpoints import BOS, END_OF_TURN, PIECES
from tests.server.serving import CHAT, HELLO, OPTIONS, TEXT, events, serve

SCORE = {"echo": True, "logprobs": 1, "max_tokens": 0}


@pytest.fixture(scope="module")
def pieces():
    return Tokenizer(checkpoints.sentencepiece_tokenizer(), {}, {})


@pytest.fixture(scope="module")
def real():
    return load_tokenizer(ModelFiles(checkpoints.REAL))


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_the_bytes_of_a_texts_tokens_add_up_to_the_text(oracle, pieces, text):
    for tokenizer, space in [(oracle.get_tokenizer(), ""), (pieces, " ")]:
        found = b"".join(token_bytes(tokenizer, i) for i in tokenizer.encode(f"a{text}", False))
        assert found == f"{space}a{text}".encode()


@pytest.mark.hub
def test_a_token_may_hold_a_space_and_part_of_a_character(real):
    text = "é 🦙 漢字 \ufffd <|im_end|>"
    parts = [token_bytes(real, token) for token in real.encode(text)]
    assert b"".join(parts) == text.encode()
    assert any(part[:1] == b" " and "\ufffd" in part.decode(errors="replace") for part in parts)
    assert token_bytes(real, 10**6) == b""


def test_a_chat_gives_the_bytes_of_partial_characters(served, oracle):
    (lead, _) = oracle.get_tokenizer().encode("é", False)
    body = {"messages": HELLO, "max_tokens": 4, "allowed_token_ids": [lead]}
    body |= {"logprobs": True, "top_logprobs": 20}
    rows = served.answer(CHAT, body)["choices"][0]["logprobs"]["content"]
    assert [row["bytes"] for row in rows] == [[0xC3]] * 4
    assert all(len({bytes(top["bytes"]) for top in row["top_logprobs"]}) == 20 for row in rows)
    chunks = events(served.ask(CHAT, body | {"stream": True})[1])[1:]
    assert [row for chunk in chunks for row in chunk["choices"][0]["logprobs"]["content"]] == rows


def test_top_logprobs_keep_every_entry_though_tokens_share_a_text(tmp_path):
    """Here "a" is both a word and a byte, and the last ids are beyond the tokenizer."""
    checkpoints.save(tmp_path, vocab_size=len(PIECES) + 40)
    checkpoints.sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    body = {"prompt": "é a", "echo": True, "logprobs": 20, "max_tokens": 40, "temperature": 0}
    with serve(Engine(tmp_path, **OPTIONS)) as served:
        scores = served.answer(TEXT, body)["choices"][0]["logprobs"]
    assert scores["tokens"][:5] == [" ", r"bytes:\xc3", r"bytes:\xa9", " ", "a"]
    assert {len(top) for top in scores["top_logprobs"][5:]} == {20}
    rows = list(
        zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
    )
    assert all(top[name] == logprob for name, logprob, top in rows[1:])
    assert any(name.startswith("token_id:") for _, _, top in rows[1:] for name in top)


@pytest.mark.parametrize(
    ("fields", "text", "offsets"),
    [
        ({"prompt": "a<end>b"}, "a<end>b", [0, 0, 1, 6]),
        ({"prompt": "<s>é</s>b"}, "<s>é</s>b", [0, 0, 3, 3, 4, 8]),
        ({"prompt": [BOS, 64, END_OF_TURN, 65]}, "ab", [0, 0, 1, 1]),
        ({"prompt": [BOS, 64, END_OF_TURN], "skip_special_tokens": False}, "<s>a<end>", [0, 3, 4]),
    ],
)
def test_each_offset_is_where_its_token_starts_in_the_echo(served, fields, text, offsets):
    body = SCORE | fields | {"max_tokens": 2, "allowed_token_ids": [64], "n": 2}
    for choice in served.answer(TEXT, body)["choices"]:
        assert choice["text"] == text + "aa"
        assert choice["logprobs"]["text_offset"] == [*offsets, len(text), len(text) + 1]


def test_each_prompt_of_a_request_has_its_own_offsets(served):
    choices = served.answer(TEXT, SCORE | {"prompt": ["<end>a", "ab"], "n": 2})["choices"]
    assert [c["logprobs"]["text_offset"] for c in choices] == [[0, 0, 5]] * 2 + [[0, 0, 1]] * 2


@pytest.mark.hub
def test_offsets_follow_the_text_as_it_was_typed(real, pieces):
    def starts(tokenizer, text):
        return prompt_offsets(tokenizer, tokenizer.encode(text), text, True)

    assert starts(pieces, "a<s>b") == [0, 0, 1, 4, 4]  # each stretch gains a space
    text, changed = "one  two\n   three <|im_end|> ", load_tokenizer(ModelFiles(checkpoints.REAL))
    lengths = [len(real.decode(token)) for token in real.encode(text)]
    changed._inner.post_processor = processors.ByteLevel(trim_offsets=True)
    assert starts(changed, text) == [sum(lengths[:i]) for i in range(len(lengths))]
    changed._inner.normalizer = normalizers.NFC()
    assert starts(changed, "e\u0301e\u0301 two")[-1] == 4
    changed._inner.post_processor = processors.TemplateProcessing("$A E", special_tokens=[("E", 0)])
    assert starts(changed, "one two") == [0, 3, 7]


@given(st.lists(st.sampled_from(b"a \xc3\xa9\xe2\x82\xac\xf0\x9f\xff"), max_size=12).map(bytes))
def test_generated_offsets_count_broken_characters_too(oracle, data):
    tokenizer = oracle.get_tokenizer()
    ids = {token_bytes(tokenizer, token)[0]: token for token in range(256)}
    offsets = DecodedOffsets(tokenizer, [BOS], True).of(ids[byte] for byte in data)
    ends = (len(data[: i + 1].decode(errors="replace")) for i in range(len(data)))
    assert list(offsets) == [end - 1 for end in ends]


def test_a_space_that_decoding_drops_is_not_counted(pieces):
    ids = [PIECES[word] for word in ("▁Hello", "<s>", "▁world", "a")]
    assert list(DecodedOffsets(pieces, [PIECES["<s>"]], True).of(ids)) == [0, 5, 5, 11]
    assert list(DecodedOffsets(pieces, [PIECES["a"]], True).of(ids)) == [0, 6, 6, 12]
