"""What scripts written for vLLM and nano-vllm pass and call."""

import multiprocessing

import pytest
import torch
from transformers import AutoTokenizer

from nanoserve import LLM, SamplingParams, TextPrompt, TokensPrompt
from nanoserve.config import EngineConfig
from nanoserve.loading.decoder import DecoderBuilder
from tests import checkpoints
from tests.checkpoints import END_OF_TURN
from tests.helpers import answer, greedy, run


def only(engine, text, **settings):
    """Parameters under which the model can say nothing but this one token."""
    return greedy(4, allowed_token_ids=engine.get_tokenizer().encode(text, False), **settings)


def test_keywords_that_change_nothing_are_accepted(make_engine):
    engine = make_engine(
        tokenizer_mode="auto",
        disable_log_stats=True,
        pipeline_parallel_size=1,
        enable_chunked_prefill=False,
        hf_overrides={},
        compilation_config=0,
        swap_space=4,
        max_logprobs=-1,
    )
    assert answer(run(engine, "Hi", greedy())[0]) == answer(run(make_engine(), "Hi", greedy())[0])


@pytest.mark.parametrize(
    "keywords",
    [
        {"pipeline_parallel_size": 2},
        {"hf_overrides": {"rope_theta": 1}},
        {"tokenizer_mode": "mistral"},
        {"cpu_offload_gb": 2},
        {"speculative_config": {"method": "eagle", "model": "x"}},
        {"speculative_config": {"num_speculative_tokens": 2}},
        {"speculative_config": {"method": "ngram"}, "speculative_model": "other"},
    ],
    ids=str,
)
def test_a_value_that_cannot_be_honoured_is_refused(tiny, keywords):
    with pytest.raises(ValueError, match=next(iter(keywords)).partition("_")[0]):
        LLM(tiny, **keywords)


def test_other_libraries_names_for_an_option_set_it(tmp_path):
    theirs = {"torch_dtype": torch.bfloat16, "cache_dir": tmp_path, "num_gpu_blocks_override": 9}
    ours = EngineConfig(dtype="bfloat16", download_dir=str(tmp_path), num_blocks=9)
    assert EngineConfig.from_keywords({**theirs, "max_model_len": -1}) == ours
    with pytest.raises(ValueError, match="dtype is given twice"):
        EngineConfig.from_keywords({"torch_dtype": "float16", "dtype": "float32"})


def test_torch_dtype_gives_the_answer_of_dtype(make_engine):
    def logprob(**options):
        engine = make_engine(backend="reference", **options)
        return run(engine, "Hi", greedy(logprobs=0))[0].outputs[0].cumulative_logprob

    assert logprob(torch_dtype=torch.bfloat16) == logprob(dtype="bfloat16") != logprob()


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"load_in_4bit": True}, "quantization='int4'"),
        ({"device_map": "cuda:1"}, "use device"),
        ({"max_new_tokens": 5}, "use max_tokens"),
        ({"max_seq_length": 5}, "use max_model_len"),
        ({"hf_token": "secret"}, r"^hf_token=\.\.\. .*HF_TOKEN$"),
    ],
    ids=str,
)
def test_a_refusal_names_the_option_that_does_the_same(keywords, advice):
    with pytest.raises(ValueError, match=advice):
        EngineConfig.from_keywords(keywords)


def test_prompt_types_and_neutral_keywords_change_nothing(make_engine):
    engine, chat = make_engine(), [{"role": "user", "content": "Hi"}]
    (plain,) = run(engine, "Hi", greedy())
    prompts = [TextPrompt(prompt="Hi"), TokensPrompt(prompt_token_ids=plain.prompt_token_ids)]
    params = greedy(best_of=1, logits_processors=None, spaces_between_special_tokens=False)
    outputs = engine.generate(prompts, params, lora_request=None)
    assert [out.token_ids for out in outputs] == [plain.token_ids] * 2
    (out,) = engine.chat(chat, params, chat_template_content_format="string")
    assert out.token_ids == engine.chat(chat, greedy())[0].token_ids
    with pytest.raises(ValueError, match="lora_request"):
        engine.generate("Hi", lora_request=object())
    with pytest.raises(TypeError, match="use_tqdm"):
        engine.generate("Hi", use_tqmd=False)
    with pytest.raises(ValueError, match="best_of"):
        SamplingParams(best_of=3)


def test_speculative_config_speculates(make_engine, tiny):
    for config in ({"method": "ngram", "prompt_lookup_max": 4}, {"model": str(tiny)}):
        config = {**config, "num_speculative_tokens": 2}
        engine = make_engine(speculative_model=None, speculative_config=config)
        run(engine, "aaaaaa", only(engine, "a"))
        assert engine.stats.accepted_tokens == 2


def test_max_logprobs_is_a_limit(make_engine):
    engine = make_engine(max_logprobs=3)
    assert len(run(engine, "Hi", greedy(logprobs=3))[0].logprobs[0]) == 3
    with pytest.raises(ValueError, match="logprobs must be from 0 to 3"):
        run(engine, "Hi", greedy(logprobs=4))


def test_the_tokenizer_may_come_from_elsewhere_or_be_left_out(make_engine, tiny, tmp_path, caplog):
    bare = checkpoints.save(tmp_path, vocab_size=259)
    assert run(make_engine(bare, tokenizer=tiny), "Hi", greedy())[0].text
    assert not run(make_engine(skip_tokenizer_init=True), [1], greedy())[0].text
    assert "stays empty" not in caplog.text
    run(make_engine(bare), [[1], [2]], greedy())
    assert caplog.text.count("has no tokenizer.json, so `text` stays empty") == 1


def test_nano_vllms_outputs_are_read_as_dicts(make_engine):
    (output,) = run(make_engine(block_size=None, kvcache_block_size=8), ["Hi"], greedy())
    assert (output["text"], output["token_ids"]) == (output.text, output.token_ids)
    assert "text" in output and "other" not in output


def test_a_stop_may_stay_in_the_text(make_engine):
    engine, keep = make_engine(), {"include_stop_str_in_output": True}
    assert run(engine, "Hi", only(engine, "a", stop="aa", **keep))[0].text == "aa"
    ids = engine.get_tokenizer().encode("a", False)
    assert run(engine, "Hi", only(engine, "a", stop_token_ids=ids, **keep))[0].text == "a"


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(("stop", "count"), [("<end>", 1), ("<end><end>", 2)])
def test_a_stop_string_may_spell_a_special_token(make_engine, skip, stop, count):
    params = greedy(allowed_token_ids=[END_OF_TURN], stop=stop, skip_special_tokens=skip)
    (out,) = run(make_engine(), "Hi", params)[0].outputs
    assert (out.token_ids, out.text, out.stop_reason) == ([END_OF_TURN] * count, "", stop)


def test_without_detokenizing_there_is_no_text(make_engine):
    engine = make_engine()
    (out,) = run(engine, "Hi", greedy(detokenize=False))
    assert (out.text, out.token_ids) == ("", run(engine, "Hi", greedy())[0].token_ids)
    with pytest.raises(ValueError, match="detokenize"):
        SamplingParams(detokenize=False, stop="a")


def test_bad_words_never_appear_however_steps_are_run(make_engine, tiny):
    allowed = make_engine().get_tokenizer().encode("abc", False)
    free = greedy(40, temperature=5, seed=0, allowed_token_ids=allowed, presence_penalty=0.1)
    unbanned = run(make_engine(), "Hi", free)[0].text
    assert "c" in unbanned and "ab" in unbanned
    params = free.clone()
    params.bad_words = ["c", "ab"]
    setups = (
        {},
        {"async_scheduling": True},
        {"speculative_model": tiny, "num_speculative_tokens": 3},
    )
    (text,) = {run(make_engine(**setup), "Hi", params)[0].text for setup in setups}
    assert len(text) == 40 and "c" not in text and "ab" not in text
    assert free.bad_words is None


def test_a_prompt_is_truncated_to_its_last_tokens(make_engine):
    engine, text = make_engine(max_model_len=32), "0123456789" * 100_000
    ids = engine.get_tokenizer().encode(text[-40:])
    for prompt in (text, ids):
        for keep, kept in [(5, 5), (-1, 24), (500, 31)]:
            (out,) = run(engine, prompt, greedy(truncate_prompt_tokens=keep))
            assert out.prompt_token_ids == ids[-kept:]
    chat = [{"role": "user", "content": text}]
    (out,) = engine.chat(chat, greedy(truncate_prompt_tokens=5), use_tqdm=False)
    assert engine.get_tokenizer().decode(out.prompt_token_ids) == "ant: "


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
def test_a_forked_worker_is_told_to_spawn(make_engine):
    engine, context = make_engine(), multiprocessing.get_context("fork")
    expected, errors = answer(run(engine, "Hi", greedy())[0]), context.SimpleQueue()

    def work():
        for attempt in (lambda: run(engine, "Hi", greedy()), make_engine):
            try:
                attempt()
            except RuntimeError as error:
                errors.put(str(error))

    worker = context.Process(target=work, daemon=True)
    worker.start()
    worker.join(30)
    assert worker.exitcode == 0
    assert all(not errors.empty() and "spawn" in errors.get() for _ in range(2))
    assert answer(run(engine, "Hi", greedy())[0]) == expected


def test_loading_keeps_to_num_threads_and_a_forked_worker_never_starts_it(make_engine, monkeypatch):
    """PyTorch's threads would hang in a forked process, before any step could refuse it."""
    build, seen = DecoderBuilder.build, []

    def watched(*args, **options):
        seen.append(torch.get_num_threads())
        return build(*args, **options)

    monkeypatch.setattr(DecoderBuilder, "build", watched)
    make_engine(num_threads=2)
    monkeypatch.setattr("nanoserve.support.threads._owner", -1)  # as it is after a fork
    with pytest.raises(RuntimeError, match="spawn"):
        make_engine(num_threads=2)
    assert seen == [2]


def test_the_tokenizer_answers_the_usual_calls_as_transformers_does(make_engine, tiny):
    def calls(tokenizer):
        unpadded = tokenizer.pad_token_id
        tokenizer.pad_token = tokenizer.eos_token
        return [
            dict(tokenizer("Hi<end>")),
            tokenizer(["a", "bc"], add_special_tokens=False).input_ids,
            tokenizer("Hi", return_tensors="pt")["input_ids"].tolist(),
            tokenizer.batch_decode([[40, END_OF_TURN], [41]], skip_special_tokens=True),
            (unpadded, tokenizer.pad_token_id, tokenizer.bos_token_id, len(tokenizer)),
            tokenizer.convert_tokens_to_ids(["<end>", "no such token"]),
            tokenizer.convert_ids_to_tokens([END_OF_TURN, 5]),
            [tokenizer("Hello", truncation=True, max_length=n).input_ids for n in (3, 50)],
            tokenizer.encode("Hello", add_special_tokens=False, max_length=2),
            (tokenizer.tokenize("Hi there"), tokenizer.vocab_size, tokenizer.model_max_length),
            tokenizer.decode([40, 41], clean_up_tokenization_spaces=False),
            tokenizer.eos_token_id in tokenizer.all_special_ids,
            (tokenizer.get_vocab(), tokenizer.chat_template),
        ]

    assert calls(make_engine().get_tokenizer()) == calls(AutoTokenizer.from_pretrained(tiny))
