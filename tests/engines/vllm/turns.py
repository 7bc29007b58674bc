"""Turns to replay, and one way to read a reply from any endpoint, streamed or not."""

import json
from typing import NamedTuple

from harmony_guard.standin.topics import TOOLS

THOUGHT = "<|channel|>analysis<|message|>Think first.<|end|><|start|>assistant"
ANSWER = THOUGHT + "<|channel|>final<|message|>It is sunny. 🫙<|return|>"
CALL_HEADER = "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
CALL = THOUGHT + CALL_HEADER + '{"city":"Oslo"}<|call|>'
BROKEN = THOUGHT + "assistant<|channel|>final<|message|>It is sunny. 🫙<|return|>"
"""Stock vLLM answers this one with a 200 and no content."""

PROMPT = "<|start|>user<|message|>Hello!<|end|><|start|>assistant"
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
FUNCTIONS = [tool["function"]["name"] for tool in TOOLS]
APIS = ("chat", "responses", "messages")


def get_weather(city: str):
    """Today's weather.

    Args:
        city: The town.
    """


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list
    cut: bool
    report: dict | None

    @property
    def on_output(self):
        """The report, but for the prompt's faults."""
        return {key: value for key, value in self.report.items() if key != "prompt"}


def ask(server, api, stream=False, tools=TOOLS, max_tokens=200, **body):
    send = server.stream if stream else server.json
    return _READERS[api](send, stream, [tool["function"] for tool in tools], max_tokens, body)


def _chat(send, stream, functions, max_tokens, body):
    tools = {"tools": [{"type": "function", "function": f} for f in functions]} if functions else {}
    reply = send("/v1/chat/completions", messages=QUESTION, max_tokens=max_tokens, **tools, **body)
    chunks = list(reply) if stream else [reply]
    assert not any("harmony_guard" in chunk for chunk in chunks[:-1])
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    parts = [choice["delta" if stream else "message"] for choice in choices]
    calls = []
    for call in (call for part in parts for call in part.get("tool_calls") or ()):
        if call.get("id"):
            calls.append([call["function"]["name"], ""])
        calls[-1][1] += call["function"]["arguments"]
    return Reply(
        "".join(part.get("reasoning") or "" for part in parts),
        "".join(part.get("content") or "" for part in parts),
        list(map(tuple, calls)),
        choices[-1]["finish_reason"] == "length",
        chunks[-1].get("harmony_guard"),
    )


def _responses(send, stream, functions, max_tokens, body):
    tools = [{"type": "function", **f} for f in functions] + body.pop("more_tools", [])
    reply = send("/v1/responses", input=QUESTION, tools=tools, max_output_tokens=max_tokens, **body)
    if stream:
        *events, last = reply
        reply = last["response"]
        items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        deltas = [e["delta"] for e in events if e["type"] == "response.output_text.delta"]
        assert "".join(deltas) == "".join(_texts(reply["output"], "message"))
        assert _statuses(items) == _statuses(reply["output"])
    else:
        items = reply["output"]
    return Reply(
        "\n".join(_texts(items, "reasoning")),
        "\n".join(_texts(items, "message")),
        [(item["name"], item["arguments"]) for item in items if item["type"] == "function_call"],
        reply["status"] == "incomplete",
        reply.get("harmony_guard"),
    )


def _texts(items, kind):
    return [item["content"][0]["text"] for item in items if item["type"] == kind]


def _statuses(items):
    return [(i["id"], i["status"]) for i in items if i["type"] in ("message", "function_call")]


def _messages(send, stream, functions, max_tokens, body):
    tools = [
        {"name": f["name"], "input_schema": f["parameters"], "strict": f.get("strict")}
        for f in functions
    ]
    reply = send(
        "/v1/messages", messages=QUESTION, tools=tools or None, max_tokens=max_tokens, **body
    )
    if stream:
        reply = _assemble_message(list(reply))
    blocks = reply["content"]
    return Reply(
        _joined(block.get("thinking") for block in blocks),
        _joined(block.get("text") for block in blocks),
        [
            (b["name"], b["partial_json"] if stream else json.dumps(b["input"], separators=",:"))
            for b in blocks
            if b["type"] == "tool_use"
        ],
        reply["stop_reason"] == "max_tokens",
        reply.get("harmony_guard"),
    )


def _joined(texts):
    return "\n".join(filter(None, texts))


def _assemble_message(events):
    message = {"content": [], **events[-1]}
    for event in events:
        if event["type"] == "content_block_start":
            message["content"].append({"partial_json": "", **event["content_block"]})
        elif event["type"] == "content_block_delta":
            for key in event["delta"].keys() & {"text", "thinking", "partial_json"}:
                message["content"][-1][key] += event["delta"][key]
        elif event["type"] == "message_delta":
            message |= event["delta"]
    return message


_READERS = {"chat": _chat, "responses": _responses, "messages": _messages}
