"""What the three APIs have in common on the way out."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

from harmony_guard.apis.body import dump
from harmony_guard.apis.request import Json
from harmony_guard.parsing.events import Closed, Delta, Event, Opened
from harmony_guard.parsing.turn import FinishReason, Message, Part
from harmony_guard.protocol.conversation import Conversation
from harmony_guard.protocol.errors import ContextError, SpecError

REPORT = "harmony_guard"
"""The field of a reply, or of a stream's last event, that holds our report."""


class Head(NamedTuple):
    """What a reply takes from its request."""

    model: str
    prompt: Sequence[int]
    conversation: Conversation = Conversation()
    n: int = 1
    include_reasoning: bool = True
    include_usage: bool = False
    parallel_tool_calls: bool = True
    return_token_ids: bool = False
    body: Mapping[str, Any] = {}


class Finish(NamedTuple):
    reason: FinishReason
    stop_string: str | None
    sampled: int
    """In all choices so far, as is the report."""
    report: Json
    reasoning: int = 0
    """Of the sampled tokens: see `ReasoningCount`."""
    cached: int | None = None
    """Of the prompt's tokens, if the engine tells."""


class ReasoningCount:
    """The tokens in the bodies of reasoning, and as in stock vLLM, in those of calls."""

    def __init__(self) -> None:
        self.total, self._counts, self._position = 0, True, -1

    def follow(self, event: Event) -> bool:
        """True for the first delta of a token."""
        if isinstance(event, Opened):
            self._counts, self._position = event.part is not Part.CONTENT, -1
        elif isinstance(event, Delta) and event.position > self._position:
            self.total, self._position = self.total + self._counts, event.position
            return True
        return False


class Update(NamedTuple):
    """What a few more tokens add to one choice. The choices come one after the other."""

    choice: int
    events: Sequence[Event]
    tokens: Sequence[int]
    ending: Finish | None = None


class Failure(NamedTuple):
    status: int
    message: str
    overflow: tuple[int, int] | None = None
    """If the prompt does not fit: its length, and the context's."""

    @classmethod
    def of(cls, error: SpecError) -> Self:
        overflow = error.lengths if isinstance(error, ContextError) else None
        return cls(400, f"harmony-guard: {error}", overflow)


class Writer(ABC):
    """For one request. Either `write` each step to a stream, or give them all to `reply`."""

    id_prefix: ClassVar[str]
    names_events: ClassVar[bool] = True
    """Each server-sent event has its `type` in an `event:` line, and no `[DONE]` follows."""

    def __init__(self, head: Head) -> None:
        self.head, self.id = head, new_id(self.id_prefix)

    @abstractmethod
    def write(self, step: Update) -> list[Json]:
        """The events of a stream."""

    @abstractmethod
    def reply(self, steps: Sequence[Update]) -> Json:
        """All of it at once, for `body.dump` to write."""

    @staticmethod
    @abstractmethod
    def error(failure: Failure) -> Json:
        """The body of an HTTP error."""

    @classmethod
    def frame(cls, events: Sequence[Json]) -> bytes:
        """As server-sent events."""
        names = (f"event: {each['type']}\n" if cls.names_events else "" for each in events)
        return b"".join(
            b"%bdata: %b\n\n" % (name.encode(), dump(event))
            for name, event in zip(names, events, strict=True)
        )

    def fail(self, failure: Failure) -> list[Json]:
        """The events that end a stream."""
        return [self.error(failure)]

    def admit(self, opened: Opened | Message) -> bool:
        """Whether the client gets a message. Ask once for each, in order."""
        return self.head.include_reasoning or opened.part is not Part.REASONING

    def admitted(self, steps: Sequence[Update]) -> Iterator[Message]:
        """The client's calls, and its messages that have new text, less what was prefilled."""
        texts = []
        for event in (event for step in steps for event in step.events):
            if isinstance(event, Delta):
                texts.append(event.text)
            elif isinstance(event, Closed):
                text, texts = "".join(texts), []
                if (text or event.message.recipient) and self.admit(event.message):
                    yield replace(event.message, text=text)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
