"""A guard as vLLM's scheduler drives it."""

from functools import lru_cache

import torch

from harmony_guard.decoding.follower import Follower
from harmony_guard.decoding.guard import Guard, fill_row
from harmony_guard.engines.vllm.channels import Note
from harmony_guard.engines.vllm.compat.engine import StructuredOutputGrammar
from harmony_guard.protocol.rows import Bitmask
from harmony_guard.serving import log


class Grammar(StructuredOutputGrammar):
    def __init__(self, guard: Guard | None, watched: bool, failure: str | None = None) -> None:
        self._follower = Follower(guard, log.warn_of_lost_mask)
        self._follower.failure = failure
        self._watched = watched
        self._noted: Note | None = None

    def commit(self, tokens: list[int]) -> None:
        """Past a sampled token that is illegal, the parser serves a client better than a 500."""
        if self._follower.advance(tokens) < len(tokens):
            self._follower.abandon()

    def take_note(self) -> Note | None:
        """A note for the front end, unless it has had the same one."""
        if not self._watched or (self._noted and self._noted.failure == self._follower.failure):
            return None
        self._noted = Note(self._follower.failure)
        return self._noted

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        if (mask := self._follower.mask()) is None:
            bitmask[batch_index] = -1
        else:
            fill_row(_as_array(bitmask)[batch_index], mask)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """Only drafts come through here, so a refusal is no failure."""
        count = self._follower.advance(tokens)
        if count < len(tokens):
            self.rollback(count)
        return count == len(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        count = self._follower.advance(tokens)
        self.rollback(count)
        return tokens[:count]

    def rollback(self, num_tokens: int) -> None:
        self._follower.truncate(self._follower.length - num_tokens)

    def is_terminated(self) -> bool:
        return self._follower.is_over

    def reset(self) -> None:
        self._follower.truncate(0)


@lru_cache(maxsize=1)
def _as_array(bitmask: torch.Tensor) -> Bitmask:
    """The scheduler keeps one bitmask, and indexing it as a tensor costs more than a mask."""
    return bitmask.numpy()
