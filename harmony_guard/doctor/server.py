"""A running server, asked as a client would ask it. It gets four short chat requests at most."""

from collections.abc import Iterator
from typing import Any

import httpx

from harmony_guard.connection import Connection
from harmony_guard.doctor.findings import Finding, Status
from harmony_guard.files import printable
from harmony_guard.parsing import parse
from harmony_guard.protocol.prompt import open_message
from harmony_guard.serving.settings import NAME, Mode

_TIMEOUT_SECONDS = 120
_ENABLE = f"start vLLM with --structured-outputs-config.backend {NAME}, and no HARMONY_GUARD_MODE"
_ENABLE_GATEWAY = "start the gateway with no HARMONY_GUARD_MODE"
_TOOL = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


def check_server(url: str, model: str | None) -> Iterator[Finding]:
    """Raises UnusableServerError if it does not answer as an OpenAI-compatible server."""
    server = _Probe(url, model)
    reply = server.json(server.chat())
    yield _prompt_format(server, reply)
    yield _guard(server, reply)
    yield _tool_calls(server)
    match server.is_gateway and server.json(server.send("/health")):
        case {"warning": str(message), "fix": str(fix)}:
            yield Finding(Status.WARNING, "upstream", message, printable(fix))


class _Probe(Connection):
    def __init__(self, url: str, model: str | None) -> None:
        super().__init__(url, _TIMEOUT_SECONDS)
        self.model = model or next(iter(self.models()))
        self.is_gateway = self.engine_behind_gateway() is not None
        self.enable = _ENABLE_GATEWAY if self.is_gateway else _ENABLE

    def chat(self, **fields: Any) -> httpx.Response:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
            "max_tokens": 16,
            "return_token_ids": True,
        }
        return self.send("/v1/chat/completions", body | fields)


def _prompt_format(server: _Probe, reply: dict[str, Any]) -> Finding:
    prompt = _token_ids(reply.get("prompt_token_ids"))
    if not prompt:
        message = "the server does not return token ids, so its prompts cannot be checked"
        return Finding(Status.WARNING, "model", message, "run doctor on the model's folder too")
    if open_message(prompt) is None:
        message = f"the prompts of {server.model} are not in the Harmony format"
        return Finding(Status.PROBLEM, "model", message, "serve gpt-oss, or name it with --model")
    return Finding(Status.OK, "model", f"the prompts of {server.model} are in the Harmony format")


def _guard(server: _Probe, reply: dict[str, Any]) -> Finding:
    match reply.get(NAME):
        case {"mode": Mode.GUARD}:
            return Finding(Status.OK, "guard", "active for every request")
        case {"mode": mode}:
            message = f"requests run in mode {mode}, which has no mask"
            return Finding(Status.WARNING, "guard", message, f"to mask them, {server.enable}")

    # vLLM ignores unknown `vllm_xargs`, so a refusal that names ours comes from this package.
    refused = server.chat(vllm_xargs={NAME: "doctor"})
    if refused.status_code != 400 or f"vllm_xargs.{NAME} is" not in refused.text:
        fix = f"install harmony-guard beside vLLM, then {_ENABLE}; or run `harmony-guard gateway`"
        return Finding(Status.PROBLEM, "guard", "not loaded for this model", fix)
    asked = server.chat(vllm_xargs={NAME: Mode.GUARD})
    if not asked.is_success:
        return Finding(
            Status.PROBLEM, "guard", "off, and requests may not turn it on", server.enable
        )
    if NAME in server.json(asked):
        fix = f'{server.enable}; or send "vllm_xargs": {{"{NAME}": "guard"}}'
        return Finding(Status.PROBLEM, "guard", "installed, but off unless a request asks", fix)
    message = "only the logits processor is loaded, so nothing is repaired or reported"
    return Finding(Status.WARNING, "guard", message, f"for those, {server.enable}")


def _tool_calls(server: _Probe) -> Finding:
    flags = "; or add --enable-auto-tool-choice --tool-call-parser openai"
    fix = server.enable + ("" if server.is_gateway else flags)
    tools = [{"type": "function", "function": _TOOL}]
    response = server.chat(tools=tools, temperature=0, max_tokens=256)
    if not response.is_success:
        message = f"a request with a tool gave HTTP {response.status_code}: "
        message += server.error_message(response)
        return Finding(Status.PROBLEM, "tool calls", message, fix)
    match server.json(response):
        case {"choices": [{"message": {"tool_calls": [{"function": {"name": name}}, *_]}}]}:
            if name == _TOOL["name"]:
                return Finding(Status.OK, "tool calls", "they come through")
            message = f"a call to {_TOOL['name']} came through as one to {name!r}"
            return Finding(Status.PROBLEM, "tool calls", message, server.enable)
        case {"choices": [{"token_ids": tokens}]} if parse(_token_ids(tokens)).tool_calls:
            message = "the model wrote a call, and the server dropped it"
            return Finding(Status.PROBLEM, "tool calls", message, fix)
    message = "no call came back, and nothing shows that the model wrote one"
    return Finding(Status.UNKNOWN, "tool calls", message, f"if calls never come, {fix}")


def _token_ids(value: Any) -> list[int]:
    return value if isinstance(value, list) and all(type(item) is int for item in value) else []
