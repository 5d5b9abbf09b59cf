"""Reads a model's tokenizer and chat template from its files."""

from nanoserve.loading.files import ModelFiles
from nanoserve.text.tokenizer import Tokenizer


def load_tokenizer(files: ModelFiles) -> Tokenizer | None:
    definition = files.text("tokenizer.json")
    if definition is None:
        return None
    config = files.json("tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # older checkpoints name special tokens apart
        config |= files.json("special_tokens_map.json")
    template = files.text("chat_template.jinja")
    try:
        tokenizer = Tokenizer(definition, config, template)
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(
            f"tokenizer.json or tokenizer_config.json of {files.name} is damaged: {error}"
        ) from error
    eos = files.json("config.json").get("eos_token_id")
    if tokenizer.eos_token is None and isinstance(eos, int) and eos >= 0:  # as in GPT-2's files
        tokenizer.eos_token_id = eos
    return tokenizer
