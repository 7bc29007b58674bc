"""What a compiled constraint offers."""

from collections.abc import Callable
from typing import Any, Protocol

from harmony_guard.protocol.rows import Bitmask


class Matcher(Protocol):
    """Follows one body. Either it is `complete`, or some token leads on towards that."""

    def fill(self, row: Bitmask) -> None:
        """Overwrite `row` with the ordinary tokens that may come next.

        Raises:
            RuntimeError: the step costs more than the engine allows. The matcher is then unusable.
        """

    def accept(self, token: int) -> bool:
        """Advance by an ordinary token. False leaves the state as it was. Raises as `fill` does."""

    def rollback(self, count: int) -> None:
        """Undo the last `count` accepted tokens."""

    @property
    def complete(self) -> bool:
        """Whether the body may end here."""


class TextMatcher(Matcher, Protocol):
    """A matcher that another can wrap, to give it text that the model did not write."""

    def accept_text(self, text: bytes) -> bool:
        """Like `accept`. For `rollback`, the text counts as one token."""

    def would_take(self, text: bytes) -> bool: ...


Layer = Callable[[Any], Matcher]
"""Wraps a matcher in one that also checks what no grammar can. Its tables are built already."""


class Compiled(Protocol):
    """Requests and threads share it. What one matcher does never changes another's answers."""

    @property
    def size(self) -> int:
        """About how many bytes it keeps alive."""

    def matcher(self) -> Matcher: ...
