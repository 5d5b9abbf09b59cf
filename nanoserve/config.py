"""The engine's options."""

import os
from dataclasses import dataclass, field, fields
from inspect import Parameter, Signature, signature
from typing import Any

from nanoserve.sampling_params import SamplingParams
from nanoserve.support import checks
from nanoserve.support.vllm_keywords import translate

DTYPES = ("auto", "float32", "float16", "bfloat16")
ROUNDINGS = ("int8", "int4")
# A checkpoint states these itself. As in vLLM, `quantization` may repeat what it states.
STORED_QUANTIZATIONS = (
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "compressed-tensors",
    "mxfp4",
    "fp8",
    "gguf",
)
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")
MAX_DRAFTS = 64
_PATHS = ("download_dir", "tokenizer", "kv_cache_dir")
_DTYPE_ALIASES = {"float": "float32", "half": "float16", "fp8_e4m3": "fp8", "float8_e4m3fn": "fp8"}


def _option(default: Any, kind: type, meaning: str) -> Any:
    return field(default=default, metadata={"type": kind, "help": meaning})


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The keywords of `Engine`, which are also the flags of the command line."""

    device: str = _option("auto", str, "auto, cpu, cuda or cuda:N")
    backend: str = _option("auto", str, "auto, cpu, triton, flash, flashinfer or reference")
    dtype: str = _option("auto", str, "the weights' type; auto keeps them as stored")
    compute_dtype: str = _option("auto", str, "float32, or auto: 16-bit integers on a CPU")
    kv_cache_dtype: str = _option("auto", str, "the cache's type, or fp8; auto has 16 bits")
    block_size: int | None = _option(None, int, "tokens in a block: 4, 8, 16 (usual) up to 256")
    num_blocks: int | None = _option(None, int, "the pool's size, in units of block_size tokens")
    kv_cache_memory_bytes: int | None = _option(None, int, "the pool's size in bytes")
    gpu_memory_utilization: float | None = _option(None, float, "share of the GPU to use; 0.9")
    max_model_len: int | None = _option(None, int, "most tokens in a request, output included")
    max_num_batched_tokens: int | None = _option(None, int, "most tokens in a step")
    max_num_seqs: int = _option(256, int, "most requests in a step")
    scheduling_policy: str = _option("fcfs", str, "fcfs: in order of arrival; or priority")
    enable_prefix_caching: bool = _option(True, bool, "reuse the KV of prefixes seen before")
    prefix_cache_eviction: Any = _option("lru", str, "lru, fifo or lfu")
    kv_offloading_size: float | None = _option(None, float, "GiB of host memory for evicted KV")
    kv_cache_dir: str | None = _option(None, str, "a folder that keeps KV across restarts")
    kv_cache_dir_size: float | None = _option(None, float, "that folder's cap in GiB; 10")
    batch_invariant: bool = _option(False, bool, "the same bits in any batch on a GPU, as on a CPU")
    enforce_eager: bool = _option(False, bool, "do without CUDA graphs")
    async_scheduling: bool | None = _option(None, bool, "overlap steps; the default on a GPU")
    disable_sliding_window: bool = _option(
        False, bool, "use full attention, and cap max_model_len at the window"
    )
    speculative_model: Any = _option(
        "auto", str, "auto, none, self, ngram, or a small model of the same family"
    )
    num_speculative_tokens: int | None = _option(None, int, "drafts per request; or adaptive")
    kv_policy: Any = _option(
        None, str, "a lossy method for long contexts, such as snapkv:budget=512"
    )
    quantization: str | None = _option(None, str, "int8 or int4: round the weights as they load")
    enable_lora: bool = _option(False, bool, "let requests bring LoRA adapters")
    max_loras: int = _option(4, int, "most adapters in a step")
    max_lora_rank: int = _option(16, int, "the highest rank that an adapter may have")
    tensor_parallel_size: int = _option(1, int, "GPUs or processes that share the model")
    load_format: str = _option("auto", str, "auto, safetensors, gguf, or dummy for random weights")
    use_tqdm_on_load: bool = _option(True, bool, "show a progress bar while the weights load")
    generation_config: str = _option("auto", str, "vllm ignores the model's own, but for EOS ids")
    seed: int | None = _option(None, int, "seeds requests that have no seed; by default a new one")
    revision: str | None = _option(None, str, "the branch, tag or commit on the hub")
    download_dir: str | None = _option(None, str, "a folder to keep hub downloads in")
    tokenizer: str | None = _option(None, str, "another hub id or folder, for the tokenizer")
    tokenizer_revision: str | None = _option(None, str, "like revision, for the tokenizer alone")
    skip_tokenizer_init: bool = _option(False, bool, "load no tokenizer, and take only token ids")
    parse_special_tokens: bool = _option(
        False, bool, "let user messages and tools' results spell control tokens"
    )
    tool_call_parser: str | None = _option(None, str, "the format of tool calls, if not recognised")
    reasoning_parser: str | None = _option(None, str, "the same for reasoning; none keeps it whole")
    max_logprobs: int | None = _option(None, int, "most logprobs that a request may ask for")
    logprobs_mode: str = _option("raw_logprobs", str, "raw_ or processed_, logprobs or logits")
    num_threads: int | None = _option(None, int, "CPU threads; by default the usable cores")
    trust_remote_code: bool = _option(False, bool, "never used: no checkpoint's code is run")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "EngineConfig":
        keywords = translate(keywords)
        options = {option.name: option for option in fields(cls)}
        if misplaced := (keywords.keys() - options) & {f.name for f in fields(SamplingParams)}:
            raise TypeError(f"{min(misplaced)} is no Engine keyword; give it in SamplingParams")
        checks.known_names("Engine keyword", keywords, options)
        values = {}
        for name, value in keywords.items():
            kind = options[name].metadata["type"]
            if value is None:  # the default
                continue
            if kind is int:
                value = checks.integer(name, value, -(2**63) if name == "seed" else 1)
            elif kind is float:
                is_share = name == "gpu_memory_utilization"
                value = checks.number(name, value, *((0.001, 1) if is_share else (0,)))
            elif kind is bool:
                checks.flag(name, value)
            elif name.endswith("dtype"):
                value = str(value).removeprefix("torch.")
                choices = {"dtype": DTYPES, "compute_dtype": DTYPES[:2]}.get(name, (*DTYPES, "fp8"))
                value = checks.one_of(name, _DTYPE_ALIASES.get(value, value), choices)
            elif name == "device" or (name in _PATHS and isinstance(value, os.PathLike)):
                value = str(value)  # it may be a torch.device
            elif options[name].type is not Any:  # those may be objects, which their modules check
                checks.text(name, value)
            values[name] = value
        return cls(**values)

    def __post_init__(self) -> None:
        checks.one_of("load_format", self.load_format, ("auto", "safetensors", "gguf", "dummy"))
        checks.one_of("generation_config", self.generation_config, ("auto", "vllm"))
        checks.one_of("logprobs_mode", self.logprobs_mode, LOGPROBS_MODES)
        checks.one_of("scheduling_policy", self.scheduling_policy, ("fcfs", "priority"))
        checks.integer("max_loras", self.max_loras, 1, 256)
        checks.integer("max_lora_rank", self.max_lora_rank, 1, 1024)
        if self.quantization is not None:
            checks.one_of("quantization", self.quantization, (*ROUNDINGS, *STORED_QUANTIZATIONS))
        if self.block_size not in (None, 4, 8, 16, 32, 64, 128, 256):
            raise ValueError(f"block_size must be a power of two, 4 to 256, not {self.block_size}")
        if self.num_blocks and self.kv_cache_memory_bytes:
            raise ValueError("num_blocks and kv_cache_memory_bytes both size the pool; give one")
        if self.kv_cache_dir == "":
            raise ValueError("kv_cache_dir is empty; name a folder, or leave it out")
        if self.kv_cache_dir_size is not None and self.kv_cache_dir is None:
            raise ValueError("kv_cache_dir_size needs a kv_cache_dir")
        if self.kv_cache_dir and not self.enable_prefix_caching:
            raise ValueError("kv_cache_dir stores the prefix cache; use enable_prefix_caching=True")
        checks.integer("num_speculative_tokens", self.num_speculative_tokens or 1, 1, MAX_DRAFTS)
        if self.num_speculative_tokens and self.speculative_model in ("auto", "none"):
            raise ValueError(
                "num_speculative_tokens needs a speculative_model, such as 'ngram' or 'self'"
            )

    @property
    def integer_arithmetic(self) -> bool:
        """Whether a back end may round activations. Any option that asks for float32 forbids it."""
        return "float32" not in (self.compute_dtype, self.dtype, self.kv_cache_dtype)


def engine_signature() -> Signature:
    """`Engine`'s, with the options spelt out for help() and notebooks."""
    model = Parameter("model", Parameter.POSITIONAL_OR_KEYWORD)
    return Signature([model, *signature(EngineConfig).parameters.values()])
