"""A folder gives the ids that its model was trained with, whatever class its files name."""

from pydoc_data.topics import topics

import pytest
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE

from nanoserve.features.quantized.gguf.splitters import SPLITTERS
from nanoserve.loading.files import ModelFiles
from nanoserve.loading.tokenizer import load_tokenizer
from tests import checkpoints
from tests.models import saved_folders as saved


def load(folder, *steps):
    for step in steps:
        step(folder)
    return load_tokenizer(ModelFiles(folder))


@pytest.mark.hub
def test_the_default_model_gives_the_ids_of_its_tokenizer_json():
    files = ModelFiles(checkpoints.REAL)
    ours = load_tokenizer(files)
    original = Tokenizer.from_file(str(files.require("tokenizer.json")))
    assert ours.tokenize("Steps:\n\n1. Mix") == ["Steps", ":", "ĊĊ", "1", ".", "ĠMix"]
    for text in ["    7", *topics.values()]:
        assert ours.encode(text) == original.encode(text).ids


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class", "splitter", "text", "words"),
    [
        ("olmo2", "GPT2Tokenizer", "dbrx", "2023.\n", ["202", "3", ".\n"]),
        ("granite", "GPT2TokenizerFast", "dbrx", "2023.\n", ["202", "3", ".\n"]),
        ("qwen3_5", "Qwen2Tokenizer", "qwen35", "สวัสดี", ["สวัสดี"]),
        ("qwen2", None, "qwen35", "สวัสดี", ["สวัสดี"]),
    ],
)
def test_a_class_does_not_change_how_text_is_cut(
    tmp_path, model_type, tokenizer_class, splitter, text, words
):
    original = Tokenizer(BPE())
    cut = pre_tokenizers.Split(Regex(SPLITTERS[splitter].patterns[0]), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    original.pre_tokenizer = pre_tokenizers.Sequence([cut, to_bytes])
    original.decoder = decoders.ByteLevel()
    original.train_from_iterator([text], trainers.BpeTrainer(show_progress=False))
    original.save(str(tmp_path / "tokenizer.json"))

    named = saved.edit("tokenizer_config.json", tokenizer_class=tokenizer_class)
    ours = load(tmp_path, named, saved.config(model_type=model_type))
    assert ours.batch_decode(ours.encode(text)) == words


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("gemma4", {"add_bos_token": False}, ["<s>", "Hi"]),
        ("llama", {"add_bos_token": True}, ["<s>", "Hi"]),
        ("llama", {}, ["Hi"]),
    ],
)
def test_a_bos_that_tokenizer_json_has_lost(tmp_path, model_type, settings, expected):
    lose = saved.edit("tokenizer.json", post_processor=None)
    steps = [saved.pieces(None, "replace", **settings), lose, saved.config(model_type=model_type)]
    assert load(tmp_path, *steps).tokenize("Hi", add_special_tokens=True) == expected


def test_a_template_that_only_the_processor_has(tmp_path):
    processor = saved.edit("chat_template.json", chat_template="[{{ messages[0].content }}]")
    ours = load(tmp_path, saved.byte_level(chat_template=None), processor)
    assert ours.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "[Hi]"
