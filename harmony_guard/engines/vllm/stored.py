"""What a Responses request takes from those that vLLM has stored.

As in OpenAI's API, a follow-up has its own instructions and effort. As in vLLM, one that lists no
tools has those of the request before it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from openai_harmony import DeveloperContent, Message, Role, SystemContent

from harmony_guard.apis.items import referred_id
from harmony_guard.apis.request import Json
from harmony_guard.engines.vllm.compat import api

_items: WeakValueDictionary[str, Any] = WeakValueDictionary()
"""By id, for as long as vLLM's store keeps their response."""


def index(response: api.ResponsesResponse) -> None:
    _items.update((item.id, item) for item in response.output if item.id)


class Stored(NamedTuple):
    fields: Mapping[str, Any] = {}
    """Those of the body that come out otherwise with what is stored."""
    instructions: str | None = None
    """The previous request's."""

    @classmethod
    def find(cls, serving: api.OpenAIServingResponses, body: Json) -> "Stored":
        fields, items = {}, body.get("input")
        if _items and isinstance(items, list) and any(map(referred_id, items)):
            found = (_items.get(referred_id(item) or "", item) for item in items)
            fields["input"] = list(map(_plain, found))
        previous = serving.response_store.get(body.get("previous_response_id") or "")
        if previous and previous.tools and body.get("tools") is None:
            fields["tools"] = list(map(_plain, previous.tools))
        return cls(fields, previous.instructions if previous else None)

    def split(self, messages: Sequence[Message]) -> tuple[Sequence[Message], str | None]:
        """What a stored conversation opens with, and the text in that which is to be kept.

        A system message at the start of an `input` is shown there too, and it is history.
        """
        if messages[1:] and messages[1].author.role is Role.DEVELOPER:
            content = messages[1].content[0]
            text = content.instructions if isinstance(content, DeveloperContent) else None
            return messages[:2], None if (self.instructions or "").endswith(text or "") else text
        return messages[:1], None


def keep_date(system: Message, stored: Message) -> None:
    """It is that of the conversation's start."""
    now, then = system.content[0], stored.content[0]
    assert isinstance(now, SystemContent) and isinstance(then, SystemContent)
    now.conversation_start_date = then.conversation_start_date


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    return value.model_dump(mode="json", by_alias=True, exclude_none=True)
