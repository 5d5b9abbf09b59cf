"""Opens a GGUF file, or all the parts of a split one, as a checkpoint."""

import math
from pathlib import Path

from nanoserve.features.quantized.gguf.config import read_config, sampling_defaults
from nanoserve.features.quantized.gguf.fused import with_separate_qkv
from nanoserve.features.quantized.gguf.header import Header, StoredTensor, read_header
from nanoserve.features.quantized.gguf.locate import locate
from nanoserve.features.quantized.gguf.ollama import from_ollama
from nanoserve.features.quantized.gguf.tokenizer import Vocabulary
from nanoserve.features.quantized.gguf.weights import GgufWeights
from nanoserve.loading.checkpoint import Checkpoint
from nanoserve.loading.files import Unchanged
from nanoserve.support.checks import brief
from nanoserve.text.tokenizer import Tokenizer


def open_gguf(model: str, revision: str | None, cache: str | None) -> Checkpoint:
    paths = [path.absolute() for path in locate(model, revision, cache)]
    unchanged = Unchanged(paths)
    header = _joined(paths)
    try:
        header = with_separate_qkv(from_ollama(header))
        config = read_config(header)
        sampling = sampling_defaults(header.metadata)
        vocabulary = Vocabulary(header.metadata)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the metadata of {model}: {error}") from error

    def read_tokenizer() -> Tokenizer | None:
        try:
            return vocabulary.tokenizer()
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(
                f"the tokenizer in {model} cannot be used: {error}. "
                "Name the original model's with the option `tokenizer`"
            ) from error

    tensors = header.tensors.values()
    quantized = any(tensor.type.decoder for tensor in tensors)
    width = sum(t.bytes for t in tensors) / sum(math.prod(t.shape) for t in tensors)
    # The type that a GPU computes in. bfloat16 has the range for every family's activations.
    largest = max(tensors, key=lambda tensor: tensor.bytes).type.name
    config["dtype"] = {"F32": "float32", "F16": "float16"}.get(largest, "bfloat16")
    if quantized or (largest == "F16" and config["model_type"].startswith("gemma")):
        config["dtype"] = "bfloat16"
    return Checkpoint(
        name=model,
        path=paths[0],
        config=config,
        generation_config={**sampling, "eos_token_id": vocabulary.end_ids()},
        read_tokenizer=read_tokenizer,
        open_weights=lambda _: GgufWeights(model, header, config, unchanged),
        weight_files=lambda: paths,
        quantization="gguf",
        bytes_per_weight=width if quantized else None,
    )


def _joined(paths: list[Path]) -> Header:
    """The first part has the metadata, and each has some of the tensors."""
    headers = list(map(read_header, paths))
    for number, (path, header) in enumerate(zip(paths, headers, strict=True)):
        stated = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if stated != (number, len(paths)):
            raise ValueError(
                f"{path} says that it is one of {brief(stated[1])} parts of a model, and its name "
                "does not agree. Keep all parts in one folder, under their own names, which end "
                "like -00001-of-00003.gguf"
            )
    tensors: dict[str, StoredTensor] = {}
    for header in headers:
        for name, tensor in header.tensors.items():
            if name in tensors:
                raise ValueError(
                    f"{tensors[name].path} and {tensor.path} both hold {brief(name)}, so they do "
                    "not belong together; fetch them again"
                )
            tensors[name] = tensor
    if headers[0].metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ValueError(f"the parts of {paths[0]} do not belong together; fetch them again")
    return Header(headers[0].metadata, tensors)
