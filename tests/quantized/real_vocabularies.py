"""Our tokenizers against real vocabularies, apart from CI.

    python -m tests.quantized.real_vocabularies

It downloads llama.cpp's source, whose tests keep real vocabularies with the ids that the original
tokenizers gave, and the tokenizers of four small models. Nothing is compiled. llama.cpp's converter
needs sentencepiece. Each family gets the best evidence there is, and each line says which that is.
"""

import json
import re
import subprocess
import sys
import tempfile
import unicodedata
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
from huggingface_hub import snapshot_download
from tokenizers import Regex, pre_tokenizers

from benchmarks import llama_cpp
from nanoserve.families.registry import BUILT_IN
from nanoserve.features.quantized.gguf.header import read_header
from nanoserve.features.quantized.gguf.splitters import SPLITTERS
from nanoserve.features.quantized.gguf.tokenizer import Vocabulary
from nanoserve.loading.files import ModelFiles
from nanoserve.loading.tokenizer import load_tokenizer

TALK = [
    {"role": "user", "content": " Steps:\n\n1. Mix\n    7 eggs"},
    {"role": "assistant", "content": "In 2023? "},
    {"role": "user", "content": "สวัสดีครับ"},
]
UNCHECKED = """No real vocabulary was at hand for these:
- Mistral's and Mixtral's SentencePiece, Gemma 2, Baichuan 2: only a relative's vocabulary is used.
- Tekken, gpt-oss, BLOOM, OLMo 2 and 3, Phi-4, Granite 4: only the cutting into words is checked.
- Qwen3.5: llama.cpp's file pairs its way of cutting with Qwen2's vocabulary.
llama.cpp's texts hold no special tokens, so real chats are compared only for the hub's models."""


def vocabulary_path(name):
    return llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"


def recorded(name):
    """Pairs of a text and the ids that the original tokenizer gave it."""
    path = vocabulary_path(name)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{path}.out").read_text().splitlines()
    return [(text, list(map(int, line.split()))) for text, line in zip(texts, lines, strict=True)]


def many_texts():
    """Python's help topics, and llama.cpp's hard cases in many scripts."""
    hard = [text for name in ("gpt-2", "qwen35") for text, _ in recorded(name)]
    return [*topics.values(), *hard, *(message["content"] for message in TALK)]


def through_a_folder(tokenizer, tokenizer_class):
    """Save it as tokenizer.json, under a class that published folders name, and load that."""
    with tempfile.TemporaryDirectory() as name:
        tokenizer._inner.save(f"{name}/tokenizer.json")
        config = json.dumps({"tokenizer_class": tokenizer_class})
        Path(name, "tokenizer_config.json").write_text(config)
        return load_tokenizer(ModelFiles(name))


def expected_ids(name, tokenizer_class, changes=None):
    """`changes` are made to the file's metadata. None removes a key."""
    metadata = read_header(vocabulary_path(name)).metadata | (changes or {})
    from_gguf = Vocabulary({k: v for k, v in metadata.items() if v is not None}).tokenizer()
    from_folder = through_a_folder(from_gguf, tokenizer_class)
    for text, ids in recorded(name):
        # These ids lack the NFC that Qwen3.5's tokenizer.json applies.
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):
            yield from_gguf.encode(text, False) == from_folder.encode(text, False) == ids


def converted(model):
    """The model's tokenizer.json, our reading of its folder, and of what llama.cpp makes of it."""
    needed = ["config.json", "*token*.json", "*.jinja"]
    folder = Path(snapshot_download(model, allow_patterns=needed, ignore_patterns="*/*"))
    with tempfile.TemporaryDirectory() as work:
        path = Path(work, "vocabulary.gguf")
        converter = [sys.executable, llama_cpp.source() / "convert_hf_to_gguf.py", "--vocab-only"]
        done = subprocess.run([*converter, folder, "--outfile", path], capture_output=True)
        if done.returncode:
            raise SystemExit(f"llama.cpp's converter failed:\n{done.stderr.decode()[-2000:]}")
        from_gguf = Vocabulary(read_header(path).metadata).tokenizer()
    from_folder = load_tokenizer(ModelFiles(folder))
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    # Each token's own text finds those that no merges lead to, and the special ones.
    spellings = original.decode_batch([[i] for i in range(original.get_vocab_size())], False)
    texts = [*many_texts(), "\n".join(spellings)]
    if from_folder.chat_template:
        chat = from_folder.apply_chat_template(TALK, tokenize=False)
        yield from_gguf.apply_chat_template(TALK, tokenize=False) == chat
        texts.append(chat)
    for text in texts:
        yield from_gguf.encode(text) == from_folder.encode(text) == original.encode(text).ids


def by_scores(name):
    """SentencePiece's rule, applied slowly: join the two neighbours whose piece scores best."""
    metadata = read_header(vocabulary_path(name)).metadata
    ours = Vocabulary(metadata).tokenizer()
    tokens = metadata["tokenizer.ggml.tokens"]
    scores = dict(zip(tokens, metadata["tokenizer.ggml.scores"], strict=True))
    for text in filter(None, (text[:400] for text in many_texts())):
        pieces = list(f" {text}".replace(" ", "▁"))
        while joinable := [i for i in range(1, len(pieces)) if pieces[i - 1] + pieces[i] in scores]:
            best = max(joinable, key=lambda i: scores[pieces[i - 1] + pieces[i]])
            pieces[best - 1 : best + 1] = [pieces[best - 1] + pieces[best]]
        expected = []
        for piece in pieces:
            expected += [piece] if piece in scores else [f"<0x{b:02X}>" for b in piece.encode()]
        yield ours.tokenize(text) == expected


def same_words(name, case):
    """The first pattern of a case in llama.cpp is the original, or a comment that quotes it."""
    source = (llama_cpp.source() / "src" / "llama-vocab.cpp").read_text("utf-8")
    literal = re.search(rf'case LLAMA_VOCAB_PRE_TYPE_{case}:[^"]*(".*")', source)[1]
    (pattern,) = SPLITTERS[name].patterns
    theirs = pre_tokenizers.Split(Regex(json.loads(literal)), "isolated")
    ours = pre_tokenizers.Split(Regex(pattern), "isolated")
    for text in many_texts():
        yield ours.pre_tokenize_str(text) == theirs.pre_tokenize_str(text)


def with_ids(name, tokenizer_class, how="", changes=None):
    evidence = f"llama.cpp's {name} vocabulary and its expected ids{how}"
    return evidence, partial(expected_ids, name, tokenizer_class, changes)


def with_model(model):
    evidence = f"tokenizer.json of {model}, from its folder and through llama.cpp's converter"
    return evidence, partial(converted, model)


def with_pattern(name, case):
    return f"only llama.cpp's pattern for {name}", partial(same_words, name, case)


NO_SCORES = {"tokenizer.ggml.scores": None}
AS_OLLAMA = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.add_space_prefix": None}
AS_GEMMA3 = AS_OLLAMA | {"general.architecture": "gemma3", "tokenizer.ggml.merges": None}
AS_OLMO = {"tokenizer.ggml.pre": "olmo"}
# The families that each check speaks for, by the names of their classes.
CHECKS = [
    ("Llama Mistral Mixtral", with_ids("llama-spm", "LlamaTokenizer")),
    ("Llama Mistral Mixtral", with_ids("llama-spm", "LlamaTokenizer", ", no scores", NO_SCORES)),
    ("Llama SmolLM3", with_ids("llama-bpe", "GPT2Tokenizer")),
    ("Phi3", with_ids("phi-3", "LlamaTokenizer")),
    ("Gpt2", with_ids("gpt-2", "GPT2Tokenizer")),
    ("Qwen2 Qwen3 Qwen3Moe", with_ids("qwen2", "Qwen2Tokenizer")),
    ("Qwen35 Qwen35Moe", with_ids("qwen35", "Qwen2Tokenizer")),
    ("Gemma4", with_ids("gemma-4", "GemmaTokenizer")),
    ("Gemma4", with_ids("gemma-4", "GemmaTokenizer", ", as Ollama stores it", AS_OLLAMA)),
    ("Gemma2 Gemma3", with_ids("gemma-4", "GemmaTokenizer", ", with no merges", AS_GEMMA3)),
    ("Granite GraniteMoe", with_ids("refact", "GPT2Tokenizer")),
    ("Granite GraniteMoe", with_ids("starcoder", "GPT2Tokenizer")),
    ("Olmoe", with_ids("mpt", "GPTNeoXTokenizer", ", which is GPT-NeoX's", AS_OLMO)),
    ("Llama", with_model("HuggingFaceTB/SmolLM2-135M-Instruct")),
    ("SmolLM3", with_model("HuggingFaceTB/SmolLM3-3B")),
    ("Granite GraniteMoe", with_model("ibm-granite/granite-3.1-1b-a400m-instruct")),
    ("Gpt2", with_model("openai-community/gpt2")),
    ("Baichuan", ("llama.cpp's baichuan vocabulary, by scores", partial(by_scores, "baichuan"))),
    ("Mistral Ministral3", with_pattern("tekken", "TEKKEN")),
    ("GptOss Phi3", with_pattern("gpt-4o", "GPT4O")),
    ("Olmo2 Olmo3 Phi3 Granite", with_pattern("dbrx", "DBRX")),
    ("Bloom", with_pattern("bloom", "BLOOM")),
]


def unchecked_families():
    checked = {family for families, _ in CHECKS for family in families.split()}
    return {family.__name__ for family in BUILT_IN} - checked


def main():
    if missing := unchecked_families():
        return f"No check speaks for {', '.join(sorted(missing))}"
    passed = 0
    for families, (evidence, check) in CHECKS:
        same = list(check())
        print(f"{families}: {sum(same)} of {len(same)} agree with {evidence}", flush=True)
        if same and all(same):
            passed += 1
    print(f"{UNCHECKED}\n{passed} of {len(CHECKS)} checks passed")
    return passed != len(CHECKS)


if __name__ == "__main__":
    sys.exit(main())
