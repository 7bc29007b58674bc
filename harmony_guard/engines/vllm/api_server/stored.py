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
    chain: Sequence[api.ResponsesResponse] = ()
    """The responses before this one, from the latest."""

    @classmethod
    def find(cls, serving: api.OpenAIServingResponses, body: Json) -> "Stored":
        fields, items = {}, body.get("input")
        if _items and isinstance(items, list) and any(map(referred_id, items)):
            found = (_items.get(referred_id(item) or "", item) for item in items)
            fields["input"] = list(map(_plain, found))
        chain: dict[str, api.ResponsesResponse] = {}
        name = body.get("previous_response_id") or ""
        while name in serving.response_store and name not in chain:  # A client may choose ids.
            previous = chain[name] = serving.response_store[name]
            name = previous.previous_response_id or ""
        responses = list(chain.values())
        if responses and responses[0].tools and body.get("tools") is None:
            fields["tools"] = list(map(_plain, responses[0].tools))
        return cls(fields, responses)

    def split(self, messages: Sequence[Message]) -> tuple[Sequence[Message], str | None]:
        """What a stored conversation opens with, and the text in that which is to be kept.

        A system message at the start of an `input` is shown there too, and it is history.
        """
        if messages[1:] and messages[1].author.role is Role.DEVELOPER:
            content = messages[1].content[0]
            text = content.instructions if isinstance(content, DeveloperContent) else None
            sent = (each.instructions or "" for each in self.chain)
            return messages[:2], None if any(each.endswith(text or "") for each in sent) else text
        return messages[:1], None

    def carry_over(self, old: Message, new: Message, has_effort: bool) -> None:
        """Between system messages: the conversation's date, and an effort that its history set."""
        then, now = old.content[0], new.content[0]
        assert isinstance(now, SystemContent) and isinstance(then, SystemContent)
        now.conversation_start_date = then.conversation_start_date
        if not (has_effort or any(each.instructions or each.reasoning for each in self.chain)):
            now.reasoning_effort = then.reasoning_effort


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    return value.model_dump(mode="json", by_alias=True, exclude_none=True)
