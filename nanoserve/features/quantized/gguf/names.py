"""What a GGUF file calls each tensor that a family asks for."""

import re

_PROJECTIONS = ("gate", "up", "down")
# For each of GGUF's names, those that the families use.
_NAMES = {
    "token_embd": ["embed_tokens", "wte", "word_embeddings"],
    "token_embd_norm": ["word_embeddings_layernorm"],
    "position_embd": ["wpe"],
    "output_norm": ["norm", "ln_f"],
    "output": ["lm_head"],
    "attn_norm": ["input_layernorm", "ln_1"],
    **{f"attn_{part}": [f"self_attn.{part}_proj"] for part in "qkv"},
    **{f"attn_{part}_norm": [f"self_attn.{part}_norm"] for part in "qk"},
    "attn_qkv": [
        *("self_attn.qkv_proj", "attn.c_attn", "self_attention.query_key_value"),
        "linear_attn.in_proj_qkv",
    ],
    "attn_output": ["self_attn.o_proj", "attn.c_proj", "self_attention.dense"],
    "ffn_norm": ["post_attention_layernorm", "pre_feedforward_layernorm", "ln_2"],
    "ffn_gate": ["mlp.gate_proj"],
    "ffn_up": ["mlp.up_proj", "mlp.gate_up_proj", "mlp.c_fc", "mlp.dense_h_to_4h"],
    "ffn_down": ["mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h"],
    "post_ffw_norm": ["post_feedforward_layernorm"],
    # Experts
    "ffn_gate_inp": ["mlp.gate", "mlp.router", "router.proj"],
    "ffn_gate_inp_shexp": ["mlp.shared_expert_gate"],
    **{f"ffn_{part}_exps": [f"experts.{part}_proj"] for part in _PROJECTIONS},
    **{f"ffn_{part}_shexp": [f"mlp.shared_expert.{part}_proj"] for part in _PROJECTIONS},
    # Qwen3.5's recurrent layers
    "attn_gate": ["linear_attn.in_proj_z"],
    "ssm_alpha": ["linear_attn.in_proj_a"],
    "ssm_beta": ["linear_attn.in_proj_b"],
    "ssm_conv1d": ["linear_attn.conv1d"],
    "ssm_norm": ["linear_attn.norm"],
    "ssm_out": ["linear_attn.out_proj"],
    # Gemma 4
    "pre_ffw_norm_2": ["pre_feedforward_layernorm_2"],
    **{f"post_ffw_norm_{n}": [f"post_feedforward_layernorm_{n}"] for n in (1, 2)},
    "per_layer_token_embd": ["embed_tokens_per_layer"],
    "per_layer_model_proj": ["per_layer_model_projection"],
    "per_layer_proj_norm": ["per_layer_projection_norm"],
    "inp_gate": ["per_layer_input_gate"],
    "proj": ["per_layer_projection"],
    "post_norm": ["post_per_layer_input_norm"],
}
_STORED_AS = {name: stored for stored, names in _NAMES.items() for name in names}
# Those that are neither a weight nor a bias in transformers.
_WHOLE_NAMES = {
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}
_KEEP_POST_ATTENTION = ("gemma", "gpt-oss", "olmo2", "qwen35")  # the others call it ffn_norm
_LAYER = re.compile(r"(?:model\.)?(?:(?:layers|h)\.(\d+)\.)?")
_EXPERT = re.compile(r"(?:mlp\.)?experts\.(\d+)\.")

# A file may hold either a pair, or one tensor with the rows of the first and then of the second.
MERGED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def stored_as(name: str, architecture: str) -> tuple[str, int | None]:
    """Its name in the file; and which expert's it is, since one tensor holds those of all."""
    start = _LAYER.match(name)
    assert start
    layer = "" if start[1] is None else f"blk.{start[1]}."
    rest = name[start.end() :]
    if rest in _WHOLE_NAMES:
        return layer + _WHOLE_NAMES[rest], None
    expert = _EXPERT.match(rest)
    part, _, kind = _EXPERT.sub("experts.", rest).rpartition(".")
    if part == "post_attention_layernorm" and architecture.startswith(_KEEP_POST_ATTENTION):
        part = "post_attention_norm"
    return f"{layer}{_STORED_AS.get(part, part)}.{kind}", int(expert[1]) if expert else None
