"""A tool loop in PydanticAI: pydantic_loop.py URL MODEL API whole|streamed TASK"""

import sys

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

url, name, api, way, task = sys.argv[1:]
if api == "messages":
    model = AnthropicModel(name, provider=AnthropicProvider(base_url=url, api_key="none"))
else:
    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    model = kind(name, provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))


def look_up(word: str) -> str:
    """Look a word up in the project's glossary."""
    return f"The glossary spells it {word[::-1]}."


async def drain(_, events):
    async for _ in events:
        pass


agent = Agent(model, tools=[look_up], model_settings={"max_tokens": 500})
print(agent.run_sync(task, event_stream_handler=drain if way == "streamed" else None).output)
