"""Which policies go with which others, models, options and prompts. Each refusal has a way out."""

from bisect import bisect_right
from collections.abc import Iterator

from nanoserve.cache.layout import Limits
from nanoserve.config import EngineConfig
from nanoserve.models.config import ModelConfig
from nanoserve.policies import Policy, Quest, SnapKV, StreamingLLM
from nanoserve.policies.runtime.policy_set import PolicySet, name_of
from nanoserve.policies.runtime.schedule import PolicySchedule
from nanoserve.sampling_params import SamplingParams
from nanoserve.support.log import logger

_NO_WINDOWS = "use disable_sliding_window=True"


def check_policy(
    policies: PolicySet,
    config: EngineConfig,
    model: ModelConfig,
    block_size: int,
    packed_per_block: int,
) -> None:
    """Before any weight is loaded."""
    for conflict in (
        *_pairs(policies),
        *_models(policies, model),
        *_sizes(policies, config, block_size, packed_per_block),
    ):
        raise ValueError(f"kv_policy: {conflict}")
    quest, evictor = policies.decode, policies.evictor
    if isinstance(quest, Quest) and isinstance(evictor, SnapKV) and quest.budget >= evictor.budget:
        logger.warning(f"quest's budget covers all that {name_of(evictor)} keeps of a prompt.")


def _pairs(s: PolicySet) -> Iterator[str]:
    for other in filter(None, (s.blend, s.shape, s.prefill, s.packer, s.decode)):
        if s.rolling:
            yield (
                f"rolling streamingllm frees the blocks that {name_of(other)} would work on; "
                "use streamingllm:rolling=false"
            )
    if s.rolling and type(s.rolling).score is not StreamingLLM.score:
        yield f"rolling is a plain window, and would never call {name_of(s.rolling)}.score()"
    if s.blend and (sparse := s.shape or s.prefill):
        yield f"blend and {name_of(sparse)} are two ways to compute the same prompt; choose one"
    if s.packer and isinstance(s.decode, Quest) and s.packer.group % s.decode.page:
        yield f"quest's page={s.decode.page} must divide kivi's group={s.packer.group}"


def _models(s: PolicySet, model: ModelConfig) -> Iterator[str]:
    windows, first = [spec.window for spec in model.layers], model.layers[0]
    if all(windows):
        yield f"it acts on layers with full attention, and this model has none; {_NO_WINDOWS}"
    for reader in filter(None, (s.prefill, s.decode)):
        if reader.dense_layers >= (full := windows.count(None)) > 0:
            logger.warning(
                f"{name_of(reader)} does nothing: dense_layers covers all {full} layers."
            )
    if s.blend and any(windows):
        yield f"blend needs documents whole, and this model's windows free them; {_NO_WINDOWS}"
    if s.blend and not first.alibi_slopes and not len(model.ropes[0].frequencies):
        yield "blend cannot move KV that has learned positions in it; use a model with RoPE"
    if first.alibi_slopes and (other := s.prefill or s.evictor or s.decode):
        yield (
            f"{name_of(other)} moves keys together, which would change this model's ALiBi; "
            "use a_shape, tri_shape, rolling streamingllm, kivi or blend"
        )
    if s.packer and first.head_size % s.packer.group:
        yield f"kivi's group={s.packer.group} must divide the model's head size, {first.head_size}"


def _sizes(
    s: PolicySet, config: EngineConfig, block_size: int, packed_per_block: int
) -> Iterator[str]:
    if (config.max_num_batched_tokens or s.least_budget) < s.least_budget:
        yield (
            f"it computes up to {s.least_budget} tokens together, so max_num_batched_tokens must "
            f"be at least that, not {config.max_num_batched_tokens}"
        )
    if s.span > 1 and s.span % block_size:
        yield f"span={s.span} must be a multiple of block_size={block_size}"
    if isinstance(s.decode, Quest) and block_size % s.decode.page:
        yield f"block_size={block_size} must be a multiple of quest's page={s.decode.page}"
    if s.packer and block_size % s.packer.group:
        yield f"block_size={block_size} must be a multiple of kivi's group={s.packer.group}"
    if s.packer and packed_per_block <= block_size:
        yield (
            "with these types and sizes kivi fits no more tokens in a block; "
            "use bits=2, a wider kv_cache_dtype or a larger block_size"
        )


def _chooses_by_kv_head(policy: Policy) -> bool:
    """A subclass that chooses in its own way does not inherit its parent's word for it."""
    for kind in type(policy).__mro__:
        if {"by_kv_head", "select", "score"} & vars(kind).keys():
            return bool(vars(kind).get("by_kv_head"))
    return False


def check_sharding(s: PolicySet, *, copied: bool) -> None:
    """`copied` says that there are fewer KV heads than ranks."""
    for policy in filter(None, (s.blend, s.prefill, s.evictor, s.decode)):
        if not _chooses_by_kv_head(policy):
            raise ValueError(
                f"kv_policy: {name_of(policy)} may choose by all heads, and a rank has only some; "
                "use tensor_parallel_size=1, or a policy whose by_kv_head is True"
            )
        if copied:
            raise ValueError(
                f"kv_policy: {name_of(policy)} needs all the heads of a KV head on one rank; "
                "lower tensor_parallel_size to the number of KV heads"
            )


def check_prompt(
    schedule: PolicySchedule, limits: Limits, length: int, params: SamplingParams
) -> int:
    """Returns the length that the request can reach alone in the pool."""
    scored = params.prompt_logprobs is not None
    if scored and schedule.blended:
        raise ValueError("blend skips positions, so it has no prompt_logprobs; join the chunks")
    if scored and schedule.span > 1:
        raise ValueError("the kv_policy looks ahead in the prompt, so it has no prompt_logprobs")
    lengths = range(length, limits.max_model_len + 1)
    longest = length - 1 + bisect_right(lengths, limits.num_blocks, key=schedule.blocks_to_run)
    if length + (params.max_tokens != 0) > longest:
        raise ValueError(
            f"its {length} tokens and the copies that the kv_policy makes do not fit the "
            "KV pool; shorten it, or raise num_blocks or kv_cache_memory_bytes"
        )
    return longest
