import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanoserve import SamplingParams
from nanoserve.loading.files import ModelFiles
from nanoserve.loading.tokenizer import load_tokenizer
from nanoserve.text.detokenizer import Detokenizer
from nanoserve.text.tokenizer import Tokenizer
from tests import checkpoints
from tests.helpers import greedy, run

ID = checkpoints.PIECES


@pytest.fixture(scope="module")
def pieces():
    return Tokenizer(checkpoints.sentencepiece_tokenizer(), {}, {})


@pytest.fixture(scope="module")
def byte_level():
    return load_tokenizer(ModelFiles(checkpoints.REAL))


def stream(tokenizer, prompt, tokens, **settings):
    """The released pieces, and the stop string."""
    detokenizer, stop = Detokenizer(tokenizer, prompt, SamplingParams(**settings)), None
    for token in tokens:
        if stop := detokenizer.add(token, may_stop=True):
            break
    detokenizer.finish()
    return [piece for piece in detokenizer.pieces if piece], stop


def ids(*words):
    return [ID[word] for word in words]


def test_a_completion_keeps_its_leading_space(pieces):
    assert stream(pieces, ids("▁Hello"), ids("▁world"))[0] == [" world"]
    assert stream(pieces, ids("▁Hello", *["<s>"] * 20), ids("<s>", "▁world"))[0] == [" world"]
    assert stream(pieces, ids("<s>"), ids("▁Hello", "▁", "▁world"))[0] == ["Hello", " ", " world"]


def test_the_leading_space_reaches_the_user(make_engine, tmp_path):
    checkpoints.save(tmp_path, vocab_size=len(ID))
    checkpoints.sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    engine, params = make_engine(tmp_path), greedy(1, allowed_token_ids=ids("▁world"))
    (out,) = run(engine, "Hello", params)
    assert out.text == "".join(engine.stream("Hello", params)) == " world"
    assert engine.get_tokenizer().decode(out.prompt_token_ids + out.token_ids) == "Hello world"


def test_special_tokens_show_on_request(pieces):
    assert stream(pieces, ids("a"), ids("<s>", "b"), skip_special_tokens=False)[0] == ["<s>", "b"]


def test_ids_beyond_the_tokenizer_have_no_text(pieces):
    assert stream(pieces, ids("a"), [9999, ID["▁world"]])[0] == [" world"]


texts = st.text(st.sampled_from("ab é東😀\n"), max_size=30)


@pytest.mark.parametrize("kind", ["pieces", pytest.param("byte_level", marks=pytest.mark.hub)])
@given(prompt=texts, rest=texts)
def test_prompt_plus_completion_is_the_text_of_all_ids(request, kind, prompt, rest):
    tokenizer = request.getfixturevalue(kind)
    first, second = tokenizer.encode(prompt), tokenizer.encode(rest)
    released, _ = stream(tokenizer, first, second)
    assert tokenizer.decode(first) + "".join(released) == tokenizer.decode(first + second)


@pytest.mark.hub
@given(tokens=st.lists(st.integers(90, 260), max_size=150))
def test_arbitrary_bytes_decode_as_they_would_at_once(byte_level, tokens):
    released, _ = stream(byte_level, byte_level.encode("x"), tokens)
    assert "".join(released) == byte_level.decode(tokens)


@pytest.mark.hub
def test_a_character_that_the_prompt_began_is_completed(pieces, byte_level):
    for tokenizer in (pieces, byte_level):
        tokens = tokenizer.encode("a\U00013000")
        assert tokenizer.decode(tokens[:-1]).endswith("\ufffd")
        assert stream(tokenizer, tokens[:-1], tokens[-1:])[0] == ["\U00013000"]


def test_broken_bytes_do_not_spoil_the_characters_around_them(pieces):
    def spelt(text):
        return ids(*(f"<0x{byte:02X}>" for byte in text.encode()))

    cut = spelt("東😀")[:-2]
    assert "".join(stream(pieces, ids("a"), cut)[0]) == "東\ufffd\ufffd"
    assert "".join(stream(pieces, ids("a"), cut + ids("▁world"))[0]) == "東\ufffd\ufffd world"
    assert stream(pieces, spelt("\ufffd" * 3), spelt("東"))[0] == ["東"]


@pytest.mark.hub
def test_bytes_that_never_form_a_character_do_not_stall_the_stream(byte_level):
    junk = byte_level.encode("\U00013000")[-1:] * 300
    released, _ = stream(byte_level, byte_level.encode("x"), junk)
    assert len(released) > 3 and "".join(released) == byte_level.decode(junk)


def test_stop_strings_across_tokens(pieces):
    assert stream(pieces, ids("a"), ids("ab", "cd"), stop="bc") == (["a"], "bc")
    assert stream(pieces, ids("a"), ids("ab", "cd"), stop="dx") == (["ab", "c", "d"], None)
    assert stream(pieces, ids("ab"), ids("cd"), stop="bc") == (["cd"], None)
    assert stream(pieces, ids("a"), ids("ab", "cd"), stop=["d", "abc"]) == ([], "abc")


@given(
    words=st.lists(st.sampled_from(["ab", "cd", "a", "b"]), max_size=12),
    stops=st.lists(st.text("abcd", min_size=1, max_size=5), max_size=3),
)
def test_text_ends_before_the_first_stop_to_be_completed(pieces, words, stops):
    text = ""
    for word in words:
        text += word
        if starts := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(starts)]
            break
    assert "".join(stream(pieces, ids("a"), ids(*words), stop=stops)[0]) == text


def test_a_skipped_token_that_starts_a_stop_string_stays_out_of_the_text(pieces):
    tokens = ids("a", "<s>", "a", "<s>", "b", "a")
    assert stream(pieces, ids("a"), tokens, stop="<s>b") == (["a", "a"], "<s>b")
    assert stream(pieces, ids("a"), tokens[:4], stop="<s>b") == (["a", "a"], None)
