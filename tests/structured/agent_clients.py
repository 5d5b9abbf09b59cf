"""The agents of `real_agents.py`. It runs in their environment, which has no nanoserve.

python agent_clients.py PORT MODEL BUDGET ...
"""

import asyncio
import os
import secrets
import sys
from itertools import product

import agents
import openai
import pydantic
import pydantic_ai
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = "What is the price of the lamp, and how many lamps are in stock?"
MAX_TURNS = 6


class Offer(pydantic.BaseModel):
    price: int
    stock: int


class Shop:
    """Its values are drawn afresh for each agent, so no model can guess them."""

    def __init__(self):
        self.truth = Offer(price=100 + secrets.randbelow(900), stock=100 + secrets.randbelow(900))
        self.called = []

    def tools(self):
        def get_price(item: str) -> str:
            """Get the price of an item."""
            self.called.append("get_price")
            return f"price: {self.truth.price}"

        def get_stock(item: str) -> str:
            """Get how many of an item are in stock."""
            self.called.append("get_stock")
            return f"stock: {self.truth.stock}"

        return [get_price, get_stock]


async def with_pydantic_ai(client, model, shop, body, streamed, output_type=Offer):
    """By default it takes the output as the arguments of one more tool, and requires a call."""
    agent = pydantic_ai.Agent(
        OpenAIChatModel(model, provider=OpenAIProvider(openai_client=client)),
        output_type=output_type,
        tools=shop.tools(),
        model_settings={"temperature": 0, "max_tokens": 300, "extra_body": body},
    )
    limits = pydantic_ai.UsageLimits(request_limit=MAX_TURNS)
    handler = _drain if streamed else None
    result = await agent.run(QUESTION, usage_limits=limits, event_stream_handler=handler)
    return result.output


async def _drain(_context, events):
    async for _ in events:
        pass


async def with_native_output(*arguments):
    """pydantic-ai's other way, which sends a `response_format` beside the tools."""
    return await with_pydantic_ai(*arguments, output_type=pydantic_ai.NativeOutput(Offer))


async def with_openai_agents(client, model, shop, body, streamed):
    agent = agents.Agent(
        name="shop",
        model=agents.OpenAIResponsesModel(model, client),
        output_type=Offer,
        tools=[agents.function_tool(tool) for tool in shop.tools()],
        model_settings=agents.ModelSettings(temperature=0, max_tokens=300, extra_body=body),
    )
    if not streamed:
        return (await agents.Runner.run(agent, QUESTION, max_turns=MAX_TURNS)).final_output
    result = agents.Runner.run_streamed(agent, QUESTION, max_turns=MAX_TURNS)
    await _drain(None, result.stream_events())
    return result.final_output


FRAMEWORKS = {
    "pydantic-ai": with_pydantic_ai,
    "pydantic-ai, native output": with_native_output,
    "openai-agents": with_openai_agents,
}


def stay_on_loopback():
    """The process ends if it tries to reach or look up another host, before anything is sent."""

    def check(event, arguments):
        if event == "socket.connect":
            host = arguments[1][0]
        elif event == "socket.getaddrinfo":
            host = arguments[0]
        else:
            return
        if host not in ("127.0.0.1", b"127.0.0.1"):
            print(f"FAILED: a client tried to reach {host}", flush=True)
            os._exit(1)  # a client could swallow an exception

    sys.addaudithook(check)


def client_for(port):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)  # no proxy
    url = f"http://127.0.0.1:{port}/v1"
    return openai.AsyncOpenAI(
        base_url=url, api_key="none", http_client=http, max_retries=0, timeout=1800
    )


async def main(port, model, *budgets):
    agents.set_tracing_disabled(True)
    stay_on_loopback()
    client = client_for(port)
    failures = 0
    for budget, name, streamed in product(budgets, FRAMEWORKS, (False, True)):
        body = {"chat_template_kwargs": {"enable_thinking": budget != "off"}}
        if budget != "off":
            body["thinking_token_budget"] = int(budget)
        shop = Shop()
        try:
            output = await FRAMEWORKS[name](client, model, shop, body, streamed)
        except Exception as error:  # each framework has errors of its own
            output = error
        verdict = "ok" if output == shop.truth else f"FAILED (the truth is {shop.truth!r})"
        case = f"{model}, thinking {budget}, {name}, {'streamed' if streamed else 'whole'}"
        print(f"{verdict}: {case}: {output!r} after {shop.called}", flush=True)
        if output != shop.truth:
            failures += 1
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
