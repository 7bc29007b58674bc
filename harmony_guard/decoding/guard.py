"""The guard: a small phase machine that masks one turn.

    header --<|message|>--> body --<|end|>--> header ...
                                 --<|return|> or <|call|>--> finished

A phase knows which tokens may come next, as a row, and can take tokens back. The guard judges
every token by the current row alone, so `accept` and `fill_mask` cannot disagree. Near a
deadline of the budget, it narrows that row first.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from harmony_guard.decoding import json_object
from harmony_guard.decoding.bodies import Bodies
from harmony_guard.decoding.budget import Budget
from harmony_guard.decoding.header import HeaderPhase, headers
from harmony_guard.decoding.header_lengths import Lengths
from harmony_guard.decoding.text import TextPhase
from harmony_guard.protocol import rows
from harmony_guard.protocol.errors import PromptError
from harmony_guard.protocol.forms import MAX_ASIDES, Kind
from harmony_guard.protocol.prompt import open_message
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import LOGITS_WIDTH, TOKENIZER_SIZE, Marker

_PHASE_ENDS = frozenset(map(int, (Marker.MESSAGE, Marker.END, Marker.RETURN, Marker.CALL)))
_SHAPE, _INT32 = (rows.WORDS,), np.dtype(np.int32)
_NO_BUDGET = Budget(TurnSpec())


class _Phase(Protocol):
    def row(self) -> rows.Bitmask: ...
    def push(self, token: int) -> rows.Bitmask: ...
    def pop(self, count: int) -> None: ...


class _Finished(NamedTuple):
    stop_token: int

    def row(self) -> rows.Bitmask:
        return rows.only(self.stop_token)

    def push(self, token: int) -> rows.Bitmask:
        raise AssertionError("a finished turn takes no token")

    def pop(self, count: int) -> None:
        raise AssertionError("a finished turn holds no token of its own")


class _Stage(NamedTuple):
    """A phase, and where the turn stood when it began."""

    phase: _Phase
    start: int
    asides: int = 0
    spent: int = 0
    """Tokens of text in those asides."""
    is_aside: bool = False


class Guard:
    """Says which tokens keep one turn well-formed. Use it from one thread at a time.

    Args:
        spec: what the turn may do. The default is plain chat.
        prompt: the prompt's token ids, if it may end inside the assistant's message. The
            guard then goes on from there. Without it, `<|start|>assistant` is assumed.

    Raises:
        SpecError: the spec cannot be enforced, or the prompt cannot be continued.
    """

    def __init__(self, spec: TurnSpec | None = None, *, prompt: Sequence[int] | None = None):
        spec = spec or TurnSpec()
        self._may_answer = spec.may_answer
        self._bodies = Bodies(spec)
        self._headers = headers(spec.may_answer, spec.may_call)
        json_object.prepare()

        written = [] if prompt is None else open_message(prompt)
        if written is None:
            raise PromptError(
                "the prompt does not end in an assistant's turn in the Harmony format"
            )
        self._row: rows.Bitmask
        self._position = -len(written)
        self._budget = _NO_BUDGET  # What is written already is not the budget's to refuse.
        self._stages = [_Stage(HeaderPhase(self._headers, prompt is None), self._position)]
        self._enter()
        if not all(map(self.accept, written)):
            raise PromptError("the prompt ends in a message that the grammar does not allow")
        self._budget = Budget(spec)
        self._enter()

    @property
    def finished(self) -> bool:
        """Whether the turn's stop token has been accepted."""
        return type(self._phase) is _Finished

    def fill_mask(self, row: rows.Bitmask) -> None:
        """Overwrite `row`, an `int32[ceil(width / 32)]`, with the tokens that may come next.

        The mask is never empty. That of a finished turn holds its stop token, as padding.
        """
        fill_row(row, self._row)

    def accept(self, token_id: int) -> bool:
        """Advance by one token. False if it is not allowed, and then nothing has changed."""
        token = operator.index(token_id)
        # `rows.allows`, written out: the call would be a tenth of the whole step.
        if not (0 <= token < LOGITS_WIDTH and self._row.item(token >> 5) >> (token & 31) & 1):
            return False
        if token not in _PHASE_ENDS:
            self._row = self._phase.push(token)
            self._position += 1
            if self._position >= self._tight_from:
                self._row = self._tight_row()
        elif self.finished:
            return False
        else:
            self._stages.append(self._stage_after(token))
            self._position += 1
            self._enter()
        return True

    def rollback(self, n: int) -> None:
        """Take back the last `n` accepted tokens."""
        if not 0 <= n <= self._position:
            raise ValueError(f"cannot roll back {n} tokens: {self._position} have been accepted")
        target = self._position - n
        while self._stages[-1].start > target:
            self._position = self._stages.pop().start - 1
        if self._position > target:
            self._stages[-1].phase.pop(self._position - target)
        self._position = target
        self._enter()

    def _stage_after(self, token: int) -> _Stage:
        phase, start, asides, spent, _ = self._stages[-1]
        following = self._position + 1
        if isinstance(phase, HeaderPhase):
            header = phase.header()
            body = self._bodies.phase(header)
            return _Stage(body, following, asides, spent, header.kind is Kind.ASIDE)
        if token == Marker.END:
            spent += self._position - start
            return _Stage(HeaderPhase(self._headers, opened=False), following, asides + 1, spent)
        return _Stage(_Finished(token), following)

    def _enter(self) -> None:
        """Make the last stage the current one, and find where the budget starts to bind it."""
        stage = self._stages[-1]
        self._phase = stage.phase
        if isinstance(stage.phase, HeaderPhase):
            self._tight_from = min(self._header_ends()) - self._headers.lengths.longest
        elif stage.is_aside:
            self._tight_from = self._budget.aside_end(stage.start, stage.spent)
        else:
            self._tight_from = math.inf
        tight = self._position >= self._tight_from
        self._row = self._tight_row() if tight else stage.phase.row()

    def _header_ends(self) -> Lengths:
        stage = self._stages[-1]
        may_aside = stage.asides < MAX_ASIDES
        aside = self._budget.aside_header_end(stage.spent) if may_aside else -math.inf
        return Lengths(aside, self._budget.last_header_end)

    def _tight_row(self) -> rows.Bitmask:
        if isinstance(self._phase, TextPhase):
            return self._phase.closing_row()
        assert isinstance(self._phase, HeaderPhase)
        aside, last = self._header_ends()
        row = self._phase.row_within(Lengths(aside - self._position, last - self._position))
        reasoning_is_over = not self._budget.fits_aside(self._position - 1, self._stages[-1].spent)
        if reasoning_is_over and self._may_answer:
            # A model that writes `analysis` most likely means to reason on. Only a call could
            # follow it now, and the mask must not make one up.
            return self._phase.without_analysis(row)
        return row


def warm_up() -> None:
    """Build the tables that all guards share, so that no request waits the seconds it takes."""
    Guard(TurnSpec(response_format={"type": "choice", "choice": ["warm"]}, max_tokens=8))


def current_row(guard: Guard) -> rows.Bitmask:
    """The guard's mask without a copy, for the package's own maskers. Do not write to it."""
    return guard._row


def fill_row(row: rows.Bitmask, mask: rows.Bitmask) -> None:
    """Copy a mask into a row of the model's own width."""
    if row.shape == _SHAPE and row.dtype is _INT32:
        row[...] = mask
        return
    if row.ndim != 1 or row.dtype not in (np.int32, np.uint32) or len(row) * 32 < TOKENIZER_SIZE:
        raise ValueError(
            f"a mask is one row of int32 with a bit for each of at least {TOKENIZER_SIZE} "
            f"tokens, not {row.dtype} of shape {row.shape}"
        )
    row[: rows.WORDS] = mask[: len(row)].view(row.dtype)
    row[rows.WORDS :] = 0
