import pytest
import torch
from transformers import AutoTokenizer

from nanoserve.loading.files import ModelFiles
from nanoserve.loading.tokenizer import load_tokenizer
from tests import checkpoints
from tests.checkpoints import BOS, edit_json
from tests.helpers import greedy, run
from tests.models.test_saved_folders import trained_tokenizer

DATED_WITH_TOOLS = """\
{{- bos_token }}
{%- set today = strftime_now('%Y') if strftime_now is defined else 'unknown' %}
year {{ today }}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson(indent=2) }}{{ tool | tojson }}
    {% endfor %}
{% endif %}
{% for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant'] %}
        {{- raise_exception('no such role: ' + message.role) }}
    {% endif %}
[{{ message.role }}] {{ message.content | trim }}<end>
{% endfor %}
{% if add_generation_prompt %}[assistant] {% endif %}
"""
THINKING = """\
{%- set last = namespace(question=-1) %}
{%- for message in messages[::-1] %}
    {%- if message.role != 'user' %}{% continue %}{% endif %}
    {%- set last.question = messages | length - loop.index %}
    {%- break %}
{%- endfor %}
{%- for message in messages %}
    {%- set text = message.content %}
    {%- if loop.index0 < last.question %}{% set text = text.split('</think>')[-1] %}{% endif %}
    {{- message.role + '\\n' }}{% generation %}{{ text }}{% endgeneration %}{{ eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'assistant\\n' }}
    {%- if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}
{%- endif %}
"""
TALK = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "Héllo {{ 1 + 1 }} <b>"},
    {"role": "assistant", "content": "<think>hm</think>Hi"},
    {"role": "user", "content": "And now? "},
]
TOOLS = [{"name": "z<é>", "arguments": {"b": 1, "a": "'&'"}}]
CALLS = [
    {"add_generation_prompt": True},
    {},
    {"continue_final_message": True},
    {"add_generation_prompt": True, "enable_thinking": False},
    {"add_generation_prompt": True, "tools": TOOLS},
]


def assert_same_ids(model):
    ours, theirs = load_tokenizer(ModelFiles(model)), AutoTokenizer.from_pretrained(model)
    for call in CALLS:
        expected = theirs.apply_chat_template(TALK, return_dict=False, **call)
        assert ours.apply_chat_template(TALK, **call) == expected
    text = "Zürich 東京 <end> <|im_end|>  x\n"
    ids = theirs.encode(text)
    assert (ours.encode(text), ours.eos_token_id) == (ids, theirs.eos_token_id)
    for skip in (False, True):
        assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("template", [DATED_WITH_TOOLS, THINKING], ids=["dated", "thinking"])
@pytest.mark.parametrize("place", ["config", "named in config", "own file"])
def test_chat_ids_equal_those_of_transformers(tiny_copy, template, place):
    named = [{"name": "other", "template": "x"}, {"name": "default", "template": template}]
    if place == "own file":
        (tiny_copy / "chat_template.jinja").write_text(template, "utf-8", newline="\r\n")
    else:
        stated = template if place == "config" else named
        edit_json(tiny_copy / "tokenizer_config.json", chat_template=stated)
    assert_same_ids(tiny_copy)


@pytest.mark.hub
def test_gpt2s_eos_is_known_although_its_tokenizer_names_none():
    tokenizer = load_tokenizer(ModelFiles("openai-community/gpt2"))
    assert (tokenizer.eos_token, tokenizer.eos_token_id) == ("<|endoftext|>", 50256)


@pytest.mark.hub
def test_a_real_tokenizer_and_template():
    assert_same_ids(checkpoints.REAL)


def test_tokens_that_only_the_config_declares(tiny_copy):
    added = {"259": {"content": "<|im_end|>", "special": True, "normalized": False}}
    edit_json(
        tiny_copy / "tokenizer_config.json", added_tokens_decoder=added, eos_token="<|im_end|>"
    )
    assert_same_ids(tiny_copy)


@pytest.mark.parametrize(
    "settings", [{}, {"legacy": True}, {"legacy": False, "add_prefix_space": False}]
)
def test_a_tokenizer_in_llama_2s_manner(tiny_copy, settings):
    checkpoints.sentencepiece_tokenizer().save(str(tiny_copy / "tokenizer.json"))
    edit_json(
        tiny_copy / "tokenizer_config.json",
        tokenizer_class="LlamaTokenizer",
        chat_template=THINKING,
        **settings,
    )
    ours = load_tokenizer(ModelFiles(tiny_copy))
    theirs = trained_tokenizer(tiny_copy)
    expected = theirs.apply_chat_template([TALK, TALK[1:2]], return_dict=False)
    assert ours.apply_chat_template([TALK, TALK[1:2]]) == expected
    assert ours.encode(" a b</s>a") == theirs.encode(" a b</s>a")


def test_decode_takes_arrays_and_single_ids(tiny):
    tokenizer = load_tokenizer(ModelFiles(tiny))
    ids = torch.tensor(tokenizer.encode("ab"))
    assert [tokenizer.decode(x) for x in (ids, list(ids.numpy()), ids[1], ids.numpy()[2])] == [
        "<s>ab",
        "<s>ab",
        "a",
        "b",
    ]
    with pytest.raises(ValueError, match="no token id"):
        tokenizer.decode([-1])


def test_truncation_left_in_the_file_is_ignored(tiny_copy):
    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    edit_json(tiny_copy / "tokenizer.json", truncation=cut)
    assert len(load_tokenizer(ModelFiles(tiny_copy)).encode("abcdef")) == 7


def test_a_chat_and_a_raw_prompt_each_get_one_bos(make_engine):
    engine = make_engine()
    (chatted,) = engine.chat(TALK[1:2], greedy(1), use_tqdm=False)
    assert chatted.prompt.endswith("assistant: ")
    for out in (chatted, run(engine, "raw", greedy(1))[0]):
        assert out.prompt_token_ids.count(BOS) == 1 and out.prompt_token_ids[0] == BOS


def test_chat_passes_its_options_to_the_template(make_engine):
    def prompt(messages, **options):
        return make_engine().chat(messages, greedy(1), use_tqdm=False, **options)[-1].prompt

    quiet = {"chat_template": THINKING, "chat_template_kwargs": {"enable_thinking": False}}
    assert prompt([TALK, TALK[1:2]], **quiet).endswith("assistant\n<think></think>")
    assert prompt(TALK[:3], continue_final_message=True).endswith("</think>Hi")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert (
        prompt([{"role": "user", "content": parts}], add_generation_prompt=False)
        == "<s>user: a\nb<end>"
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (DATED_WITH_TOOLS, "no such role: robot"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("templates/chatml.jinja", "must be Jinja source"),
        ("{% if %}", "chat template failed"),
    ],
)
def test_a_failing_template_gives_a_value_error(make_engine, template, message):
    with pytest.raises(ValueError, match=f"prompt 0: .*{message}"):
        make_engine().chat([{"role": "robot", "content": "x"}], chat_template=template)


def test_a_model_without_a_template_says_so(make_engine, tiny_copy):
    edit_json(tiny_copy / "tokenizer_config.json", drop=["chat_template"])
    with pytest.raises(ValueError, match="no chat template"):
        make_engine(tiny_copy).chat(TALK)
