"""Real clients against both hosts: recorded requests, and the libraries themselves."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import pytest
from pydantic import BaseModel, Field

from harmony_guard.standin import MODEL_NAME
from tests import data
from tests.engines.vllm.turns import CALL, THOUGHT
from tests.servers import replay

QUESTION = "What is the weather in Oslo?"
ID = "123e4567-e89b-42d3-a456-426614174000"


class Forecast(BaseModel):
    city: str
    rain: float = Field(multiple_of=0.01)
    stations: set[UUID]


FORECAST = Forecast(city="Oslo", rain=0.25, stations={ID})
_ANSWER = json.dumps({"stations": [ID], "city": "Oslo", "rain": 0.25})
_TURNS = CALL, f"{THOUGHT}<|channel|>final<|message|>{_ANSWER}<|return|>"
SCRIPT = {"vllm_xargs": replay(*_TURNS)}


@pytest.fixture
def weather(monkeypatch):
    """A tool that notes its calls. Nothing is traced, and no proxy is asked."""
    for name, value in {
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "LANGCHAIN_TRACING_V2": "false",
        "NO_PROXY": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)

    def get_weather(city: str) -> str:
        """The weather in a city."""
        get_weather.asked.append(city)
        return "Light rain."

    get_weather.asked = []
    return get_weather


@pytest.fixture
def two_guarded_turns(host):
    def clean():
        return host.metric("harmony_guard_requests_total", mode="guard", outcome="clean")

    before = clean()
    yield
    assert clean() == before + 2


def test_every_recorded_request_is_served_and_masked_but_for_a_name_with_a_space(host):
    def send(row):
        limit = {"/v1/responses": "max_output_tokens", "/v1/messages": "max_tokens"}
        body = {limit.get(row["path"], "max_completion_tokens"): 12, **row["body"]}
        if not body.get("stream"):
            return host.json(row["path"], **body)["harmony_guard"]
        last = list(host.stream(row["path"], **body))[-1]
        return last.get("response", last)["harmony_guard"]

    with ThreadPoolExecutor(8) as pool:
        reports = list(pool.map(send, data.load("client_requests")))
    masked = [report for report in reports if report["mode"] == "guard"]
    reasons = [report["stood_down"] for report in reports if report not in masked]
    # The stand-in knows none of these schemas, so it can use up a gateway's redraws.
    assert [each for each in reasons if each != "redraw_limit"] == ["tool_name"]
    assert len(masked) > 0.8 * len(reports)
    assert {kind for r in masked for kind in r["faults"]} <= {"truncated", "schema_mismatch"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_openai_agents_sdk(host, weather, two_guarded_turns, api, stream):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{host.url}/v1", api_key="none") as client:
            agent = agents.Agent(
                "forecaster",
                model=getattr(agents, api)(MODEL_NAME, client),
                model_settings=agents.ModelSettings(extra_body=SCRIPT),
                tools=[agents.function_tool(weather)],
                output_type=Forecast,
            )
            if not stream:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == FORECAST and weather.asked == ["Oslo"]


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(host, weather, two_guarded_turns, use_responses_api):
    from langchain import agents
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model=MODEL_NAME,
        base_url=f"{host.url}/v1",
        api_key="none",
        extra_body=SCRIPT,
        use_responses_api=use_responses_api,
    )
    answer = agents.structured_output.ProviderStrategy(Forecast)
    agent = agents.create_agent(model, [weather], response_format=answer)
    result = agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})
    assert result["structured_response"] == FORECAST and weather.asked == ["Oslo"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_sdk(host, weather, two_guarded_turns, stream):
    import anthropic

    with anthropic.Anthropic(base_url=host.url, api_key="none") as client:
        runner = client.beta.messages.tool_runner(
            model=MODEL_NAME,
            max_tokens=300,
            messages=[{"role": "user", "content": QUESTION}],
            tools=[anthropic.beta_tool(weather)],
            output_format=Forecast,
            extra_body=SCRIPT,
            stream=stream,
        )
        assert runner.until_done().parsed_output == FORECAST and weather.asked == ["Oslo"]
