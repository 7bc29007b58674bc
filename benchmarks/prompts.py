"""The time to render a long tool loop, against stock vLLM, and how many real schemas are shown."""

import json
import time
import uuid
from collections import Counter

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.entrypoints.openai.parser import harmony_utils as stock

from benchmarks.common import load, recorded_turns, spread, table
from harmony_guard import parse
from harmony_guard.apis.routes import CHAT
from harmony_guard.serving.prompt import Prompt

ROUNDS = 7


def conversation(tokens, tools, text, step):
    """A tenth of it is instructions. Each result has `step` characters. The tools are new."""
    tag, size = uuid.uuid4().hex[:6], 0
    functions = [
        {"name": f"{tag}_{n}", "description": tag, "parameters": each | {"title": tag}}
        for n, each in enumerate(tools)
    ]
    messages = [{"role": "system", "content": text[: tokens // 3]}]
    messages.append({"role": "user", "content": "Go on."})
    body = {"messages": messages, "tools": [{"type": "function", "function": f} for f in functions]}
    while size < tokens:
        for _ in range(max(1, (tokens - size) // (step + 200))):
            at, key = len(messages) * step % (len(text) - step), f"call_{len(messages)}"
            call = {"id": key, "function": {"name": functions[0]["name"], "arguments": "{}"}}
            thought = text[at : at + 200]
            messages.append({"role": "assistant", "reasoning": thought, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": key, "content": text[at : at + step]})
        size = len(Prompt(CHAT, body | {"tools": []}, True).tokens)
    return body


def ours(body):
    start = time.perf_counter()
    Prompt(CHAT, body, True).tokens  # noqa: B018
    return (time.perf_counter() - start) * 1e3


def vllm(body):
    tools = [ChatCompletionToolsParam(**each) for each in body["tools"]]
    start = time.perf_counter()
    instructions, rest = stock.extract_instructions_from_messages(body["messages"])
    head = stock.build_harmony_preamble(instructions=instructions, tools=tools)
    stock.render_for_completion(head + stock.parse_chat_inputs_to_harmony_messages(rest))
    return (time.perf_counter() - start) * 1e3


def timings(schemas):
    text = "\n".join(parse(turn.tokens).reasoning or "" for turn in recorded_turns())
    for tokens, tools, step in ((10**5, 50, 4000), (10**5, 50, 200), (10**6, 500, 4000)):
        rounds = []
        for _ in range(ROUNDS):
            body = conversation(tokens, schemas[:: len(schemas) // tools][:tools], text, step)
            rounds.append((ours(body), ours(body), vllm(body)))
        yield [f"{tokens:,}", len(body["messages"]), tools, *map(spread, zip(*rounds, strict=True))]


def hidden(schemas, strict):
    def fixed(schema):
        function = {"name": "f", "parameters": schema, "strict": strict}
        body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [function]}
        return frozenset(is_fixed for _, is_fixed in Prompt(CHAT, body, True).fixes.found)

    counts = Counter(map(fixed, schemas))
    still = sum(count for found, count in counts.items() if False in found)
    return [strict, len(schemas), len(schemas) - counts[frozenset()], still]


if __name__ == "__main__":
    records = load("tool_schemas")
    real = list({json.dumps(each["parameters"]): each["parameters"] for each in records}.values())
    header = ["Tokens", "Messages", "Tools", "harmony-guard, new tools", "seen before", "vLLM"]
    table("Rendering, ms: median (quartiles)", header, timings(real))
    header = ["Strict", "Schemas", "vLLM hides something", "harmony-guard does"]
    table("Real schemas", header, [hidden(real, strict) for strict in (False, True)])
