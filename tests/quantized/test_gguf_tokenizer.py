"""The tokenizer that a GGUF file's vocabulary gives is the original."""

import gguf
import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import AutoTokenizer

from nanoserve.loading.files import ModelFiles
from nanoserve.quantized.gguf.header import read_header
from nanoserve.quantized.gguf.tokenizer import SPLITTERS, Vocabulary
from tests import checkpoints
from tests.quantized import gguf_files

TEXTS = [
    "Hello, world! It's 12345.678 o'clock; I'LL go.",
    "  two spaces,\ttabs\n\n\nand lines  \r\n   ",
    "naïve é 日本語のテキスト 🦙‍🔥 ½ ٣٤",
    "<|im_start|>user\nhi<|im_end|> <|endoftext|>x",
    "def f(x):\n        return x**2  # ok",
]


def vocabulary_of(path, fill):
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return Vocabulary(read_header(path).metadata)


@pytest.mark.parametrize(
    ("model", "pre"), [(checkpoints.REAL, "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_a_real_byte_level_vocabulary(tmp_path, model, pre):
    fill = gguf_files.add_byte_level_vocabulary
    ours = vocabulary_of(tmp_path / "v.gguf", lambda writer: fill(writer, model, pre)).tokenizer()

    original = Tokenizer.from_file(str(ModelFiles(model).require("tokenizer.json")))
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text).ids
        assert ours.decode(ours.encode(text)) == text
    assert ours.chat_template == AutoTokenizer.from_pretrained(model).chat_template


@pytest.mark.parametrize("spaced", [True, False])
def test_sentencepieces_merges_are_found_again_from_the_scores(tmp_path, spaced):
    original = Tokenizer(BPE(byte_fallback=True))
    original.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    original.train_from_iterator(
        TEXTS[:2] * 2 + [__doc__], trainers.BpeTrainer(special_tokens=reserved)
    )
    original.pre_tokenizer = pre_tokenizers.Sequence([])
    original.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * spaced + [normalizers.Replace(" ", "▁")]
    )
    pieces = list(map(original.id_to_token, range(original.get_vocab_size())))

    def fill(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([*pieces, f"[PAD{len(pieces)}]"])
        writer.add_token_scores([-float(i) for i in range(len(pieces) + 1)])
        writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * (len(pieces) - 259), 5])
        writer.add_bos_token_id(1)
        writer.add_add_space_prefix(spaced)

    ours = vocabulary_of(tmp_path / "v.gguf", fill).tokenizer()
    assert len(ours) == len(pieces) and len(ours.encode("Hello, world!")) < 8
    for text in [*TEXTS, "Hello</s> world"]:
        assert ours.encode(text) == [1, *original.encode(text).ids]
    assert [ours.decode(ours.encode(text), True) for text in TEXTS] == TEXTS


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["HTTPServer", "'s", " 12345", "/", "\n"]),
        ("smollm", ["HTTPServer", "'s", " ", *"12345", "/", "\n"]),
        ("llama-bpe", ["HTTPServer", "'s", " ", "123", "45", "/\n"]),
        ("qwen2", ["HTTPServer", "'s", " ", *"12345", "/\n"]),
        ("gpt-4o", ["HTTPServer's", " ", "123", "45", "/\n"]),
        ("tekken", ["HTTPServer", "'s", " ", *"12345", "/\n"]),
        ("bloom", ["HTTPServer's", " 12345/", "\n"]),
    ],
)
def test_how_each_splitter_cuts_words(pre, words):

    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITTERS[pre].patterns]
    assert [
        word for word, _ in pre_tokenizers.Sequence(cuts).pre_tokenize_str("".join(words))
    ] == words
