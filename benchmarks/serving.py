"""Measurements of the server, taken by a client through HTTP."""

import http.client
import json
import math
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import pairwise

from bench import (
    Contestant,
    Figures,
    Work,
    make_work,
    on_gpu,
    percentile,
    quiet_environment,
    run_workload,
    take_turns,
    worker,
)
from benchmarks.costs import ratio


@contextmanager
def server(who: Contestant) -> Iterator[int]:
    """Start `nanoserve serve`, warm it up, and yield its port."""
    from nanoserve.support.terminal import flag

    flags = [
        flag(name if value else f"no_{name}") if type(value) is bool else f"{flag(name)}={value}"
        for name, value in who.options.items()
        if value is not None
    ]
    command = [who.python, "-m", "nanoserve", "serve", who.model, "--port=0", *flags]
    env = quiet_environment()
    env.pop("NANOSERVE_API_KEY", None)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as child:
        try:
            for line in child.stderr or ():
                print(line, end="", file=sys.stderr)
                if address := re.search(r":(\d+)/v1$", line):
                    break
            else:
                raise SystemExit("the server failed to start; its error is above")
            threading.Thread(target=_relay_log, args=[child.stderr], daemon=True).start()
            send_all(int(address[1]), make_work("warm-up"))
            yield int(address[1])
        finally:
            child.kill()


def _relay_log(lines: Iterable[str]) -> None:
    """The server logs each request, and would stop if the pipe were full."""
    for line in lines:
        if " POST /v1/completions 200 " not in line:
            print(line, end="", file=sys.stderr)


def token_times(port: int, prompt: list[int], count: int) -> Iterator[float]:
    """Yield each chunk's arrival time. It parses little, as it shares cores with the server."""
    body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        last = b""
        for line in connection.getresponse():
            if b'"finish_reason"' in line:
                yield time.perf_counter()
            elif b"{" in line:
                last = line
    usage = json.loads(last.removeprefix(b"data:")).get("usage")
    if not usage or usage["completion_tokens"] != count:
        raise SystemExit(f"the server did not generate {count} tokens: {last.decode()}")


def send_all(port: int, work: Work, rate: float = math.inf) -> Figures:
    """Send requests as a Poisson process, at `rate` per second. By default, all go at once."""

    def read_stream(prompt: list[int], count: int) -> list[float]:
        return list(token_times(port, prompt, count))

    rng = random.Random(0)
    sent = []
    streams = []
    start = due = time.perf_counter()
    with ThreadPoolExecutor(len(work)) as pool:
        for prompt, count in work:
            time.sleep(max(0, due - time.perf_counter()))
            sent.append(due)
            streams.append(pool.submit(read_stream, prompt, count))
            due += rng.expovariate(rate)
        arrivals = [stream.result() for stream in streams]
    seconds = time.perf_counter() - start
    waits = [times[0] - at for times, at in zip(arrivals, sent, strict=True)]
    gaps = [b - a for times in arrivals for a, b in pairwise(times)]
    return {
        "seconds": seconds,
        "tokens_per_s": sum(count for _, count in work) / seconds,
        "first_token_ms": percentile(waits, 0.5),
        "first_token_p99_ms": percentile(waits, 0.99),
        "gap_p50_ms": percentile(gaps, 0.5),
        "gap_p99_ms": percentile(gaps, 0.99),
    }


def serving(who: Contestant, repeats: int, rate: float) -> Figures:
    with server(who) as port:
        runs = [send_all(port, make_work("serving", turn), rate) for turn in range(repeats)]
    median = sorted(runs, key=lambda run: run["first_token_ms"])[repeats // 2]
    return {"workload": "serving", "rate": rate, **median}


def http_costs(who: Contestant, repeats: int) -> list[Figures]:
    """Compare `throughput` streamed by the server and run offline, each with its own defaults."""
    works = [make_work("throughput", turn) for turn in range(repeats)]
    if on_gpu(who):
        runs = take_turns([who], "throughput", works)[0]
        with server(who) as port:
            turns = [(run, send_all(port, work)) for run, work in zip(runs, works, strict=True)]
    else:
        with worker(who) as call, server(who) as port:
            call(run_workload, "warm-up", make_work("warm-up"))
            turns = [(call(run_workload, "throughput", w), send_all(port, w)) for w in works]
    offline, served = (statistics.median(t[side]["tokens_per_s"] for t in turns) for side in (0, 1))
    return [
        {"cost": "tokens a second, offline", "measured": offline},
        {"cost": "tokens a second, streamed over HTTP", "measured": served},
        ratio("HTTP's share of offline", served / offline, 0.9),
    ]


def longest_gap(port: int, prompt: list[int], streams: int = 4) -> float:
    """The longest that a running stream waits for a token, in seconds, during this prefill."""
    running = threading.Semaphore(0)
    done = threading.Event()

    def listen(first_token: int) -> float:
        times: list[float] = []
        try:
            for now in token_times(port, [first_token] * 32, len(prompt)):
                times.append(now)
                if len(times) == 2:
                    running.release()
                if done.is_set():
                    return max(b - a for a, b in pairwise(times))
            raise SystemExit("a stream ended before the long prompt was read")
        finally:
            running.release()  # so that the main thread does not wait forever after a failure

    with ThreadPoolExecutor(streams) as pool:
        gaps = pool.map(listen, range(streams))
        try:
            for _ in range(streams):
                running.acquire()
            list(token_times(port, prompt, 1))
        finally:
            done.set()
        return max(gaps)


def stall_costs(who: Contestant, repeats: int) -> list[Figures]:
    prompts = [make_work("long", turn)[0][0] for turn in range(repeats)]
    gaps = []
    for options in (who.options, {**who.options, "max_num_batched_tokens": 8192}):
        with server(replace(who, options=options)) as port:
            gaps.append(statistics.median(longest_gap(port, prompt) for prompt in prompts))
    return [
        {"cost": "longest gap in seconds, while 4,096 tokens are read", "measured": gaps[0]},
        {"cost": "the same, with unchunked prefill", "measured": gaps[1]},
        ratio("times shorter", gaps[1] / gaps[0], 5),
    ]
