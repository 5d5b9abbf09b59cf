"""KV policies' rows in the table of what combines, and the prompts that they refuse."""

from bisect import bisect_right
from collections.abc import Iterator
from logging import WARNING

from nanoserve.cache.layout import Limits
from nanoserve.features.kv_policies.policy_set import PolicySet, name_of
from nanoserve.features.kv_policies.schedule import PolicySchedule
from nanoserve.loading.resolved import Resolved, Rule
from nanoserve.policies import (
    DecodeEvictor,
    MInference,
    Observer,
    PageReader,
    Policy,
    Quest,
    SnapKV,
    StreamingLLM,
)
from nanoserve.sampling_params import SamplingParams

_NO_WINDOWS = "use disable_sliding_window=True"


def policy_rules(policies: PolicySet, resolved: Resolved) -> list[Rule]:
    rules = (
        *_with_ranks(policies, resolved),
        *_with_each_other(policies),
        *_with_model(policies, resolved),
        *_with_sizes(policies, resolved),
    )
    rules += (*_with_tiers(policies, resolved), _with_invariance(policies, resolved))
    return [
        rule._replace(message=f"kv_policy: {rule.message}") if rule.level > WARNING else rule
        for rule in rules
    ]


def _with_invariance(policies: PolicySet, resolved: Resolved) -> Rule:
    return Rule(
        resolved.config.batch_invariant and resolved.backend.name != "cpu" and not policies.rolling,
        "on a GPU, policies use PyTorch's own kernels, which batch_invariant=True cannot govern; "
        "leave one of them out, or use rolling streamingllm",
    )


def _with_each_other(policies: PolicySet) -> Iterator[Rule]:
    for other in filter(
        None, (policies.blend, policies.shape, policies.prefill, policies.packer, policies.decode)
    ):
        yield Rule(
            policies.rolling,
            f"rolling streamingllm frees the blocks that {name_of(other)} would work on; "
            "use streamingllm:rolling=false",
        )
    if policies.rolling:
        yield Rule(
            type(policies.rolling).score is not StreamingLLM.score,
            f"rolling is a plain window, and would never call {name_of(policies.rolling)}.score()",
        )
    if sparse := policies.shape or policies.prefill:
        yield Rule(
            policies.blend,
            f"blend and {name_of(sparse)} are two ways to compute the same prompt; choose one",
        )
    for observer in policies.prompt_observers:
        yield Rule(
            policies.blend,
            f"{name_of(observer)} must see every query of the prompt, and blend skips most of them",
        )
    yield Rule(
        policies.packer and (policies.retriever or isinstance(policies.evictor, DecodeEvictor)),
        f"{name_of(policies.evictor)} does not work on packed KV; "
        "leave kivi out, or use an fp8 cache",
    )
    if policies.summary_page and policies.packer:
        yield Rule(
            policies.packer.group % policies.summary_page,
            f"{name_of(policies.decode)}'s page={policies.summary_page} "
            f"must divide kivi's group={policies.packer.group}",
        )
    if isinstance(policies.decode, Quest) and isinstance(policies.evictor, SnapKV):
        yield Rule(
            policies.decode.budget >= policies.evictor.budget,
            f"quest's budget covers all that {name_of(policies.evictor)} keeps of a prompt.",
            WARNING,
        )


def _with_model(policies: PolicySet, resolved: Resolved) -> Iterator[Rule]:
    windows = [spec.window for spec in resolved.model.layers]
    first = resolved.model.layers[0]
    yield Rule(
        resolved.model.attention_extras,
        f"policies need ordinary attention, and this model has {resolved.model.attention_extras}; "
        "leave kv_policy out",
    )
    yield Rule(
        all(windows),
        f"it acts on layers with full attention, and this model has none; {_NO_WINDOWS}",
    )
    yield Rule(
        policies.blend and (resolved.config.enable_lora or resolved.checkpoint.adapter),
        "blend recomputes tokens outside the step's batch, where they have no adapter; "
        "leave blend or enable_lora out",
    )
    yield Rule(
        policies.blend and any(windows),
        f"blend needs documents whole, and this model's windows free them; {_NO_WINDOWS}",
    )
    yield Rule(
        policies.blend and not first.alibi_slopes and not len(resolved.model.ropes[0].frequencies),
        "blend cannot move KV that has learned positions in it; use a model with RoPE",
    )
    if other := policies.prefill or policies.evictor or policies.decode:
        yield Rule(
            first.alibi_slopes,
            f"{name_of(other)} moves keys together, which would change this model's ALiBi; "
            "use a_shape, tri_shape, rolling streamingllm, kivi or blend",
        )
    if policies.packer:
        yield Rule(
            first.head_size % policies.packer.group,
            f"kivi's group={policies.packer.group} must divide the model's head size, "
            f"{first.head_size}",
        )
    full = windows.count(None)
    for reader in filter(None, (policies.prefill, policies.decode)):
        yield Rule(
            reader.dense_layers >= full,
            f"{name_of(reader)} does nothing: dense_layers covers all {full} layers.",
            WARNING,
        )


def _with_sizes(policies: PolicySet, resolved: Resolved) -> Iterator[Rule]:
    size = resolved.layout.block_size
    yield Rule(
        resolved.token_budget < policies.least_budget,
        f"it computes up to {policies.least_budget} tokens together, so max_num_batched_tokens "
        f"must be at least that, not {resolved.token_budget}",
    )
    yield Rule(
        policies.prefill_span > 1 and policies.prefill_span % size,
        f"span={policies.prefill_span} must be a multiple of block_size={size}",
    )
    yield Rule(
        policies.summary_page and size % policies.summary_page,
        f"block_size={size} must be a whole number of pages: "
        f"a multiple of {name_of(policies.decode)}'s page={policies.summary_page}",
    )
    if policies.packer:
        yield Rule(
            size % policies.packer.group,
            f"block_size={size} must be a multiple of kivi's group={policies.packer.group}",
        )
        yield Rule(
            policies.packed_per_block(resolved) <= size,
            "with these types and sizes kivi fits no more tokens in a block; "
            "use bits=2, a wider kv_cache_dtype or a larger block_size",
        )


def _with_tiers(policies: PolicySet, resolved: Resolved) -> Iterator[Rule]:
    for observer in policies.prompt_observers:
        yield Rule(
            resolved.config.kv_cache_dir,
            f"kv_cache_dir stores no prompt that {name_of(observer)} acts on.",
            WARNING,
        )
    yield Rule(
        resolved.config.kv_cache_dir
        and policies.prefill
        and type(policies.prefill) is not MInference,
        "kv_cache_dir cannot tell when the code of your own prefill reader changes, and would then "
        "restore the wrong KV; use kv_offloading_size",
    )


def _with_ranks(policies: PolicySet, resolved: Resolved) -> Iterator[Rule]:
    ranks = resolved.config.tensor_parallel_size
    for policy in filter(
        None, (policies.blend, policies.prefill, policies.evictor, policies.decode)
    ):
        yield Rule(
            ranks > 1 and not _chooses_by_kv_head(policy),
            f"{name_of(policy)} may choose by all heads, and a rank has only some; "
            "use tensor_parallel_size=1, or a policy whose by_kv_head is True",
        )
        yield Rule(
            ranks > resolved.model.layers[0].kv_heads,
            f"{name_of(policy)} needs all the heads of a KV head on one rank; "
            "lower tensor_parallel_size to the number of KV heads",
        )


def _chooses_by_kv_head(policy: Policy) -> bool:
    """A subclass with its own `select` or `score` must state `by_kv_head` again."""
    for kind in type(policy).__mro__:
        if {"by_kv_head", "select", "score", *_own_methods(policy)} & vars(kind).keys():
            return bool(vars(kind).get("by_kv_head"))
    return False


def _own_methods(policy: Policy) -> Iterator[str]:
    if isinstance(policy, Observer):
        yield "observe"
    if isinstance(policy, PageReader):
        yield "summarize"


def check_prompt(
    schedule: PolicySchedule, limits: Limits, length: int, params: SamplingParams
) -> int:
    """Refuse a prompt that cannot run. Returns the length it can reach with the whole pool."""
    scored = params.prompt_logprobs is not None
    if scored and schedule.blended:
        raise ValueError("blend skips positions, so it has no prompt_logprobs; join the chunks")
    if scored and schedule.looks_ahead:
        raise ValueError("the kv_policy looks ahead in the prompt, so it has no prompt_logprobs")
    lengths = range(length, limits.max_model_len + 1)
    longest = length - 1 + bisect_right(lengths, limits.num_blocks, key=schedule.blocks_to_run)
    if length + (params.max_tokens != 0) > longest:
        raise ValueError(
            f"its {length} tokens and the copies that the kv_policy makes do not fit the "
            "KV pool; shorten it, or raise num_blocks or kv_cache_memory_bytes"
        )
    return longest
