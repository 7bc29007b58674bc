"""A running server, asked as a client would ask it. It gets four short chat requests at most."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx

from harmony_guard.connection import KEY_VARIABLE, may_use_proxy, read_key, root_of
from harmony_guard.doctor.findings import CannotCheckError, Finding, Status
from harmony_guard.engines.vllm.options import NAME, Mode
from harmony_guard.parsing import parse
from harmony_guard.protocol.prompt import open_message

_TIMEOUT = httpx.Timeout(120, connect=10)
_ENABLE = f"start vLLM with --structured-outputs-config.backend {NAME}, and no HARMONY_GUARD_MODE"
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
    """Raises CannotCheckError if it does not answer as an OpenAI-compatible server."""
    try:
        root, key = root_of(url), read_key()
    except ValueError as error:
        raise CannotCheckError(str(error)) from None
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(
        base_url=root.copy_with(query=None),
        params=root.params,
        headers=headers,
        timeout=_TIMEOUT,
        trust_env=may_use_proxy(root),
    ) as http:
        server = _Server(http, key, model)
        reply = server.body(server.chat())
        yield _prompt_format(server, reply)
        yield _guard(server, reply)
        yield _tool_calls(server)


class _Server:
    def __init__(self, http: httpx.Client, key: str, model: str | None) -> None:
        self._http, self._key = http, key
        self.model = model or self._first_model()

    def chat(self, **fields: Any) -> httpx.Response:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
            "max_tokens": 16,
            "return_token_ids": True,
        }
        return self._send("POST", "/v1/chat/completions", json=body | fields)

    def body(self, response: httpx.Response) -> dict[str, Any]:
        """The JSON object of a response that must have succeeded."""
        path = response.url.path
        if not response.is_success:
            raise CannotCheckError(f"{path} gave {self.refusal(response)}")
        with suppress(ValueError):
            if isinstance(body := response.json(), dict):
                return body
        raise CannotCheckError(f"{path} gave no JSON object; is this an OpenAI-compatible server?")

    def refusal(self, response: httpx.Response) -> str:
        text = response.text.replace(self._key, "[the API key]") if self._key else response.text
        return f"HTTP {response.status_code}: {text[:300]}"

    def _first_model(self) -> str:
        listed = self.body(self._send("GET", "/v1/models")).get("data")
        cards = (
            [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
        )
        # vLLM lists each alias and each LoRA adapter, with the base model's own names first.
        if cards and isinstance(name := cards[0].get("id"), str):
            return name
        raise CannotCheckError("the server lists no model; name one with --model")

    def _send(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        try:
            response = self._http.request(method, path, **arguments)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise CannotCheckError(
                f"no answer from the server ({type(error).__name__}: {error}). "
                "Check the URL, and that it has finished starting"
            ) from None
        if response.status_code in (401, 403):
            raise CannotCheckError(
                f"the server gave HTTP {response.status_code}; put its key in {KEY_VARIABLE}"
            )
        return response


def _prompt_format(server: _Server, reply: dict[str, Any]) -> Finding:
    prompt = _token_ids(reply.get("prompt_token_ids"))
    if not prompt:
        message = "the server does not return token ids, so its prompts cannot be checked"
        return Finding(Status.WARNING, "model", message, "run doctor on the model's folder too")
    if open_message(prompt) is None:
        message = f"the prompts of {server.model} are not in the Harmony format"
        return Finding(Status.PROBLEM, "model", message, "serve gpt-oss, or name it with --model")
    return Finding(Status.OK, "model", f"the prompts of {server.model} are in the Harmony format")


def _guard(server: _Server, reply: dict[str, Any]) -> Finding:
    match reply.get(NAME):
        case {"mode": Mode.GUARD}:
            return Finding(Status.OK, "guard", "active for every request")
        case {"mode": mode}:
            message = f"requests run in mode {mode}, which has no mask"
            return Finding(Status.PROBLEM, "guard", message, _ENABLE)

    # vLLM ignores unknown `vllm_xargs`, so a refusal that names ours comes from this package.
    refused = server.chat(vllm_xargs={NAME: "doctor"})
    if refused.status_code != 400 or f"vllm_xargs.{NAME} is" not in refused.text:
        fix = f"install harmony-guard beside vLLM, then {_ENABLE}"
        return Finding(Status.PROBLEM, "guard", "not loaded for this model", fix)
    asked = server.chat(vllm_xargs={NAME: Mode.GUARD})
    if not asked.is_success:
        return Finding(Status.PROBLEM, "guard", "off, and requests may not turn it on", _ENABLE)
    if NAME in server.body(asked):
        fix = f'{_ENABLE}; or send "vllm_xargs": {{"{NAME}": "guard"}}'
        return Finding(Status.PROBLEM, "guard", "installed, but off unless a request asks", fix)
    message = "only the logits processor is loaded, so nothing is repaired or reported"
    return Finding(Status.WARNING, "guard", message, f"for those, {_ENABLE}")


def _tool_calls(server: _Server) -> Finding:
    fix = f"{_ENABLE}; or add --enable-auto-tool-choice --tool-call-parser openai"
    tools = [{"type": "function", "function": _TOOL}]
    response = server.chat(tools=tools, temperature=0, max_tokens=256)
    if not response.is_success:
        message = f"a request with a tool gave {server.refusal(response)}"
        return Finding(Status.PROBLEM, "tool calls", message, fix)
    match server.body(response):
        case {"choices": [{"message": {"tool_calls": [{"function": {"name": name}}, *_]}}]}:
            if name == _TOOL["name"]:
                return Finding(Status.OK, "tool calls", "they come through")
            message = f"a call to {_TOOL['name']} came through as one to {name!r}"
            return Finding(Status.PROBLEM, "tool calls", message, _ENABLE)
        case {"choices": [{"token_ids": tokens}]} if parse(_token_ids(tokens)).tool_calls:
            message = "the model wrote a call, and the server dropped it"
            return Finding(Status.PROBLEM, "tool calls", message, fix)
    message = "no call came back, and nothing shows that the model wrote one"
    return Finding(Status.UNKNOWN, "tool calls", message, f"if calls never come, {fix}")


def _token_ids(value: Any) -> list[int]:
    return value if isinstance(value, list) and all(type(item) is int for item in value) else []
