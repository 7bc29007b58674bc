"""`/v1/messages`. vLLM serves it as a chat completion, and our writer makes the reply.

vLLM would make it of chat's reply, which has lost the order of a turn's messages.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from fastapi import Response

from harmony_guard.apis.body import dump
from harmony_guard.apis.messages import MessagesWriter
from harmony_guard.apis.reply import Failure, Finish, Head, Update, Writer
from harmony_guard.apis.request import given_fields
from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.api_server.client import GuardedClient
from harmony_guard.engines.vllm.compat import api
from harmony_guard.parsing.events import Event
from harmony_guard.parsing.turn import FinishReason

_TRANSFERS = ("kv_transfer_params", "ec_transfer_params")


def write_replies(served: api.OpenAIServingChat, client: GuardedClient, head: Head) -> None:
    """Chat's generators still run, for their errors, their logs and their usage."""
    unwritten: list[Event] = []
    client.on_events = unwritten.extend

    def new_writer(request: object, outputs: object, name: str, model: str, *_: Any) -> Writer:
        writer = MessagesWriter(head._replace(model=model, prompt=client.prompt))
        writer.id = name  # The one in vLLM's log, and in a capture.
        return writer

    def take(usage: Any = None) -> Update:
        """What has come since the last call. With chat's final `usage`, also the ending."""
        events = unwritten.copy()
        unwritten.clear()
        return Update(0, events, (), usage and _ending(client, usage))

    async def whole(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        writer, response = new_writer(*args), await stock(*args, **kwargs)
        if isinstance(response, api.ErrorResponse):
            return response
        handed_over = {name: getattr(response, name, None) for name in _TRANSFERS}
        body = dump(writer.reply([take(response.usage)]) | given_fields(handed_over))
        return _Written.model_construct(id=writer.id, body=body)

    async def streamed(*args: Any, **kwargs: Any) -> AsyncGenerator[bytes, None]:
        writer, usage = new_writer(*args), None
        async with aclosing(served.chat_completion_stream_generator_raw(*args, **kwargs)) as chunks:
            async for chunk in chunks:
                if isinstance(chunk, api.ErrorResponse):
                    yield writer.frame(writer.fail(Failure(chunk.error.code, chunk.error.message)))
                    return
                usage = chunk.usage
                if events := writer.write(take()):
                    yield writer.frame(events)
        yield writer.frame(writer.write(take(usage)))

    compat.wrap(served, "chat_completion_full_generator", whole)
    vars(served).update(chat_completion_stream_generator=streamed)


def _ending(client: GuardedClient, usage: Any) -> Finish:
    return Finish(
        FinishReason.STOP if client.finish_reason == "stop" else FinishReason.LENGTH,
        client.stop_reason if isinstance(client.stop_reason, str) else None,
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
