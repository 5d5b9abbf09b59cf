"""Tiny random models that embed or rerank, with the files of sentence-transformers."""

import json
import string

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests import checkpoints
from tests.checkpoints import edit_json

LENGTH = 64  # the most tokens that these encoders read
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]  # RoBERTa's order
LETTERS = string.ascii_letters + string.digits + string.punctuation
VOCABULARY = [*SPECIAL, *LETTERS, *(f"##{letter}" for letter in LETTERS)]  # a token a letter
TEXTS = ["a", "Hello, world!", "the quick brown fox jumps over the lazy dog", "x" * 60, "é 1 + 1"]
RERANKING_TEMPLATE = (
    "{{ bos_token }}Q: {{ (messages | selectattr('role', 'eq', 'query') | first).content }}<end>"
    "D: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}<end>A:"
)


def save_encoder(folder, family="bert", labels=None, **settings):
    """With `labels`, it is a cross-encoder. Otherwise call `save_modules` too."""
    is_bert = family == "bert"
    shape = {"hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 3}
    shape |= {"vocab_size": len(VOCABULARY), "num_hidden_layers": 2, "pad_token_id": 1}
    shape |= {"max_position_embeddings": LENGTH if is_bert else LENGTH + 2}
    shape |= {"type_vocab_size": 2 if is_bert else 1, "num_labels": labels or 2}
    config = transformers.AutoConfig.for_model(family, **shape | settings)
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    torch.manual_seed(0)
    checkpoints.randomize(kind.from_config(config)).save_pretrained(folder)

    tokenizer = Tokenizer(
        models.WordPiece({piece: i for i, piece in enumerate(VOCABULARY)}, unk_token="[UNK]")
    )
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(SPECIAL)
    ends = ("[SEP]", 2), ("[CLS]", 0)
    tokenizer.post_processor = (
        processors.BertProcessing(*ends) if is_bert else processors.RobertaProcessing(*ends)
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        model_max_length=LENGTH,
        model_input_names=["input_ids", "attention_mask", *(["token_type_ids"] * is_bert)],
        **{f"{token[1:-1].lower()}_token": token for token in SPECIAL},
    )
    return folder


def save_modules(folder, flags=("mean_tokens",), normalize=True, prompts=None, **pooling):
    """In the format that most published checkpoints have."""
    names = ["Transformer", "Pooling", *(["Normalize"] * normalize)]
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}" if i else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    hidden = json.loads((folder / "config.json").read_text())["hidden_size"]
    modes = {f"pooling_mode_{flag}": flag in flags for flag in ("mean_tokens", *flags)}
    path = folder / "1_Pooling" / "config.json"
    path.write_text(json.dumps({"word_embedding_dimension": hidden} | modes | pooling))
    edit_json(folder / "config_sentence_transformers.json", prompts=prompts or {})
    return folder


def save_embedder(folder, family="bert"):
    return save_modules(save_encoder(folder, family))


def save_decoder(folder, family="qwen3"):
    checkpoints.save(folder, family, vocab_size=259, head_dim=16)
    checkpoints.save_byte_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", pad_token="</s>")
    return folder


def save_embedding_decoder(folder):
    """As Qwen3-Embedding: it pools its last token, and has a prompt for queries."""
    prompts = {"query": "Find the passage. Query:", "document": ""}
    return save_modules(save_decoder(folder), ["lasttoken"], prompts=prompts)
