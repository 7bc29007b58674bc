"""From a request's body to its prompt, with the faults that stock vLLM's would have."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import product
from typing import Any

from openai_harmony import Message

from harmony_guard.apis.routes import Api
from harmony_guard.prompting import messages
from harmony_guard.prompting.fixes import Fixes
from harmony_guard.prompting.history import History
from harmony_guard.prompting.tokens import refusing_bad_input, to_blocks, to_tokens
from harmony_guard.protocol.conversation import Conversation
from harmony_guard.protocol.errors import ContextError

Compose = Callable[[Conversation, Fixes], Sequence[Message]]


class Prompt:
    """Raises SpecError, as does `tokens`.

    Args:
        fix: False gives stock's prompt, wherever stock has one.
        compose: for a host that has a system message of its own, or stored messages.
        earlier_calls: the names of the calls in those, by their ids.
    """

    def __init__(
        self,
        api: Api,
        body: Mapping[str, Any],
        fix: bool,
        builtins: Sequence[str] = (),
        compose: Compose = messages.compose,
        earlier_calls: Mapping[str, str] | None = None,
    ) -> None:
        self.unfixed = partial(Prompt, api, body, False, builtins, compose, earlier_calls)
        self.fixes = Fixes(fix)
        with refusing_bad_input():
            conversation, self.options = api.read(
                body, History(self.fixes, builtins, earlier_calls)
            )
            self.conversation = conversation._replace(builtin_tools=builtins)
            self.messages = compose(self.conversation, self.fixes)

    @cached_property
    def tokens(self) -> list[int]:
        with refusing_bad_input():
            return to_tokens(self.messages, self.conversation.is_open)

    def within(self, context: int, room: int = 1) -> "Prompt":
        """Itself, unless only stock's prompt leaves `room` for the turn, or any room at all.

        Raises ContextError if neither does. A far longer prompt is not rendered to its end.
        """
        most = 2 * context  # An agent cuts its history by the excess that it is told of.
        lengths = {self: self._length(most)}
        if lengths[self] > context - room and self.fixes.is_on and self.fixes.changed_prompt:
            unfixed = self.unfixed()
            lengths[unfixed] = unfixed._length(most)
        for limit, (prompt, length) in product((context - room, context - 1), lengths.items()):
            if length <= limit:
                return prompt
        raise ContextError(lengths[self], context, is_exact=lengths[self] <= most)

    def count(self, context: int) -> int:
        """How many tokens it has, whether or not they fit."""
        with suppress(ContextError):
            return len(self.within(context).tokens)
        with refusing_bad_input():
            return sum(map(len, to_blocks(self.messages, self.conversation.is_open)))

    def _length(self, most: int) -> int:
        with refusing_bad_input():
            tokens = to_tokens(self.messages, self.conversation.is_open, most)
        if len(tokens) <= most:
            self.tokens = tokens
        return len(tokens)
