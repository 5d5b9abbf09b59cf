"""GGUF files from llama.cpp's own tools, apart from CI: python -m tests.quantized.real_gguf

It converts a tiny model of every family and SmolLM2-135M, quantises and splits them, and compares
the answers with transformers on what the `gguf` package reads in each file. It also checks the
real vocabularies that llama.cpp keeps for its tests. It needs sentencepiece, CMake and a compiler.
"""

import json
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

from benchmarks import llama_cpp
from nanoserve import Engine
from nanoserve.loading.files import ModelFiles
from nanoserve.quantized.gguf.header import read_header
from nanoserve.quantized.gguf.tokenizer import Vocabulary
from tests import checkpoints
from tests.quantized.answers import error_from_transformers
from tests.quantized.gguf_files import converters_rows
from tests.quantized.test_gguf import CHANGES, ROPES, save
from tests.quantized.test_gguf_tokenizer import TEXTS

MIXTURES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"]
MIXTURES += ["IQ4_NL", "IQ4_XS", "MXFP4", "F16", "BF16"]
VOCABULARIES = ["llama-spm", "llama-bpe", "gpt-2", "phi-3", "qwen2", "starcoder", "refact"]


def run(name, *arguments):
    subprocess.run([llama_cpp.tool(name), *arguments], check=True, capture_output=True)


def dequantize(path, folder, target):
    """Save the model of `folder` with the file's weights."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    reader = gguf.GGUFReader(path)
    architecture = reader.get_field("general.architecture").contents()
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in reader.tensors}
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            short = name.removeprefix("transformer.") if architecture == "bloom" else name
            tensor = stored[names.get_name(short, try_suffixes=(".weight",))]
            weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            weight = weight[
                converters_rows(name, len(weight), model.config, architecture).argsort()
            ]
            parameter.data.copy_(weight.T if architecture == "gpt2" and ".c_" in name else weight)
    model.save_pretrained(target)
    return target


def check_model(label, folder, mixtures, work):
    floats = llama_cpp.convert(folder, work / "floats.gguf", sys.executable, "f32")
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
        engine = Engine(min(parts.iterdir()), kv_cache_dtype="float32", max_model_len=64)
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


def save_with_tokenizer(folder, family, work, **settings):
    """The converter takes only tokenizers that it knows, and SentencePiece's."""
    if not family.startswith(("gemma", "phi3", "mistral")):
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
    (folder / "tokenizer_config.json").write_text(json.dumps({}))


def check_vocabulary(name):
    """The expected ids were made by the original tokenizers."""
    path = llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"
    ours = Vocabulary(read_header(path).metadata).tokenizer()
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = [
        list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()
    ]
    same = [ours.encode(text, False) == ids for text, ids in zip(texts, expected, strict=False)]
    print(f"{name}: {sum(same)} of {len(same)} texts get the original's tokens", flush=True)
    return all(same)


def main():
    passed = list(map(check_vocabulary, VOCABULARIES))
    # The converter drops Mistral's window.
    cases = {family: (family, changes) for family, changes in CHANGES.items()}
    cases["mistral"] = "mistral", {"sliding_window": None}
    for kind, (family, rope) in ROPES.items():
        trained = {"original_max_position_embeddings": 16} if family == "phi3" else {}
        cases[kind] = family, {"rope_parameters": rope, **trained}
    for label, (family, settings) in cases.items():
        with tempfile.TemporaryDirectory() as name:
            work = Path(name)
            save_with_tokenizer(work / "model", family, work, **settings)
            passed += check_model(
                label, work / "model", MIXTURES if label == "mistral" else ["Q4_K_M"], work
            )
    with tempfile.TemporaryDirectory() as name:
        real = ModelFiles(checkpoints.REAL).require("model.safetensors").parent
        passed += check_model("SmolLM2", real, ["Q4_K_M"], Path(name))
    print(f"{sum(passed)} of {len(passed)} checks passed")
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
