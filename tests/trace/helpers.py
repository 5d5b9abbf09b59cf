import json
import re
from functools import cache
from types import SimpleNamespace

from nanoserve import SamplingParams
from nanoserve.step import TokenMask
from nanoserve.trace import Recorder, run_scenario
from nanoserve.trace.scenarios import SCENARIOS, Experiment

HOSTILE = '</script><!--<script><img src=x onerror="window.hacked=1">$data \x1b[2J\x9b\u202e 雪'
FAMILY = "\U0001f468\u200d\U0001f469\u200d\U0001f467"  # one emoji: three people and two joiners
ARABIC = "مرحبا بكم في العالم"
WORLDLY = [f"Hi {FAMILY} <b>bold</b>", "你好。今天下雪了。", ARABIC]
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 720}

POLICIES = {  # the event that shows each at work, its text, and a block size
    "snapkv": ("compressed", "snapkv:budget=11,window=4,pool=3", 4),
    "pyramidkv": ("compressed", "pyramidkv:budget=12,window=4,pool=3,beta=2", 4),
    "kivi": ("compressed", "kivi:group=16,residual=4", 16),
    "both": ("compressed", "snapkv:budget=21,window=4,pool=3+kivi:group=16,residual=0", 16),
    "blend": ("cache_hit", "blend", 4),
    "rolling": ("released", "streamingllm:sinks=4,window=8", 4),
}


def experiment(name=None, *, prompts=None, max_tokens=None, **options):
    return Experiment(name, None, prompts, max_tokens, options)


def under_policy(name, **options):
    """An engine with two requests, which decode long enough for kivi to pack a second time."""
    _, policy, block_size = POLICIES[name]
    options |= {"kv_policy": policy, "block_size": block_size, "num_blocks": 64}
    engine = experiment("kv-compression", prompts=[], **options).engine
    ids = engine.get_tokenizer().encode(SCENARIOS["kv-compression"].prompts[0])
    params = SamplingParams(max_tokens=19, seed=0, allowed_token_ids=ids)
    for documents in ([ids[:10], ids[10:20]], [ids[10:20], ids[:10]]):
        engine.add_request({"chunks": [*documents, ids[20:]]}, params)
    return engine


def writing_chinese():
    """An experiment whose model repeats a character of three tokens, so that drafts cut it."""
    made = experiment("speculation", prompts=[])
    snow = made.engine.get_tokenizer().encode("。雪")[-3:]
    scheduler = made.engine.session.scheduler
    made.engine.add_request(snow * 3, SamplingParams(max_tokens=9, allowed_token_ids=snow))
    (request,) = scheduler.waiting.values()
    request.grammar = SimpleNamespace(
        mask=lambda drafts, _: TokenMask([snow[(len(request.tokens) + len(drafts)) % 3]], ()),
        advance=lambda _: False,
    )
    return made


def reports(engine):
    steps = []
    while engine.has_unfinished_requests():
        steps.append(engine.step())
    return steps


@cache
def scenario(name):
    return run_scenario(name)


def record(engine):
    with Recorder(engine) as trace:
        reports(engine)
    return trace


def page_data(page):
    return json.loads(re.search('type="application/json">(.*?)</script>', page)[1])


def lines(text):
    """With the padding of columns taken out."""
    return [" ".join(line.split()) for line in text.splitlines()]
