"""A folder that someone saved gives what transformers gives, or a refusal that names the cause.

Text is the exception: tokenizer.json splits it, also where a class of transformers would not.
"""

import json
import re
import shutil
from functools import cache

import pytest
import tokenizers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import greedy, run
from tests.models import saved_folders as saved
from tests.models.saved_folders import byte_level, config, edit, move, pieces, remove, write

TEXTS = [
    "Hi there, it 's 12 .Hi  1212 cafe\u0301 \N{SNOWMAN}\n\n",
    "<|user|>Hi",
    "<s>Hi</s> Hi <|end|> Hi<|endoftext|> <new> Hi",
    " Hi",
    "   Hi  ",
]
TALK = [{"role": "user", "content": "Hi  12"}, {"role": "assistant", "content": " Hi"}]
TOOLS = [{"type": "function", "function": {"name": "now", "parameters": {}}}]
NEXT_ID = 268  # after the byte-level tokenizer's last
SPECIAL_MAP, GENERATION = "special_tokens_map.json", "generation_config.json"
PADDING = {"direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def alike(model_type, *steps):
    return model_type, steps, None


def refused(cause, model_type, *steps):
    return model_type, steps, cause


def old(**settings):
    """A tokenizer from before tokenizer_config.json listed the added tokens."""
    return byte_level(added_tokens_decoder=None, **settings)


# Each folder starts as transformers 5 saves that type of model, with `byte_level()` as tokenizer.
FOLDERS = {
    # Whatever class the files name, tokenizer.json splits the text.
    "llama 2": alike("llama", pieces("LlamaTokenizer", legacy=False)),
    "llama 2, legacy": alike("llama", pieces("LlamaTokenizerFast", legacy=True)),
    "llama 2, no prefix space": alike("llama", pieces("LlamaTokenizer", add_prefix_space=False)),
    "llama 2, no class": alike("llama", pieces(None)),
    "llama 2, class in config.json": alike(
        "llama", pieces(None), config(tokenizer_class="LlamaTokenizer")
    ),
    "llama 2, no named tokens": alike(
        "llama", pieces("LlamaTokenizer", bos_token=None, eos_token=None)
    ),
    "code llama": alike("llama", pieces("CodeLlamaTokenizer")),
    "phi3 with llama's class": alike("phi3", pieces("LlamaTokenizer", legacy=False)),
    "phi3 with gpt2's class": alike("phi3", byte_level("GPT2Tokenizer", "numbers")),
    "mistral, not legacy": alike("mistral", pieces("LlamaTokenizer", legacy=False)),
    "mistral, legacy": alike("mistral", pieces("LlamaTokenizer", "metaspace", legacy=True)),
    "mistral, no class": alike("mistral", pieces(None)),
    "bytes with llama's class": alike("llama", byte_level("LlamaTokenizerFast", "numbers")),
    "digits with gpt2's class": alike("llama", byte_level("GPT2Tokenizer", "digits")),
    "gpt2 with a prefix space": alike("gpt2", byte_level("GPT2Tokenizer", add_prefix_space=True)),
    "gpt2 with only a template": alike(
        "gpt2", remove("tokenizer_config.json"), write("chat_template.jinja", saved.TEMPLATE)
    ),
    "qwen2 with a generic class": alike("qwen2", byte_level(splitting="numbers")),
    "qwen3 with a generic class": alike("qwen3", byte_level(splitting="numbers")),
    "qwen3 with qwen's class": alike("qwen3", byte_level("Qwen2Tokenizer", "numbers")),
    "gemma": alike("gemma2", pieces("GemmaTokenizer", "replace")),
    "gemma with llama's class": alike("gemma3_text", pieces("LlamaTokenizer", "replace")),
    "bloom": alike("bloom", byte_level("BloomTokenizerFast", "numbers")),
    "only vocab.json and merges.txt": refused(
        r"vocab\.json", "qwen2", byte_level("Qwen2Tokenizer"), saved.slow_tokenizer
    ),
    "only tokenizer.model": refused(
        r"tokenizer\.model", "llama", remove("tokenizer.json"), write("tokenizer.model")
    ),
    # Added and special tokens.
    "flags for BOS and EOS": alike("llama", byte_level(add_bos_token=False, add_eos_token=True)),
    "cleaning of spaces": alike("gpt2", byte_level(clean_up_tokenization_spaces=True)),
    "padding left by training": alike(
        "llama", edit("tokenizer.json", padding={"strategy": {"Fixed": 64}, **PADDING})
    ),
    "dropout left by training": alike("gpt2", byte_level("GPT2Tokenizer"), saved.dropout),
    "model-specific tokens": alike(
        "llama", byte_level(model_specific_special_tokens={"image_token": "<new>"})
    ),
    "a declared token": alike("llama", saved.declare(NEXT_ID, "<new>")),
    "a token declared to strip": alike("llama", saved.declare(4, "<|end|>", rstrip=True)),
    "a token declared ordinary": alike("llama", saved.declare(3, "<|user|>", special=False)),
    "added_tokens.json": alike("llama", old(), edit("added_tokens.json", **{"<new>": NEXT_ID})),
    "additional special tokens": alike("llama", byte_level(additional_special_tokens=["<new>"])),
    "extra special tokens": alike("llama", old(extra_special_tokens=["<new>"])),
    "named extra tokens": alike("llama", byte_level(extra_special_tokens={"image_token": "<new>"})),
    "a token with its own key": alike("llama", byte_level(image_token="<|end|>")),
    "a special tokens map": alike("llama", old(), edit(SPECIAL_MAP, eos_token="<|end|>")),
    "extra tokens in the map": alike(
        "llama", old(), edit(SPECIAL_MAP, additional_special_tokens=["<new>"])
    ),
    "a stale special tokens map": alike("llama", edit(SPECIAL_MAP, eos_token="<|end|>")),
    "a mapped token that strips": alike(
        "llama", old(), edit(SPECIAL_MAP, pad_token=saved.added("<new>", lstrip=True))
    ),
    "special tokens are split": alike("llama", byte_level(split_special_tokens=True)),
    # Chat templates.
    "a template file and an older key": alike(
        "llama", write("chat_template.jinja", "12" + saved.TEMPLATE)
    ),
    "a tool template file": alike(
        "llama",
        write("chat_template.jinja", saved.TEMPLATE),
        write("additional_chat_templates/tool_use.jinja", saved.TOOL_TEMPLATE),
    ),
    "a list of templates": alike(
        "llama",
        byte_level(
            chat_template=[
                {"name": "default", "template": saved.TEMPLATE},
                {"name": "tool_use", "template": saved.TOOL_TEMPLATE},
            ]
        ),
    ),
    "a dict of templates": alike("llama", byte_level(chat_template={"default": saved.TEMPLATE})),
    "a processor's template": alike("gemma3", edit("chat_template.json", chat_template="{{ 1 }}")),
    # config.json and generation_config.json.
    "the architecture of another type": alike(
        "mistral", config(architectures=["LlamaForCausalLM"])
    ),
    "a type with other maths": refused(
        "granite9", "llama", config(model_type="granite9", logits_scaling=8.0)
    ),
    "a known type with other maths": alike(
        "llama", config(model_type="granite", logits_scaling=8.0)
    ),
    "a class that FSDP renamed": alike("qwen2", config(architectures=["FSDPQwen2ForCausalLM"])),
    "ministral, no architecture": alike("ministral", config(drop=["architectures"])),
    "gemma3, no architecture": alike("gemma3", config(drop=["architectures"])),
    "a reward model": refused(
        "SequenceClassification",
        "gemma2",
        config(architectures=["Gemma2ForSequenceClassification"]),
        saved.extra("score.weight", 1, 32),
    ),
    "bias keys of another family": alike("qwen2", config(attention_bias=True, mlp_bias=True)),
    "bias keys in phi3": alike("phi3", config(attention_bias=True, mlp_bias=True)),
    "a bias key in gemma2": alike("gemma2", config(mlp_bias=True)),
    "rope keys of both versions": alike("qwen3", config(rope_scaling=YARN, rope_theta=5e5)),
    "dynamic rope": refused(
        "dynamic", "llama", config(rope_scaling={"type": "dynamic", "factor": 2.0})
    ),
    "settings for each layer": refused(
        "per_layer_config", "mistral", config(per_layer_config={"1": {"sliding_window": 4}})
    ),
    "several stop ids": alike(
        "llama", config(eos_token_id=5), edit(GENERATION, eos_token_id=[3, 4])
    ),
    "stop ids in config.json": alike("llama", config(eos_token_id=[4, 5]), remove(GENERATION)),
    # The names of tensors.
    "llama's base class": alike("llama", saved.base_class("LlamaModel")),
    "qwen3's base class": alike("qwen3", saved.base_class("Qwen3Model")),
    "gemma3's base class": alike("gemma3_text", saved.base_class("Gemma3TextModel")),
    "gpt2's base class": alike("gpt2", saved.base_class("GPT2Model", "transformer.")),
    "tied, with no prefix": alike("llama", saved.base_class("LlamaForCausalLM")),
    "a prefix twice": alike("llama", saved.renamed(lambda name: f"model.{name}")),
    "gemma3 as it is in memory": alike(
        "gemma3",
        saved.renamed(
            lambda name: "model." + name.replace("language_model.model", "language_model")
        ),
    ),
    "untied, with no head": refused("lm_head", "llama", saved.without("lm_head.weight")),
    "a merged head, still called tied": alike("llama", config(tie_word_embeddings=True)),
    "a value head": alike("llama", saved.extra("v_head.summary.weight", 1, 32)),
    "torch.compile": refused("_orig_mod", "llama", saved.renamed(lambda name: f"_orig_mod.{name}")),
    "DDP": refused(r"module\.", "llama", saved.renamed(lambda name: f"module.{name}")),
    "a resized embedding": refused("embed_tokens.*shape", "llama", config(vocab_size=290)),
    # The files of weights, and their types.
    "a trainer's checkpoint": alike(
        "llama", write("optimizer.pt"), write("training_args.bin"), config(use_cache=False)
    ),
    "a trainer's output folder": refused("checkpoint-500", "llama", move("*", "checkpoint-500/{}")),
    "mergekit's one shard": alike("llama", saved.shards(1, mergekit_version="0.1.4")),
    "shards of an earlier save": alike("llama", saved.shards(2, keep_single=True)),
    "a stray file beside shards": alike(
        "mistral", saved.other_weights("consolidated.safetensors"), saved.shards(3)
    ),
    "shards without an index": refused("index", "llama", saved.shards(2), remove("*.index.json")),
    "weights that config.json names": alike(
        "llama",
        saved.other_weights("tuned.safetensors"),
        config(transformers_weights="tuned.safetensors"),
    ),
    "only a variant": refused("fp16", "llama", move("model.safetensors", "model.fp16.safetensors")),
    "pickled weights": refused("pickle", "llama", move("model.safetensors", "pytorch_model.bin")),
    "GGUF": refused("gguf", "llama", remove("*"), write("model-Q4_K_M.gguf")),
    "mlx": alike("llama", saved.tensors(dict, written_by="mlx")),
    "mlx, quantised": refused("quanti[sz]", "llama", config(quantization={"bits": 4})),
    "bitsandbytes": refused(
        "quanti[sz]", "llama", config(quantization_config={"quant_method": "bitsandbytes"})
    ),
    "mixed types and no metadata": alike(
        "llama",
        saved.tensors(
            lambda stored: {n: t.bfloat16() if t.ndim > 1 else t for n, t in stored.items()},
            written_by=None,
        ),
    ),
    # Adapters.
    "an adapter beside its base": refused("adapter.*merge", "llama", saved.adapter),
    "an adapter whose base is gone": refused(
        "base of the adapter", "llama", remove("*config.json", "model.safetensors"), saved.adapter
    ),
    "the same with a config": refused(
        "base of the adapter", "llama", remove("model.safetensors"), saved.adapter
    ),
    "an adapter that was not merged": refused("adapter|lora", "llama", saved.unmerged_adapter),
    "a merged adapter's leftover config": alike("llama", saved.adapter_config),
}


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    @cache
    def folder_of(model_type):
        folder = tmp_path_factory.mktemp("pristine")
        saved.save_model(folder, model_type)
        byte_level()(folder)
        return folder

    return folder_of


def trained_tokenizer(folder):
    """transformers' tokenizer, with the steps of tokenizer.json in place of its class's."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    path = folder / "tokenizer_config.json"
    if path.exists() and json.loads(path.read_text()).get("add_prefix_space") is False:
        return tokenizer  # every version of transformers obeys that, and so does llama.cpp
    stated = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for step in ("normalizer", "pre_tokenizer", "decoder"):
        setattr(tokenizer.backend_tokenizer, step, getattr(stated, step))
    return tokenizer


def assert_same_text(ours, theirs):
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        for skip in (False, True):
            assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)
    for tools in (None, TOOLS, []):
        options = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
        expected = theirs.apply_chat_template(TALK, **options)
        assert ours.apply_chat_template(TALK, **options) == expected, f"{tools=}"


def assert_same_logprobs(engine, model):
    (out,) = run(engine, TEXTS[0], greedy(1, prompt_logprobs=saved.VOCAB_SIZE))
    ours = [[row[i].logprob for i in range(saved.VOCAB_SIZE)] for row in out.prompt_logprobs[1:]]
    with torch.inference_mode():
        theirs = model(torch.tensor([out.prompt_token_ids])).logits[0, :-1].log_softmax(-1)
    torch.testing.assert_close(torch.tensor(ours), theirs, atol=1e-3, rtol=0)


def assert_same_stops(engine, model, tokenizer):
    """The tokenizer's EOS stops us too, as it does vLLM."""
    stated = model.generation_config.eos_token_id
    expected = {*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id}
    tried = range(len(saved.SPECIAL))
    forcing = [greedy(1, ignore_eos=False, allowed_token_ids=[token]) for token in tried]
    outputs = run(engine, [[7]] * len(tried), forcing)
    stopped = {out.token_ids[0] for out in outputs if out.finish_reason == "stop"}
    assert stopped == expected.intersection(tried)


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS)
def test_a_saved_folder_loads_as_in_transformers_or_is_refused_by_cause(
    make_engine, pristine, tmp_path, name
):
    model_type, steps, cause = FOLDERS[name]
    folder = shutil.copytree(pristine(model_type), tmp_path / "saved")
    for step in steps:
        step(folder)
    options = {"backend": "reference", "dtype": "float32", "max_model_len": 128, "num_blocks": 128}

    if cause:
        with pytest.raises((ValueError, OSError)) as refusal:
            run(make_engine(folder, **options), "Hi", greedy(1))
        message = str(refusal.value).replace(str(folder), "")  # a path is no explanation
        assert re.search(cause, message, re.IGNORECASE | re.DOTALL), message
        return

    with make_engine(folder, **options) as engine:
        # transformers ignores a leftover config only where peft is not installed.
        (folder / "adapter_config.json").unlink(missing_ok=True)
        tokenizer = trained_tokenizer(folder)
        model, loading = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not loading["missing_keys"], "transformers made up weights, so it is no oracle here"
        assert_same_text(engine.get_tokenizer(), tokenizer)
        assert_same_logprobs(engine, model)
        assert_same_stops(engine, model, tokenizer)
