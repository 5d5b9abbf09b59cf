"""Which tokens of a GGUF vocabulary are control tokens, and which of those end a reply.

A file gives each token a type. Converters often call a control token NORMAL, and then a chat
template's markers would be spelt out in pieces. So, as in llama.cpp, spelling counts too.
"""

import re

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)

# A file names one EOS, though chat models have several. These end a reply wherever they exist.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>"),  # Llama 3, Granite
    *("<|im_end|>", "<|endoftext|>", "<|end|>"),  # Qwen, Phi
    *("<|return|>", "<|call|>"),  # gpt-oss
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    # A model that fills in code writes one of these when the gap is filled.
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<reponame>"),
}
_OTHER_MARKERS = {
    *("<start_of_turn>", "<|turn>", "<|channel>", "<channel|>", '<|"|>'),  # Gemma
    *("<|tool_call>", "<tool_call|>", "<tool_response|>"),
    *("<fim_prefix>", "<fim_middle>", "<fim_suffix>"),  # Granite, StarCoder
    *("<fim-prefix>", "<fim-middle>", "<fim-suffix>"),
    *("<PRE>", "<MID>", "<SUF>", "▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>"),  # Code Llama
}
_BARRED = re.compile(r"<([|｜])[\w▁]+\1>")  # such as <|im_start|>  # noqa: RUF001
_BRACKETED = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]")  # such as <s> and [INST]


def repaired_types(
    tokens: list[str], stated: list[int], named_ids: list[int], scores: list[float]
) -> list[int]:
    """`named_ids` are those of BOS and EOS tokens. `scores` are SentencePiece's, or empty.

    llama.cpp also takes every `</s>` for a control token. In the vocabularies of Qwen and Gemma it
    is ordinary HTML, so here it counts only if the file names it.
    """
    types = list(stated)
    for index, text in enumerate(tokens):
        if not text.endswith((">", "]")) or stated[index] in (UNKNOWN, CONTROL):
            continue
        is_normal = stated[index] == NORMAL
        is_known = text in _ENDS or text in _OTHER_MARKERS
        is_named = index in named_ids and _BRACKETED.fullmatch(text)
        if is_known or is_named or (is_normal and _BARRED.fullmatch(text)):
            types[index] = CONTROL
        elif is_normal and scores and scores[index] == 0 and _BRACKETED.fullmatch(text):
            # SentencePiece gives this score to the symbols that were declared and not learnt, such
            # as Baichuan's <reserved_106>. It always keeps them whole, but converters drop that.
            types[index] = USER_DEFINED
    return types


def ending_ids(tokens: list[str], types: list[int], named_ids: list[int]) -> list[int]:
    """`named_ids` are those that the file calls the end of a text, a turn or a message."""
    control = {text: index for index, text in enumerate(tokens) if types[index] == CONTROL}
    ends = named_ids + [index for text, index in control.items() if text in _ENDS or text == "</s>"]
    if "<|return|>" in control:
        # gpt-oss ends each message with <|end|>, and a reply may have several.
        ends = [index for index in ends if index != control.get("<|end|>")]
    return list(dict.fromkeys(ends))
