"""What the model is to read, in Harmony's terms and no API's.

Chat's shape will not do: it cannot hold a preamble between two pieces of reasoning.
"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from harmony_guard.protocol.forms import Channel


class Role(StrEnum):
    DEVELOPER = "developer"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class PastMessage(NamedTuple):
    role: Role
    parts: tuple[str, ...]
    """Each is tokenised by itself."""
    channel: Channel | None = None
    tool: str | None = None
    """The address that a call goes to, or that a result comes from."""
    call_id: str | None = None
    is_json: bool = True
    """False for a call whose body is free text."""

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Alias(NamedTuple):
    """A function as its client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


class Conversation(NamedTuple):
    messages: Sequence[PastMessage] = ()
    instructions: str | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    """Functions, each with a `name`, and perhaps a `description`, `parameters` and `strict`."""
    builtin_tools: Sequence[str] = ()
    tool_choice: Any = "auto"
    response_format: Mapping[str, Any] | None = None
    """This and `tool_choice` are as chat has them, or as `TurnSpec` takes them."""
    effort: str | None = None
    """`low`, `medium` or `high`. None leaves it to the host."""
    is_open: bool = False
    """The last message is the start of the answer, and the model is to go on with it."""
    aliases: Mapping[str, Alias] = {}
    identity: str | None = None
    """What opens the system message, in place of "You are ChatGPT"."""

    @property
    def offer(self) -> dict[str, Any]:
        """As arguments of `TurnSpec`."""
        fields = ("tools", "builtin_tools", "tool_choice", "response_format")
        return {name: getattr(self, name) for name in fields}
