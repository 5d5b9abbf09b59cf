"""GGUF files from llama.cpp's own tools, apart from CI: python -m tests.quantized.real_gguf

It converts a tiny model of every family and SmolLM2-135M, quantises and splits them, and compares
the answers with transformers on what the `gguf` package reads in each file. It needs
sentencepiece, CMake and a compiler. Arguments name the cases to run, such as `granite gpt_oss`.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import sentencepiece
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import normalizers, pre_tokenizers, processors, trainers

from benchmarks import llama_cpp
from nanoserve import Engine
from nanoserve.features.quantized.gguf.header import read_header
from nanoserve.features.quantized.gguf.token_types import NORMAL
from nanoserve.features.quantized.gguf.tokenizer import Vocabulary
from nanoserve.loading.files import ModelFiles
from tests import checkpoints
from tests.quantized.answers import error_from_transformers
from tests.quantized.gguf_files import Layout
from tests.quantized.real_vocabularies import vocabulary_path
from tests.quantized.test_gguf import CHANGES, GEMMA4_WITH_EXPERTS, ROPES, WIDE, save
from tests.quantized.test_gguf_tokenizer import TEXTS

MIXTURES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"]
MIXTURES += ["IQ4_NL", "IQ4_XS", "MXFP4", "F16", "BF16"]
# The converter takes only tokenizers that it knows; and for these families, any of SentencePiece's.
PIECES = ("gemma2", "gemma3_text", "phi3", "mistral", "mixtral", "ministral3", "baichuan")
PIECES += ("qwen2", "qwen3", "granite", "granitemoe", "smollm3")


def run(name, *arguments):
    subprocess.run([llama_cpp.tool(name), *arguments], check=True, capture_output=True)


def dequantize(path, folder, target):
    """Save the model of `folder` with the file's weights."""
    layout = Layout(folder)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, places in layout.places.items():
        if places.ndim > 1:
            weight = gguf.dequantize(stored[name].data, stored[name].tensor_type)
            layout.weights[places] = torch.tensor(weight).view(places.shape)
    target.mkdir(exist_ok=True)
    shutil.copy(folder / "config.json", target)
    layout.save(target)
    return target


def load(path):
    return Engine(path, backend="reference", kv_cache_dtype="float32", max_model_len=64)


def check_model(label, folder, mixtures, work):
    floats = llama_cpp.convert(folder, work / "floats.gguf", sys.executable, "f32")
    # Against the untouched original, so that a mistake which `Layout` shares cannot hide.
    error = error_from_transformers(load(floats), folder)
    print(f"{label}, as converted: {error:.1e}", flush=True)
    yield error < 1e-3
    for mixture in mixtures:
        path, parts = work / "model.gguf", Path(tempfile.mkdtemp(dir=work))
        kinds = ["--tensor-type", "ffn_.*=mxfp4"] if mixture == "MXFP4" else []
        run("llama-quantize", *kinds, floats, path, "Q8_0" if kinds else mixture)
        run(
            "llama-gguf-split",
            "--split-max-tensors",
            "100" if label == "SmolLM2" else "9",
            path,
            parts / "m",
        )
        engine = load(min(parts.iterdir()))
        error = error_from_transformers(engine, dequantize(path, folder, work / "oracle"))
        types = sorted({tensor.type.name for tensor in read_header(path).tensors.values()})
        print(f"{label}, {mixture} ({' '.join(types)}): {error:.1e}", flush=True)
        yield error < 1e-3
    ours, pieces = engine.get_tokenizer(), folder / "tokenizer.model"
    if pieces.exists():
        original = sentencepiece.SentencePieceProcessor(str(pieces)).encode
    else:
        stated = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        original = lambda text: stated.encode(text).ids  # noqa: E731
    texts = [*TEXTS, *(text[:500] for text in topics.values())]
    same = [ours.encode(text, not pieces.exists()) == original(text) for text in texts]
    print(f"{label}: {sum(same)} of {len(same)} texts get the original's tokens", flush=True)
    yield all(same)


def save_gemma4(folder, **settings):
    save(folder, "gemma4_text", vocab_size=1000, vocab_size_per_layer_input=1000, **settings)
    tokenizer = checkpoints.sentencepiece_tokenizer()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=1000, special_tokens=reserved, show_progress=False)
    tokenizer.train_from_iterator("".join(topics.values()).splitlines(), trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    checkpoints.edit_json(folder / "tokenizer_config.json", **generic)


def save_qwen35(folder, family, **settings):
    """With its real vocabulary, and with the drafting layer on which the converter insists."""
    real = Vocabulary(read_header(vocabulary_path("qwen35")).metadata)
    ids = {text: i for i, text in enumerate(real.tokens) if real.types[i] == NORMAL}
    merges = [tuple(merge.split(" ")) for merge in real.settings["merges"]]
    transformers.Qwen3_5Tokenizer(vocab=ids, merges=merges).save_pretrained(folder)
    save(folder, family, vocab_size=len(real.tokens), tie_word_embeddings=True, **settings)
    tensors, hidden = load_file(folder / "model.safetensors"), WIDE["hidden_size"]
    for name in [name for name in tensors if ".layers.1." in name]:
        tensors[f"mtp.layers.0.{name.partition('.layers.1.')[2]}"] = tensors[name].clone()
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{name}.weight"] = torch.zeros(hidden)
    tensors["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_with_tokenizer(folder, family, work, **settings):
    if family == "gemma4_text":
        return save_gemma4(folder, **settings)
    if family.startswith("qwen3_5"):
        return save_qwen35(folder, family, **settings)
    if family not in PIECES:
        save(folder, family, vocab_size=49152, **settings)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(ModelFiles(checkpoints.REAL).require(name), folder)
        generic = {"tokenizer_class": "PreTrainedTokenizerFast"}  # Qwen's would split otherwise
        checkpoints.edit_json(folder / "tokenizer_config.json", **generic)
        return checkpoints.edit_json(folder / "config.json", n_ctx=1024)
    save(folder, family, vocab_size=1000, **settings)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("".join(topics.values()).splitlines()),
        model_prefix=work / "pieces",
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        add_dummy_prefix=not family.startswith("gemma"),
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    shutil.copy(work / "pieces.model", folder / "tokenizer.model")
    checkpoints.edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")


def main(names):
    # The converter drops Mistral's window.
    cases = {family: (family, changes) for family, changes in CHANGES.items()}
    cases["mistral"] = "mistral", {"sliding_window": None}
    for kind, (family, rope) in ROPES.items():
        trained = {"original_max_position_embeddings": 16} if family == "phi3" else {}
        cases[kind] = family, {"rope_parameters": rope, **trained}
    by_name = {"baichuan": cases.pop("baichuan")}  # the converter recurses endlessly on it
    cases["gemma4_experts"] = "gemma4_text", GEMMA4_WITH_EXPERTS
    known = [*cases, "SmolLM2"]
    passed = []
    if unknown := set(names) - {*known, *by_name}:
        return f"There is no case {min(unknown)}. There are: {' '.join(known)}"
    for label in names or known:
        with tempfile.TemporaryDirectory() as name:
            work, mixtures = Path(name), MIXTURES if label == "mistral" else ["Q4_K_M"]
            if label == "SmolLM2":
                real = ModelFiles(checkpoints.REAL).require("model.safetensors").parent
                passed += check_model(label, real, mixtures, work)
            else:
                family, settings = (cases | by_name)[label]
                save_with_tokenizer(work / "model", family, work, **settings)
                mixtures += ["MXFP4"] * (label == "gpt_oss")
                try:
                    passed += check_model(label, work / "model", mixtures, work)
                except (subprocess.CalledProcessError, ValueError) as error:
                    print(f"{label} failed: {error}", flush=True)
                    passed.append(False)
    print(f"{sum(passed)} of {len(passed)} checks passed")
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
