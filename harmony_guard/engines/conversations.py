"""What both `chat` functions take, and how it becomes the first generation of each conversation."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from cachetools import LRUCache
from openai_harmony import Message

from harmony_guard.apis.request import Json, given_fields
from harmony_guard.apis.routes import CHAT
from harmony_guard.apis.tools import Toolbox
from harmony_guard.prompting.fixes import Fixes
from harmony_guard.prompting.messages import opening, past_message
from harmony_guard.prompting.tokens import Tokenised, refusing_bad_input
from harmony_guard.protocol.conversation import Conversation, Role
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.serving.planner import TurnRequest, plan
from harmony_guard.serving.prompt import Prompt
from harmony_guard.serving.retry import Generation
from harmony_guard.serving.settings import GuardSettings, PromptPolicy, Unenforceable

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]


class ChatArguments(NamedTuple):
    """`TurnSpec`'s, and more. The room left in the context caps `max_tokens`."""

    builtin_tools: Sequence[str] | None = None
    tool_choice: str | Mapping[str, Any] | None = "auto"
    response_format: Mapping[str, Any] | None = None
    max_tokens: int | None = 4096
    answer_reserve: int | None = None
    thinking_budget: int | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    parallel_tool_calls: bool = True
    guard: bool = True
    """False leaves the mask and the budget off. The turns are still parsed."""
    sampling: str | None = None
    unoffered: str | None = None
    prompt: str | None = None
    """These three are as a server's settings, and have their defaults."""

    @classmethod
    def take(cls, arguments: dict[str, Any]) -> Self:
        """Leaves those that are the engine's."""
        return cls(**{name: arguments.pop(name) for name in cls._fields if name in arguments})

    def settings(self, host: GuardSettings) -> GuardSettings:
        own = host.with_values(
            mode="guard" if self.guard else "repair",
            sampling=self.sampling,
            unoffered=self.unoffered,
            prompt=self.prompt or host.prompt or PromptPolicy.FIX,
        )
        reserve = host.reserve if self.answer_reserve is None else self.answer_reserve
        return own._replace(reserve=reserve, unenforceable=Unenforceable.REJECT)


class Start(NamedTuple):
    number: int
    body: Json
    """The conversation as a request for a chat completion."""
    generation: Generation
    faults: list[dict[str, object]]


class Conversations:
    """Renders them all, so that a SpecError comes before anything has run.

    Args:
        request: has the settings, and what only the engine knows.
    """

    def __init__(
        self,
        messages: Any,
        tools: Any,
        given: ChatArguments,
        request: TurnRequest,
        context: int,
    ) -> None:
        self.context, self._max_tokens = context, given.max_tokens or context
        arguments = given._asdict() | {"tools": read_tools(tools)}
        offer = {name: arguments[name] for name in TurnSpec().to_dict()}
        self._builtins = TurnSpec(**offer).builtin_tools  # With no mask, a fault is refused too.
        request = request._replace(arguments=offer, can_retry=True, is_literal=True)
        self._plan = plan(
            request._replace(parallel_calls=given.parallel_tool_calls, compiles_schemas=given.guard)
        )
        functions = [t for t in offer["tools"] or () if t.get("type", "function") == "function"]
        shown = ("response_format", "reasoning_effort", "continue_final_message", "max_tokens")
        self._body = given_fields({name: getattr(given, name) or None for name in shown})
        self._body |= {"tools": functions, "tool_choice": given.tool_choice} if functions else {}
        self._toolbox = Toolbox(functions)
        self._openings = LRUCache[object, tuple[Tokenised, Fixes]](64)

        is_batch = _is_list(messages) and any(isinstance(m, list | tuple) for m in messages)
        self.starts = []
        for index, each in enumerate(messages if is_batch else [messages]):
            try:
                self.starts.append(self._start(index, each))
            except SpecError as error:
                raise SpecError(f"conversation {index}: {error}") if is_batch else error from None

    def _start(self, number: int, messages: Any) -> Start:
        if not (_is_list(messages) and all(isinstance(each, Mapping) for each in messages)):
            raise SpecError("messages must be a list of dicts, or a list of such lists")
        body, fix = self._body | {"messages": messages}, self._plan.settings.fixes_prompt
        read = body | {"tools": self._toolbox}
        prompt = Prompt(CHAT, read, fix, self._builtins, self._compose).within(self.context)
        room = min(self._max_tokens, self.context - len(prompt.tokens))
        generation = Generation(self._plan.for_prompt(prompt.tokens, room), prompt.tokens, room)
        return Start(number, body, generation, prompt.fixes.to_json())

    def _compose(self, shown: Conversation, fixes: Fixes) -> list[Message]:
        """The engine is idle meanwhile. Tools are slow to render, and most prompts open alike."""
        later = (each.text for each in shown.messages if each.role is Role.DEVELOPER)
        key = (fixes.is_on, shown.effort, shown.instructions, *later)
        if key not in self._openings:
            own = Fixes(fixes.is_on)
            self._openings[key] = Tokenised.of(opening(shown, own), 2 * self.context), own
        first, own = self._openings[key]
        fixes.found |= own.found
        return [first, *map(past_message, shown.messages)]


def read_tools(tools: Any) -> Any:
    """As a server would get them: plain JSON, with a schema in place of each Python function."""
    if not isinstance(tools, list | tuple):
        return tools
    described = [
        _describe(each, index) if callable(each) else each for index, each in enumerate(tools)
    ]
    with refusing_bad_input():
        return json.loads(json.dumps(described, default=dict))


def _describe(function: Callable[..., Any], index: int) -> Json:
    from transformers.utils import chat_template_utils as library

    try:
        return library.get_json_schema(function)
    except Exception as error:  # It has several of its own, and lets others through.
        raise SpecError(f"tools[{index}]: {error}") from None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0
