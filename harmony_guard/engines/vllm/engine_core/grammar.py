"""A guard as vLLM's scheduler drives it."""

from functools import lru_cache

import torch

from harmony_guard.decoding.guard import fill_row
from harmony_guard.engines.vllm.compat.engine import (
    StructuredOutputGrammar,
    StructuredOutputRequest,
)
from harmony_guard.protocol.rows import Bitmask
from harmony_guard.serving.checker import MaskStatus, TurnChecker


class Grammar(StructuredOutputGrammar):
    """One request's state in the engine. `watched` says that the front end wants statuses."""

    def __init__(self, checker: TurnChecker, watched: bool) -> None:
        self.checker, self._guard = checker, checker.guard
        self.structured: StructuredOutputRequest | None = None
        """What makes the scheduler mask the request. It is kept here while the mask is off."""
        self._watched = watched
        self._reported: MaskStatus | None = None

    @property
    def has_news(self) -> bool:
        return self._watched and self._reported != self.checker.status()

    def take_status(self) -> MaskStatus:
        self._reported = self.checker.status()
        return self._reported

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        if (mask := self.checker.mask()) is None:
            bitmask[batch_index] = -1
        else:
            fill_row(_as_array(bitmask)[batch_index], mask)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """Only drafts come through here, so a refusal is no failure."""
        count = self._guard.advance(tokens)
        if count < len(tokens):
            self.rollback(count)
        return count == len(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        count = self._guard.advance(tokens)
        self.rollback(count)
        return tokens[:count]

    def rollback(self, num_tokens: int) -> None:
        self._guard.truncate(self._guard.length - num_tokens)

    def is_terminated(self) -> bool:
        return self._guard.is_over

    def reset(self) -> None:
        self._guard.truncate(0)


@lru_cache(maxsize=1)
def _as_array(bitmask: torch.Tensor) -> Bitmask:
    """The scheduler keeps one bitmask, and indexing it as a tensor costs more than a mask."""
    return bitmask.numpy()
