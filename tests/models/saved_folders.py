"""Steps that turn a tiny model into a folder as trainers, mergers and converters save it.

A step is a function of the folder. Each function here returns one.
"""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from tests import checkpoints
from tests.checkpoints import edit_json

VOCAB_SIZE = 300
SHAPE = checkpoints.SHAPE | {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "head_dim": 8}
TEXT_MODEL = SHAPE | {"sliding_window": 8}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "image_size": 32}
SHAPES = {
    "gpt2": {"vocab_size": VOCAB_SIZE, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "bloom": {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "n_layer": 2, "n_head": 4},
    "gemma3": {
        "text_config": TEXT_MODEL,
        "vision_config": VISION | {"num_hidden_layers": 1},
        "mm_tokens_per_image": 4,
    },
}

SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>", "<|end|>", "<|endoftext|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}"
    "{{ image_token }}{% if add_generation_prompt %}{{ eos_token }} Hi{% endif %}"
)
TOOL_TEMPLATE = "{{ tools | tojson }}" + TEMPLATE


def save_model(folder, model_type):
    checkpoints.save(folder, model_type, shape=SHAPES.get(model_type, TEXT_MODEL))


def _vocabulary(alphabet, space):
    """With merges that apply only if spaces, digits and signs are split in a certain way."""
    merges = [("H", "i"), (space, "Hi"), (space, space), ("1", "2"), (space, "12"), (".", "H")]
    pieces = [*SPECIAL, *alphabet, *map("".join, merges)]
    return {piece: index for index, piece in enumerate(pieces)}, merges


def _saving(tokenizer, tokenizer_class, settings):
    """As transformers 4 writes tokenizer.json and tokenizer_config.json."""
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    usual = {
        "tokenizer_class": tokenizer_class,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": TEMPLATE,
        "added_tokens_decoder": {str(i): added(token) for i, token in enumerate(SPECIAL)},
    }
    stated = {name: value for name, value in (usual | settings).items() if value is not None}

    def step(folder):
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(stated))

    return step


def added(content, **flags):
    usual = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], False)
    return {"content": content, "special": True, **usual, **flags}


def pieces(tokenizer_class, marking="prepend", **settings):
    """A converted SentencePiece model. Settings go to tokenizer_config.json; None omits one."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁Hi12."]
    model = models.BPE(*_vocabulary(alphabet, "▁"), unk_token="<unk>", byte_fallback=True)
    tokenizer, mark = Tokenizer(model), normalizers.Replace(" ", "▁")
    if marking == "prepend":  # Llama 2, Phi-3
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), mark])
    elif marking == "metaspace":  # Mistral 0.3
        tokenizer.pre_tokenizer = splitters.Metaspace("▁", "first", split=False)
    else:  # Gemma
        tokenizer.normalizer = mark
    strip = [] if marking == "replace" else [decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return _saving(tokenizer, tokenizer_class, settings)


def byte_level(tokenizer_class="PreTrainedTokenizerFast", splitting="gpt2", **settings):
    """Settings go to tokenizer_config.json; None omits one."""
    tokenizer = Tokenizer(models.BPE(*_vocabulary(sorted(splitters.ByteLevel.alphabet()), "Ġ")))
    first = {
        "gpt2": [],
        "digits": [splitters.Digits(individual_digits=True)],  # SmolLM2
        "numbers": [splitters.Split(Regex(r"\d{1,3}|[ .]?\p{L}+"), "isolated")],  # as Llama 3
    }[splitting]
    last = splitters.ByteLevel(add_prefix_space=False, use_regex=splitting != "numbers")
    tokenizer.pre_tokenizer = splitters.Sequence([*first, last])
    tokenizer.decoder = decoders.ByteLevel()
    return _saving(tokenizer, tokenizer_class, settings)


def slow_tokenizer(folder):
    """Only vocab.json and merges.txt, as `use_fast=False` saves."""
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()


def declare(index, content, **flags):
    """A token in tokenizer_config.json alone."""

    def step(folder):
        path = folder / "tokenizer_config.json"
        known = json.loads(path.read_text())["added_tokens_decoder"]
        edit_json(path, added_tokens_decoder=known | {str(index): added(content, **flags)})

    return step


def normalised_tokens(folder):
    """Added tokens are sought in the normalised text, as in early Llama 2 fine-tunes."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (folder / name).read_text("utf-8")
        changed = text.replace('"normalized": false', '"normalized": true')
        (folder / name).write_text(changed, "utf-8")


def dropout(folder):
    """BPE dropout, as training may leave it on."""
    path = folder / "tokenizer.json"
    edit_json(path, model=json.loads(path.read_text("utf-8"))["model"] | {"dropout": 0.9})


def edit(name, drop=(), **changes):
    return lambda folder: edit_json(folder / name, drop, **changes)


def config(drop=(), **changes):
    return edit("config.json", drop, **changes)


def write(name, text="never read"):
    def step(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, "utf-8")

    return step


def remove(*patterns):
    def step(folder):
        for path in [path for pattern in patterns for path in folder.glob(pattern)]:
            path.unlink()

    return step


def move(pattern, target):
    """`target` may hold {} for the old name."""

    def step(folder):
        for path in list(folder.glob(pattern)):
            new = folder / target.format(path.name)
            new.parent.mkdir(exist_ok=True)
            path.rename(new)

    return step


def tensors(change, to="model.safetensors", written_by="pt"):
    """`change` takes the dict of all tensors, and returns what to save."""

    def step(folder):
        stored = load_file(folder / "model.safetensors")
        changed = change({name: tensor.clone() for name, tensor in stored.items()})
        save_file(changed, folder / to, written_by and {"format": written_by})

    return step


def renamed(change):
    """A tensor whose new name is None is dropped."""
    return tensors(lambda stored: {change(n): t for n, t in stored.items() if change(n)})


def without(name):
    return renamed(lambda stored: None if stored == name else stored)


def extra(name, *shape):
    return tensors(lambda stored: stored | {name: torch.ones(shape)})


def other_weights(to):
    """A whole checkpoint that gives other answers."""
    return tensors(lambda stored: {name: tensor * 0.5 for name, tensor in stored.items()}, to)


def shards(count, keep_single=False, **metadata):
    """With `keep_single`, the shards are left from an earlier save and hold other weights."""

    def step(folder):
        stored, homes = load_file(folder / "model.safetensors"), {}
        for index in range(count):
            file = f"model-{index + 1:05}-of-{count:05}.safetensors"
            part = {n: stored[n] * (0.5 if keep_single else 1) for n in list(stored)[index::count]}
            save_file(part, folder / file, {"format": "pt"})
            homes |= dict.fromkeys(part, file)
        edit_json(folder / "model.safetensors.index.json", metadata=metadata, weight_map=homes)
        if not keep_single:
            (folder / "model.safetensors").unlink()

    return step


def base_class(architecture, prefix="model."):
    """As AutoModel saves: no head, and no prefix."""

    def step(folder):
        renamed(lambda name: None if "lm_head" in name else name.removeprefix(prefix))(folder)
        config(architectures=[architecture], tie_word_embeddings=True)(folder)

    return step


LORA = {
    "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(2, 32),
    "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight": torch.ones(32, 2),
}
adapter_config = edit(
    "adapter_config.json",
    peft_type="LORA",
    base_model_name_or_path="/no/such/base",
    r=2,
    target_modules=["q_proj"],
)


def adapter(folder):
    adapter_config(folder)
    save_file(LORA, folder / "adapter_model.safetensors")


def unmerged_adapter(folder):
    """The state of a model that peft still wraps."""
    wrapped = "q_proj.base_layer."
    renamed(lambda name: "base_model.model." + name.replace("q_proj.", wrapped))(folder)
    tensors(lambda stored: stored | LORA)(folder)
