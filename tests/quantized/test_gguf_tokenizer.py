"""The tokenizer that a GGUF file's vocabulary gives is the original."""

import json

import gguf
import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import AutoTokenizer

from nanoserve.features.quantized.gguf.header import read_header
from nanoserve.features.quantized.gguf.splitters import SPLITTERS
from nanoserve.features.quantized.gguf.token_types import CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from nanoserve.features.quantized.gguf.tokenizer import Vocabulary
from nanoserve.loading.files import ModelFiles
from nanoserve.loading.tokenizer import load_tokenizer
from tests import checkpoints
from tests.models import saved_folders as saved
from tests.quantized import gguf_files, real_vocabularies

TEXTS = [
    "Hello, world! It's 12345.678 o'clock; I'LL go.",
    "  two spaces,\ttabs\n\n\nand lines  \r\n   ",
    "naïve é 日本語のテキスト 🦙‍🔥 ½ ٣٤",
    "<|im_start|>user\nhi<|im_end|> <|endoftext|>x",
    "def f(x):\n        return x**2  # ok",
    "Steps:\n\n1. Mix\n    7",
]


def vocabulary_of(path, fill):
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return Vocabulary(read_header(path).metadata)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "pre"), [(checkpoints.REAL, "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_a_real_byte_level_vocabulary(tmp_path, model, pre):
    fill = gguf_files.add_byte_level_vocabulary
    ours = vocabulary_of(tmp_path / "v.gguf", lambda writer: fill(writer, model, pre)).tokenizer()

    original = Tokenizer.from_file(str(ModelFiles(model).require("tokenizer.json")))
    from_folder = load_tokenizer(ModelFiles(model))
    for text in TEXTS:
        assert ours.encode(text) == from_folder.encode(text) == original.encode(text).ids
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


BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Hiab"]
MISTRAL_1 = "{{ bos_token }} [INST] {{ messages[0].content }} [/INST]"
MISTRAL_3 = "{{ bos_token }}[INST] {{ messages[0].content }}[/INST]"
LLAMA_2 = "{{ bos_token }}[INST] {{ messages[0].content }} [/INST]"


def stating(tokens, types=None, architecture="llama", other=None, **settings):
    """`types` names the tokens that are not NORMAL. `settings` are keys under tokenizer.ggml."""
    settings["tokens"] = tokens
    settings["token_type"] = [(types or {}).get(text, NORMAL) for text in tokens]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return Vocabulary({"general.architecture": architecture} | metadata | (other or {}))


def byte_level(*more, **settings):
    return stating([*BYTES, *more], **{"model": "gpt2", "pre": "gpt-2"} | settings)


def pieces(*more, types=None, **settings):
    types = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | (types or {})
    return stating([*PIECES, *more], types, **{"model": "llama"} | settings)


@pytest.mark.parametrize("make", [byte_level, pieces])
@pytest.mark.parametrize(
    ("marker", "ends"),
    [
        *((end, True) for end in ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|file_sep|>")),
        *((start, False) for start in ("<|im_start|>", "<start_of_turn>", "<fim_prefix>")),
    ],
)
def test_a_marker_of_the_type_normal_is_one_control_token(make, marker, ends):
    vocabulary = make(marker)
    ours = vocabulary.tokenizer()
    index = vocabulary.tokens.index(marker)
    assert ours.encode(marker, False) == [index]
    assert ours.decode([index], skip_special_tokens=True) == ""
    assert (index in vocabulary.end_ids()) == ends


def test_html_stays_text_unless_the_file_names_it_as_its_eos():
    html = byte_level("</s>", "<|>")
    assert len(html.tokenizer().encode("</s><|>")) == 7
    assert html.end_ids() == []
    named = byte_level("</s>", eos_token_id=256)
    assert named.tokenizer().encode("</s>") == named.end_ids() == [256]


def test_every_end_that_a_file_lists_ends_a_reply():
    assert pieces(eos_token_id=5, eot_token_id=6, eos_token_ids=[5, 7]).end_ids() == [5, 6, 7, 2]


def test_a_symbol_that_sentencepiece_was_given_stays_whole():
    scores = [0.0] * 259 + [-1.0] * 5 + [0.0, -2.0]
    ours = pieces("<reserved_106>", "<br>", scores=scores, add_space_prefix=False).tokenizer()
    assert ours.tokenize("a<reserved_106>b") == ["a", "<reserved_106>", "b"]
    assert len(ours.tokenize("<br>")) == 4


@pytest.mark.parametrize("model", ["gemma4", "llama"])  # Ollama's files say llama
def test_gemma4_gets_its_bos_and_its_own_merges(model):
    settings = {"merges": ["i a", "H i"], "bos_token_id": 1, "add_bos_token": False}
    ours = pieces("Hi", "ia", architecture="gemma4", model=model, **settings).tokenizer()
    assert ours.tokenize("Hia", add_special_tokens=True) == ["<s>", "H", "ia"]


def test_other_models_may_do_without_bos():
    assert pieces().tokenizer().tokenize("a", True) == ["<s>", "▁", "a"]
    assert pieces(add_bos_token=False).tokenizer().tokenize("a", True) == ["▁", "a"]


@pytest.mark.parametrize(
    ("architecture", "size", "start"),
    [("gemma2", 300, "a"), ("baichuan", 125_696, "a"), ("baichuan", 64_000, "▁")],
)
def test_the_space_before_a_text_when_the_file_does_not_say(architecture, size, start):
    fillers = [f"[PAD{i}]" for i in range(len(PIECES), size)]
    assert pieces(*fillers, architecture=architecture).tokenizer().tokenize("a")[0] == start


@pytest.mark.parametrize(
    ("template", "markers", "expected"),
    [
        (MISTRAL_3, ["[INST]", "[/INST]"], "<s>[INST] Hi[/INST]"),
        (MISTRAL_1, [], "<s> [INST] Hi [/INST]"),
        (LLAMA_2, [], "<s> [INST] Hi [/INST]"),
    ],
)
def test_an_instruction_has_one_space_whether_the_template_writes_it_or_not(
    template, markers, expected
):
    types = dict.fromkeys(markers, CONTROL)
    ours = pieces(*markers, types=types, other={"tokenizer.chat_template": template}).tokenizer()
    assert ours.decode(ours.apply_chat_template([{"role": "user", "content": "Hi"}])) == expected


def test_a_broken_template_leaves_plain_prompts_working():
    ours = pieces(other={"tokenizer.chat_template": "{% if"}).tokenizer()
    assert ours.tokenize("</s>a") == ["</s>", "▁", "a"]


@pytest.mark.parametrize(
    ("architecture", "name", "spaces"),
    [("phi3", "Tuned", 1), ("llama", "Phi-3-mini", 1), ("llama", "Dolphin 3", 3)],
)
def test_the_markers_of_phi3_swallow_spaces(architecture, name, spaces):
    ours = pieces("<|user|>", architecture=architecture, other={"general.name": name}).tokenizer()
    assert ours.tokenize("<|user|>  a") == ["<|user|>", *"▁" * spaces, "a"]


@pytest.mark.parametrize(("size", "expected"), [(32_000, ["▁", "▁a"]), (300, ["▁▁", "a"])])
def test_without_scores_the_runs_of_spaces_of_llama_2_merge_last(size, expected):
    fillers = [f"[PAD{i}]" for i in range(len(PIECES) + 2, size)]
    assert (
        pieces("▁▁", "▁a", *fillers, scores=[-1000.0] * size).tokenizer().tokenize(" a") == expected
    )


@pytest.mark.parametrize(
    ("steps", "stated"),
    [
        ([saved.pieces("LlamaTokenizer", legacy=False)], {}),
        ([saved.pieces("LlamaTokenizer"), saved.normalised_tokens], {}),
        ([saved.pieces("LlamaTokenizer", add_prefix_space=False)], {"add_space_prefix": False}),
        ([saved.pieces("LlamaTokenizer", "metaspace")], {"metaspace.prepend_scheme": "first"}),
        ([saved.pieces("GemmaTokenizer", "replace")], {"architecture": "gemma3"}),
    ],
)
def test_a_sentencepiece_model_gives_the_same_ids_from_its_folder(tmp_path, steps, stated):
    for step in steps:
        step(tmp_path)
    tokens = list(json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))["model"]["vocab"])
    types = dict.fromkeys(saved.SPECIAL, CONTROL)
    from_gguf = stating(tokens, types, model="llama", **stated).tokenizer()
    from_folder = load_tokenizer(ModelFiles(tmp_path))
    for text in ["Hi", " Hi  12", "<s>Hi</s> Hi", "<|user|>\nHi<|end|>Hi <|end|>"]:
        ids = from_folder.encode(text)
        assert from_gguf.encode(text) == ids, text
        assert from_gguf.decode(ids) == from_folder.decode(ids)


@pytest.mark.parametrize(
    ("architecture", "pre", "context", "expected"),
    [
        ("granitemoe", "refact", 131_072, ["Ġ", "Ġ", "7", "a", "b"]),
        ("granitemoe", "refact", 4096, ["ĠĠ", "7", "a", "b"]),
        ("llama", "refact", 131_072, ["ĠĠ", "7", "a", "b"]),
        ("smollm3", "smaug-bpe", 65_536, ["Ġ", "Ġ", "7", "ab"]),
        ("llama", "smaug-bpe", 65_536, ["Ġ", "Ġ", "7", "a", "b"]),
        ("mistral3", "default", 65_536, ["Ġ", "Ġ", "7", "ab"]),
    ],
)
def test_the_rest_of_the_file_tells_which_splitter_is_meant(architecture, pre, context, expected):
    other = {f"{architecture}.context_length": context}
    settings = {"architecture": architecture, "pre": pre, "merges": ["Ġ Ġ"], "other": other}
    assert byte_level("ĠĠ", "ab", **settings).tokenizer().tokenize("  7ab") == expected


def test_only_llama_3_may_leave_its_splitter_unnamed():
    fillers = [f"[PAD{i}]" for i in range(257, 128_009)]
    ours = byte_level("123", *fillers, "<|eot_id|>", pre=None).tokenizer()
    assert ours.tokenize("1234") == ["123", "4"]
    with pytest.raises(ValueError, match=r"tokenizer\.ggml\.pre"):
        byte_level(pre="default").tokenizer()


def test_a_stated_normaliser_is_applied_or_refused():
    composing = byte_level(**{"normalizer.nfc": True}).tokenizer()
    assert composing.decode(composing.encode("e\u0301")) == "\u00e9"
    with pytest.raises(ValueError, match="lowercase"):
        byte_level(**{"normalizer.lowercase": True}).tokenizer()


def test_an_added_word_is_whole_and_stays_in_the_text():
    ours = byte_level("<think>", types={"<think>": USER_DEFINED}).tokenizer()
    assert ours.decode(ours.encode("<think>"), skip_special_tokens=True) == "<think>"
    assert ours.encode("<think>") == [256]


def test_the_slow_check_speaks_for_every_family():
    assert real_vocabularies.unchecked_families() == set()
