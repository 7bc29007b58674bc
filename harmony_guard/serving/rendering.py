"""`render`: a request's prompt and spec, for an engine or a trainer that we do not host."""

import reprlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from harmony_guard.apis.responses import STORED_ON_SERVER
from harmony_guard.apis.routes import APIS, api_at, api_of
from harmony_guard.apis.tools import HOSTED_TOOLS, hosted_types
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.serving.offer import read_offer
from harmony_guard.serving.prompt import Prompt


class Rendered:
    def __init__(self, prompt: Prompt) -> None:
        self.token_ids = prompt.tokens
        self.faults = prompt.fixes.to_json()
        """Each with its `kind`, and whether it was `fixed`."""
        self._conversation, self._options = prompt.conversation, prompt.options

    def __repr__(self) -> str:
        return f"Rendered(token_ids={reprlib.repr(self.token_ids)}, faults={self.faults})"

    @cached_property
    def spec(self) -> TurnSpec:
        """Raises SpecError if no turn can do what the request asks, though it has a prompt."""
        shown, options = self._conversation, self._options
        hosted_types(options.get(HOSTED_TOOLS, ()), shown.tools, shown.tool_choice)
        given = (options.get(name) for name in ("max_tokens", "thinking_token_budget"))
        room, budget = (None if each == -1 else each for each in given)  # That is no limit.
        return read_offer(shown.offer | {"max_tokens": room, "thinking_budget": budget}).checked()


def render(
    request: Mapping[str, Any],
    route: str | None = None,
    *,
    fix: bool = True,
    builtin_tools: Sequence[str] = (),
) -> Rendered:
    """The prompt of a chat, Responses or Messages body, as a server in mode `guard` has it.

    Args:
        route: such as `/v1/messages`. Without it, the body's fields tell which API it is for.
        fix: False gives stock vLLM's prompt.
        builtin_tools: as in `TurnSpec`.

    Raises:
        SpecError: the request is at fault.
    """
    if not isinstance(request, Mapping) or not request.keys() & {"messages", "input"}:
        raise SpecError("expected a request with `messages` or an `input`")
    if field := next((field for field in STORED_ON_SERVER if request.get(field)), None):
        raise SpecError(f"`{field}` refers to what a server has stored, which is not here to show")
    if (api := api_of(request) if route is None else api_at(str(route))) is None:
        raise SpecError(f"route is {route!r}; use one of {', '.join(each.path for each in APIS)}")
    return Rendered(Prompt(api, request, fix, TurnSpec(None, builtin_tools).builtin_tools))
