"""Each policy at a size that bites on a prompt of 70 tokens, and some of their combinations."""

from examples.dilated import Dilated
from examples.fading_hitters import FadingHitters
from examples.mean_pages import MeanPages
from tests.helpers import random_ids

SNAP = "snapkv:budget=24,window=4,pool=3"
PYRAMID = "pyramidkv:budget=24,window=4,pool=3,beta=4"
TRI = "tri_shape:sinks=3,window=10,last=9"
MINFERENCE = "minference:vertical=6,slash=4,span=32,tile=4"
KIVI = "kivi:bits=4,group=16,residual=5"
QUEST = "quest:budget=16,page=4,dense_layers=1"
ROLLING = "streamingllm:sinks=5,window=13"
RETRIEVAL = "retr_attn:top_k=5,sinks=2,window=3"
H2O = "h2o:budget=24,recent=6,interval=5,span=4"
INDEX = "retr_attn:top_k=5,sinks=2,window=5,index=true,scan=3"
INF_LLM = "inf_llm:sinks=3,window=9,unit=6,units=2,representatives=2,span=4"
SHADOW = "shadowkv:budget=12,rank=10,page=4,outliers=2,window=5"
OWN = {
    "dilated": Dilated(4, 8),
    "fading:budget=24,recent=6,fade=0.9,interval=1": FadingHitters(24, 6, 0.9, 1, 2),
    "mean_pages:budget=16,page=4": MeanPages(16, 4),
}
POLICIES = [
    "a_shape:sinks=3,window=10",
    TRI,
    MINFERENCE,
    *OWN,
    ROLLING,
    ROLLING + ",rolling=false",
    SNAP,
    PYRAMID,
    KIVI,
    "kivi:bits=2,group=16,residual=0",
    QUEST,
    RETRIEVAL,
    "blend:ratio=0.2",
    H2O,
    INDEX,
    INF_LLM,
    SHADOW,
    f"{MINFERENCE}+{H2O}+{QUEST}",
    f"{TRI}+{SNAP}+{KIVI}",
    f"{MINFERENCE}+{PYRAMID}+{KIVI}+{QUEST}",
    f"blend:ratio=0.2+{SNAP}+{RETRIEVAL}",
]
CHUNKS = [random_ids(length, seed) for seed, length in enumerate([21, 32, 11, 6])]
IDS = [token for chunk in CHUNKS for token in chunk]


def short(policy):
    return "+".join(part.partition(":")[0] for part in policy.split("+"))


def options(policy, **others):
    """Engine keywords."""
    size = {"block_size": 16} if "kivi" in policy else {}
    return {"kv_policy": OWN.get(policy, policy), **size, **others}
