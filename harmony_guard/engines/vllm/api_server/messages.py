"""`/v1/messages`. vLLM serves it as a chat completion, and our writer makes the reply.

vLLM would make it of chat's reply, which has lost the order of a turn's messages.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from fastapi import Response

from harmony_guard.apis.body import dump
from harmony_guard.apis.messages import MessagesWriter
from harmony_guard.apis.reply import Failure, Finish, Head, Update
from harmony_guard.apis.request import given_fields
from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.api_server.client import GuardedClient
from harmony_guard.engines.vllm.api_server.joining import Outputs
from harmony_guard.engines.vllm.channels import ReadTokens
from harmony_guard.engines.vllm.compat import api
from harmony_guard.parsing.events import Event
from harmony_guard.parsing.turn import FinishReason

_TRANSFERS = ("kv_transfer_params", "ec_transfer_params")


def write_replies(served: api.OpenAIServingChat, client: GuardedClient, head: Head) -> None:
    """Chat's generators still run, for their errors, their logs and their usage."""

    async def whole(stock: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
        tap = _Tap(client, head, *args)
        response = await stock(request, tap.outputs(), *args[1:], **kwargs)
        if isinstance(response, api.ErrorResponse):
            return response
        handed_over = {name: getattr(response, name, None) for name in _TRANSFERS}
        body = dump(tap.writer.reply([tap.take(response.usage)]) | given_fields(handed_over))
        return _Written.model_construct(id=tap.writer.id, body=body)

    async def streamed(request: Any, *args: Any, **kwargs: Any) -> AsyncGenerator[bytes, None]:
        tap, usage = _Tap(client, head, *args), None
        chunks = served.chat_completion_stream_generator_raw(
            request, tap.outputs(), *args[1:], **kwargs
        )
        async with aclosing(chunks):
            async for chunk in chunks:
                if isinstance(chunk, api.ErrorResponse):
                    failure = Failure(chunk.error.code, chunk.error.message)
                    yield tap.writer.frame(tap.writer.fail(failure))
                    return
                usage = chunk.usage
                if events := tap.writer.write(tap.take()):
                    yield tap.writer.frame(events)
        yield tap.writer.frame(tap.writer.write(tap.take(usage)))

    compat.wrap(served, "chat_completion_full_generator", whole)
    vars(served).update(chat_completion_stream_generator=streamed)


class _Tap:
    """Takes the events from the outputs, on their way to chat's generator."""

    def __init__(
        self, client: GuardedClient, head: Head, outputs: Outputs, name: str, model: str, *_: Any
    ) -> None:
        self._client, self._outputs = client, outputs
        self._events: list[Event] = []
        self.writer = MessagesWriter(head._replace(model=model, prompt=client.prompt))
        self.writer.id = name  # The one in vLLM's log, and in a capture.

    async def outputs(self) -> Outputs:
        async with aclosing(self._outputs):
            async for output in self._outputs:
                (self._last,) = output.outputs
                assert isinstance(self._last.token_ids, ReadTokens)
                self._events += self._last.token_ids.events
                yield output

    def take(self, usage: Any = None) -> Update:
        """What has come since the last call. With chat's final `usage`, also the ending."""
        events, self._events = self._events, []
        return Update(0, events, (), usage and self._ending(usage))

    def _ending(self, usage: Any) -> Finish:
        client, stop = self._client, self._last.stop_reason
        return Finish(
            FinishReason.STOP if self._last.finish_reason == "stop" else FinishReason.LENGTH,
            stop if isinstance(stop, str) else None,
            usage.completion_tokens + client.withheld,
            client.report.to_json(),
            cached=getattr(usage.prompt_tokens_details, "cached_tokens", None),
        )


class _Written(api.AnthropicMessagesResponse):
    body: bytes

    def model_dump(self, **_: Any) -> Any:
        return self.body


def respond(stock: Callable[..., Response], content: Any, **rest: Any) -> Response:
    """In place of the route's `JSONResponse`, which would round numbers and refuse `1e999`."""
    if isinstance(content, bytes):
        return Response(content, media_type="application/json")
    return stock(content, **rest)
