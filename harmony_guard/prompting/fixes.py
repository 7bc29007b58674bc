"""The faults of one prompt, and whether to fix them."""

from collections.abc import Iterator
from contextlib import contextmanager

from harmony_guard.protocol.prompt_faults import PromptFault


class Fixes:
    def __init__(self, is_on: bool = True) -> None:
        self.is_on = is_on
        self.found: dict[tuple[PromptFault, bool], None] = {}
        """Each kind with whether it was fixed, in the order in which they were met."""
        self._stock_refuses = False

    def apply(self, kind: PromptFault, stock_refuses: bool = False) -> bool:
        """Note a fault. True if the caller is to fix it, as it must where stock has no prompt."""
        self.found[kind, fixes := self.is_on or stock_refuses] = None
        return fixes

    @contextmanager
    def forced(self, stock_refuses: bool) -> Iterator[None]:
        """Like that argument of `apply`, for all that is met within."""
        was_on, self.is_on = self.is_on, self.is_on or stock_refuses
        yield
        self.is_on = was_on

    def cannot(self, kind: PromptFault, stock_refuses: bool = False) -> None:
        self.found[kind, False] = None
        self._stock_refuses |= stock_refuses

    @property
    def changed_prompt(self) -> bool:
        return self._stock_refuses or any(fixed for _, fixed in self.found)

    def to_json(self) -> list[dict[str, object]]:
        return [{"kind": kind.value, "fixed": fixed} for kind, fixed in self.found]
