"""Text is shown as it was typed, however a tokenizer and a block's edges cut it."""

from types import SimpleNamespace

import pytest
import tokenizers

from nanoserve.text.tokenizer import Tokenizer
from nanoserve.trace import stand_in
from nanoserve.trace.spelling import CUT, CUT_DRAFT_NOTE, CUT_NOTE, Speller
from nanoserve.trace.stepper import Stepper
from tests.trace.helpers import ARABIC, FAMILY, experiment, lines, reports, writing_chinese

CHARACTERS = [  # what a reader sees as one
    FAMILY,
    "\U0001f44d\U0001f3fd",  # a skin tone
    "\U0001f1ef\U0001f1f5",  # a flag
    "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",  # Scotland's
    "\u2764\ufe0f",
    "\U0001fae9",  # newer than some Pythons' Unicode tables
    "e\u0301",
    "雪",
    "\u3000",
    "\u0628\u064e",  # an Arabic letter with a vowel
    "\u0915\u093f",  # a Devanagari one
]
TEXT = f"a {''.join(CHARACTERS)} {ARABIC}\u200f \u0645\u06cc\u200c\u0631\u0648\u0645\xa0z"


def byte_level():
    """Single bytes, and one token that holds the end of a character and the start of the next."""
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((bytes_, _),) = level.pre_tokenize_str("雪\u3000")
    vocabulary = {token: i for i, token in enumerate([*sorted(level.alphabet()), bytes_[2:4]])}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(bytes_[2], bytes_[3])]))
    made.pre_tokenizer, made.decoder = level, tokenizers.decoders.ByteLevel()
    return made


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def tokenizer(request):
    made = byte_level() if request.param == "byte-level" else stand_in._tokenizer([])
    return Tokenizer(made, {}, {})


def speller(tokenizer):
    return Speller(SimpleNamespace(get_tokenizer=lambda: tokenizer))


def spelled(tokenizer, prompt, output=()):
    state = SimpleNamespace(token_ids=(*prompt, *output), prompt_length=len(prompt))
    return speller(tokenizer).request(state)


def test_a_request_reads_as_typed_and_no_character_is_split(tokenizer):
    pieces = spelled(tokenizer, tokenizer.encode(TEXT)).pieces
    assert "".join(pieces).strip() == TEXT
    assert set(CHARACTERS) < set(pieces)


@pytest.mark.parametrize("character", CHARACTERS, ids=ascii)
def test_both_sides_of_an_edge_show_the_cut_character(tokenizer, character):
    tokens, first = tokenizer.encode(f"a{character}z"), len(tokenizer.encode("a"))
    spelling = spelled(tokenizer, tokens)
    sides = [
        ("".join(spelling.excerpt(0, edge)).lstrip(" "), "".join(spelling.excerpt(edge, 99)))
        for edge in range(first, len(tokens))
    ]
    assert sides[0] == ("a", f"{character}z") and sides[-1] == (f"a{character}", "z")
    assert set(sides[1:-1]) == {(f"a{character}{CUT}", f"{CUT}{character}z")}


def test_tokens_with_unknown_neighbours_keep_their_whole_characters(tokenizer):
    tokens = tokenizer.encode("今天下雪")[-12:]
    spell = speller(tokenizer)
    assert "".join(spell(tokens[3:9])) == "天下"
    for start, end in [(1, 10), (2, 11)]:
        pieces = spell(tokens[start:end])
        assert "".join(pieces) == f"{CUT}天下{CUT}" and len(pieces) == end - start
    assert set("".join(spell(tokens[1:3]))) == {CUT}


def test_a_draft_is_spelled_with_the_tokens_around_it(tokenizer):
    tokens = tokenizer.encode("今天下雪")[-12:]
    request = SimpleNamespace(token_ids=tuple(tokens))
    spell = speller(tokenizer)
    assert spell.drafts(request, 4, tokens[4:7]) == [f"{CUT}天{CUT}", f"{CUT}天", f"下{CUT}"]
    rejected = [*tokens[9:12], tokens[0]]
    assert spell.drafts(request, 3, rejected) == [f"雪{CUT}", f"{CUT}雪{CUT}", f"{CUT}雪", CUT]


def test_the_stepper_spells_cut_drafts_and_has_a_key(capsys):
    Stepper(writing_chinese()).onecmd("until drafted")
    out = capsys.readouterr().out
    assert f"checks drafts: |{CUT}雪{CUT}|{CUT}雪|{CUT}|" in out and CUT_DRAFT_NOTE in out


def test_the_output_takes_nothing_from_the_prompt(tokenizer):
    prompt, whole = tokenizer.encode("e"), tokenizer.encode("e\u0301")
    pieces = spelled(tokenizer, prompt, whole[len(prompt) :]).pieces
    assert "".join(pieces[: len(prompt)]).strip() == "e"


def test_codes_that_would_move_other_text_are_escaped(tokenizer):
    pieces = spelled(tokenizer, tokenizer.encode("a\n\x1b\u202e\u2067\u2028")).pieces
    assert "".join(pieces).strip() == r"a\n\x1b\u202e\u2067\u2028"


def test_the_stand_in_writes_no_broken_characters():
    steps = reports(experiment(prompts=[f"Hi {FAMILY}", "。"], max_tokens=8).engine)
    assert {delta.text.strip() for step in steps for delta in step.deltas} == {"Hi", ""}


def test_the_stepper_marks_a_cut_in_a_cached_block(command):
    args = "--prompt", "。今天下雪", "--max-tokens=1"
    assert lines(command("debug", *args, stdin="run\nblock 1")[1])[-2:] == [
        f"left by request 0; free, and findable until it is reused: |||今|天{CUT}|",
        CUT_NOTE,
    ]
