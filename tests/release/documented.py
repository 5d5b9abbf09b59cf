"""Which parts of the recorded commit's surface its user docs show. Only those are recorded.

The docs make public every name that the five modules export. They show only some of the members
and arguments, and the rest are free to change.
"""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]

_CALLS = """generate chat stream get_tokenizer get_default_sampling_params max_model_len stats close
    reset_prefix_cache update_weights sleep wake_up is_sleeping"""
_ENGINE = f"{_CALLS} __enter__ __exit__ add_request abort_request has_unfinished_requests step"
_EVICTOR = "keep score observed per_layer by_kv_head"
_READER = "select page dense_layers by_kv_head"

# The members that are shown, by the last part of their owner's name.
MEMBERS = {
    # docs/api.md, fine-tunes.md, speculation.md and structured-output.md
    "Engine": f"{_ENGINE} snapshot",
    "LLM": f"{_ENGINE} snapshot",
    "AsyncEngine": f"{_CALLS} __aenter__ __aexit__",
    "SamplingParams": """temperature top_k min_p top_p repetition_penalty presence_penalty
        frequency_penalty logit_bias allowed_token_ids seed n max_tokens min_tokens stop
        stop_token_ids include_stop_str_in_output bad_words truncate_prompt_tokens
        structured_outputs detokenize ignore_eos skip_special_tokens logprobs prompt_logprobs
        clone""",
    "RequestOutput": """request_id finished prompt prompt_token_ids prompt_logprobs
        num_cached_tokens metrics outputs text content token_ids logprobs finish_reason
        __getitem__""",
    "CompletionOutput": """index text token_ids logprobs cumulative_logprob finish_reason
        stop_reason content reasoning tool_calls message""",
    "Logprob": "logprob rank decoded_token",
    "ToolCall": "id name arguments",
    "metrics": "time_to_first_token total_time preemptions kv_bytes_peak kv_bytes_final",
    "stats": """steps prompt_tokens cached_tokens generated_tokens preemptions draft_tokens
        accepted_tokens forced_tokens adapter_loads failed_requests host_hit_tokens
        disk_hit_tokens kv_bytes_used host_bytes_used""",
    "tokenizer": """__call__ __len__ encode tokenize decode batch_decode convert_tokens_to_ids
        convert_ids_to_tokens get_vocab vocab_size model_max_length apply_chat_template
        chat_template all_special_ids all_special_tokens bos_token bos_token_id eos_token
        eos_token_id pad_token pad_token_id unk_token unk_token_id""",
    "EvictionOrder": "add remove evict",
    "CachedBlock": "id hits depth",
    "Proposer": "propose forget",
    "DraftRequest": "request_id token_ids prompt_length max_drafts",
    # docs/api.md and debugging.md
    "StepReport": "number token_budget purposes plan events deltas finished _repr_html_",
    "plan": "num_tokens chunks",
    "chunk": "request_id start size",
    "event": "kind request_id reason blocks",
    "delta": "request_id index text token_ids logprobs finish_reason stop_reason",
    "snapshot": "waiting running blocks num_blocks block_size block_bytes windows block_counts",
    "snapshot request": "id token_ids prompt_length computed preemptions tables",
    "snapshot block": "id status refs hits cached token_ids",
    "Recorder": "__enter__ __exit__ _repr_html_ save",
    "Scheduler": "schedule",
    # docs/models.md. It tells a family to read its settings, to replace the config's sizes, scales,
    # caps and activation, and to return these records, which takes their fields' names.
    "Llama": "architectures defaults read_config windows rename norm outer attention mlp",
    "family": "config",
    "Settings": "size number",
    "ModelConfig": "vocab_size hidden_size mlp_size layers activation embedding_scale logit_cap",
    "family layer": "heads kv_heads head_size scale soft_cap",
    "Weights": "tensor affine",
    "Affine": "weight bias",
    "Norm": "weight eps bias",
    "OuterWeights": "embedding norm head",
    "AttentionWeights": "norm qkv qk_norms out post_norm",
    "MlpWeights": "norm gate up down post_norm",
    # docs/kv-policies.md
    "PrefillReader": f"{_READER} span tile",
    "DecodeReader": _READER,
    "PageReader": "summarize score budget page vectors dense_layers by_kv_head",
    "Evictor": _EVICTOR,
    "DecodeEvictor": f"{_EVICTOR} interval",
    "Observer": "observe after_eviction span observes_prompt",
    "View": """layer queries first_slot first_position length slots scale keys values attention
        summaries state kept""",
    "Page": "keys values",
    "LayerSize": "layer layers tokens",
}
# Only the engine makes these, so users see no constructor.
MADE_BY_THE_ENGINE = """CachedBlock CompletionOutput DraftRequest LayerSize Llama Logprob
    ModelConfig Page RequestOutput Settings StepReport ToolCall View Weights"""
# A family builds these, from the fields above.
BUILT_FROM_MEMBERS = "Affine Norm OuterWeights AttentionWeights MlpWeights"
HIDDEN_ARGUMENTS = {"StructuredOutputsParams": "disable_any_whitespace"}
# The docs give these their arguments only by position.
BY_POSITION = "update_weights register_family"


def shown(part, surface, engine_options):
    """The entries of one part of the surface that the docs show, as far as they show them."""
    if part in ("command", "bench"):
        return _shown_flags(surface, engine_options)
    entries = {}
    for title, description in surface.items():
        owner, _, name = title.rpartition(".")
        is_exported = owner == part
        if is_exported or name in MEMBERS.get(owner.rpartition(".")[2], "").split():
            entries[title] = _shown_arguments(name, description)
    return entries


def _shown_arguments(name, description):
    if name in MADE_BY_THE_ENGINE.split() or name == "schedule":  # a place for a breakpoint
        return None
    if name in BUILT_FROM_MEMBERS.split():
        return [argument for argument in description if argument[0] in MEMBERS[name].split()]
    if name in HIDDEN_ARGUMENTS:
        return [argument for argument in description if argument[0] != HIDDEN_ARGUMENTS[name]]
    if name in BY_POSITION.split():
        return [[argument[0], "positional_only", *argument[2:]] for argument in description]
    return description


def _shown_flags(surface, engine_options):
    """Those that a page spells, and those of the engine, since every option is a flag."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    words = set(re.findall(r"[\w.-]*\w", " ".join(page.read_text("utf-8") for page in pages)))
    for option in engine_options:
        words |= {f"--{option}".replace("_", "-"), f"--no-{option}".replace("_", "-")}
    return {
        title: description
        for title, description in surface.items()
        if " -" not in title or set(title[title.index(" -") :].split()) <= words
    }
