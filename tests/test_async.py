import asyncio
import gc
import subprocess
import sys
import threading

import pytest
from safetensors.torch import load_file

from nanoserve import AsyncEngine, SamplingParams
from nanoserve.runner.worker import Worker
from tests.checkpoints import CURSED, spoil
from tests.helpers import greedy, run
from tests.server.serving import HELLO, OPTIONS, held_up, stepping_only_until, wait_for

ENDLESS = SamplingParams(max_tokens=1000, ignore_eos=True)


@pytest.fixture
def engine(tiny):
    yield (engine := AsyncEngine(tiny, **OPTIONS))
    asyncio.run(engine.close())


async def started(engine, call):
    task = asyncio.create_task(call)
    while not engine.stats.generated_tokens:
        await asyncio.sleep(0)
    return task


def test_calls_share_steps_and_give_the_answers_of_an_engine(engine, make_engine):
    params, plain = (
        SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=1),
        make_engine(),
    )
    prompts = [f"prompt {i}" for i in range(8)]

    async def streamed():
        return "".join([piece async for piece in engine.stream(HELLO, params)])

    async def everything():
        singles = (engine.generate(prompt, params) for prompt in prompts)
        many = engine.generate(prompts, params), engine.generate([])
        return await asyncio.gather(streamed(), engine.chat(HELLO, params), *many, *singles)

    text, (chat,), many, none, *singles = asyncio.run(everything())
    expected = [output.outputs for output in run(plain, prompts, params)]
    assert [o.outputs for o in many] == [o.outputs for (o,) in singles] == expected and none == []
    assert (
        chat.outputs == plain.chat(HELLO, params, use_tqdm=False)[0].outputs and text == chat.text
    )
    assert engine.stats.steps < engine.stats.generated_tokens / 2


@pytest.mark.parametrize("how", ["cancel", "close the stream", "drop the stream"])
def test_a_call_that_is_given_up_frees_its_blocks(engine, how):
    async def give_up():
        if how == "cancel":
            (task := await started(engine, engine.generate(["a", "b"], ENDLESS))).cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        else:
            await anext(stream := engine.stream("a", ENDLESS))
            await stream.aclose() if how == "close the stream" else None
            del stream
        await asyncio.to_thread(wait_for, lambda: engine.stats.kv_bytes_used == 0)

    asyncio.run(give_up())
    assert engine.stats.generated_tokens < 1000
    assert len(asyncio.run(engine.generate("a", greedy(3)))[0].token_ids) == 3  # on another loop


def test_closing_ends_open_calls_and_refuses_new_ones(engine):
    async def close_early():
        async with engine:
            task = await started(engine, engine.generate("a", ENDLESS))
        for call in (task, engine.generate("a")):
            with pytest.raises(RuntimeError, match="closed"):
                await call

    asyncio.run(close_early())


def test_errors_are_those_of_an_engine(engine, tiny, tiny_copy):
    with pytest.raises(TypeError, match="did you mean 'block_size'"):
        AsyncEngine(tiny, blocksize=4)
    with pytest.raises(ValueError, match="prompt 1: it is empty"):
        asyncio.run(engine.generate(["a", ""]))
    with pytest.raises(TypeError, match="did you mean 'tools'"):
        asyncio.run(engine.chat(HELLO, tool=[]))
    spoilt = AsyncEngine(spoil(tiny_copy, "model.embed_tokens.weight", CURSED), **OPTIONS)
    outputs = asyncio.run(spoilt.generate([[CURSED], [1]], greedy(3)))
    assert [output.finish_reason for output in outputs] == ["error", "length"]
    with pytest.raises(RuntimeError, match="non-finite"):
        asyncio.run(spoilt.generate([CURSED]))


def test_new_weights_load_on_the_engines_thread_and_later_calls_wait(engine, make_engine, tiny):
    name, plain, threads = "model.layers.0.mlp.down_proj.weight", make_engine(), []
    new = {name: -9 * load_file(tiny / "model.safetensors")[name]}

    def tensors():
        threads.append(threading.current_thread().name)
        yield from new.items()

    async def update():
        (old,) = await engine.generate("abcdefghi", greedy())
        with pytest.raises(ValueError, match="no weight called nonsense"):
            await engine.update_weights({"nonsense": new[name]})
        with held_up(Worker, "load") as waiting:
            updating = asyncio.create_task(engine.update_weights(tensors()))
            await asyncio.to_thread(wait_for, lambda: waiting)
            later = asyncio.create_task(engine.generate("abcdefghi", greedy()))
            given_up = asyncio.create_task(engine.sleep())
            await asyncio.sleep(0)
            given_up.cancel()
            await asyncio.to_thread(wait_for, lambda: engine._driver.open_choices)
            assert not engine.is_sleeping()
        await updating
        return old.token_ids, (await later)[0].token_ids

    before, after = asyncio.run(update())
    plain.update_weights(new)
    assert before != after == run(plain, "abcdefghi", greedy())[0].token_ids
    assert threads == ["nanoserve"]


def test_a_sleeping_engine_refuses_requests_and_wakes_unharmed(engine):
    async def nap():
        (before,) = await engine.generate("a", greedy())
        await engine.sleep()
        for call in (engine.generate("a"), engine.chat(HELLO), anext(engine.stream("a"))):
            with pytest.raises(RuntimeError, match="asleep; call wake_up"):
                await call
        assert engine.is_sleeping()
        await engine.wake_up()
        assert not engine.is_sleeping()
        assert (await engine.generate("a", greedy()))[0].outputs == before.outputs
        await engine.close()
        with pytest.raises(RuntimeError, match="closed"):
            await engine.wake_up()

    asyncio.run(nap())


def test_a_busy_engine_refuses_to_change_until_its_calls_end(engine):
    async def interrupt():
        with stepping_only_until(engine._engine, 2):
            task = await started(engine, engine.generate("a", ENDLESS))
            for call in (engine.sleep(), engine.update_weights({})):
                with pytest.raises(RuntimeError, match="idle engine, and it has 1 request"):
                    await call
            assert not task.done()
            task.cancel()
            await asyncio.wait([task])
            await engine.sleep()
        assert engine.is_sleeping()

    asyncio.run(interrupt())


async def break_out(engine):
    async for _ in engine.stream("a", ENDLESS):
        break


async def break_out_and_keep_the_stream(engine):
    stream = engine.stream("a", ENDLESS)
    async for _ in stream:
        break
    return stream


async def break_out_of_a_wrapper(engine):
    async def upper(pieces):
        async for piece in pieces:
            yield piece.upper()

    async for _ in upper(upper(engine.stream("a", ENDLESS))):
        break


async def cancel_without_waiting(engine):
    task = await started(engine, engine.generate("a", ENDLESS))
    task.cancel()


@pytest.mark.parametrize("change", ["sleep", "update_weights"])
@pytest.mark.parametrize(
    "leave",
    [break_out, break_out_and_keep_the_stream, break_out_of_a_wrapper, cancel_without_waiting],
)
def test_a_call_that_was_left_does_not_keep_the_engine_busy(tiny, leave, change):
    name = "model.norm.weight"
    weights = {name: load_file(tiny / "model.safetensors")[name]}

    async def leave_and_change():
        async with AsyncEngine(tiny, **OPTIONS, backend="reference") as engine:
            with stepping_only_until(engine._engine, 30):
                kept = await leave(engine)
                await (engine.sleep() if change == "sleep" else engine.update_weights(weights))
            assert engine.is_sleeping() == (change == "sleep")
            assert engine.stats.kv_bytes_used == 0
            if kept:
                with pytest.raises(RuntimeError, match=f"loop was left, and {change}"):
                    [piece async for piece in kept]

    asyncio.run(leave_and_change())


def test_a_stream_that_is_taken_up_again_loses_nothing_and_keeps_the_engine_busy(engine):
    params = SamplingParams(seed=1, max_tokens=60, ignore_eos=True, allowed_token_ids=range(64, 90))

    async def read_in_two_loops():
        stream = engine.stream("a", params)
        with stepping_only_until(engine._engine, 5):
            async for first in stream:
                pieces = [first]
                break
            async for second in stream:
                pieces.append(second)
                with pytest.raises(RuntimeError, match="needs an idle engine"):
                    await engine.sleep()
                break
        pieces += [piece async for piece in stream]
        assert "".join(pieces) == (await engine.generate("a", params))[0].text

    asyncio.run(read_in_two_loops())


def test_its_seed_repeats_its_samples_in_another_engine(engine, make_engine):
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    (output,) = asyncio.run(engine.generate("a", params))
    assert output.token_ids == run(make_engine(seed=engine.seed), "a", params)[0].token_ids


def test_a_step_that_fails_leaves_no_call_waiting(engine, monkeypatch):
    monkeypatch.setattr(Worker, "launch", lambda *_, **__: 1 / 0)
    with pytest.raises(RuntimeError, match="the engine has failed"):
        asyncio.run(engine.generate("a"))


@pytest.mark.processes
def test_an_engine_that_is_never_closed_stops_its_thread(tiny):
    before = set(threading.enumerate())
    AsyncEngine(tiny, **OPTIONS)
    gc.collect()
    assert set(threading.enumerate()) <= before
    script = f"import nanoserve; engine = nanoserve.AsyncEngine({str(tiny)!r})"
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
