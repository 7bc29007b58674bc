"""The guard: a small phase machine that masks one turn.

    header --<|message|>--> body --<|end|>--> header ...
                                 --<|return|> or <|call|>--> finished

A phase can check one token, list all that may come next as a row, and take tokens back. Checking
builds no row, and tests hold the two equal. Near a deadline of the budget the guard narrows the
row, and judges by that.
"""

import copy
import math
import operator
from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from harmony_guard.decoding import json_object, utf8
from harmony_guard.decoding.bodies import Bodies
from harmony_guard.decoding.budget import Budget
from harmony_guard.decoding.header import HeaderPhase, Headers, headers
from harmony_guard.decoding.header_lengths import HeaderEnds
from harmony_guard.decoding.text import TextPhase
from harmony_guard.decoding.utf8 import BOUNDARY
from harmony_guard.protocol import rows
from harmony_guard.protocol.errors import PromptError
from harmony_guard.protocol.forms import MAX_ASIDES, OPENING, Kind, to_tokens
from harmony_guard.protocol.policy import NO_POLICY, Policy, Unoffered
from harmony_guard.protocol.prompt import open_message
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, TOKENIZER_SIZE, Marker

_SHAPE, _INT32 = (rows.WORDS,), np.dtype(np.int32)
_OPENING = to_tokens(OPENING)
_LONG_NAME, _MAX_OPEN_HEADER = 64, 1024
"""In tokens. An open recipient has no end of its own."""
_RUN = 1024
_FAR = 2**29
"""As a position. Python compares small integers faster than an integer with infinity."""
_NO_BUDGET = Budget(TurnSpec())


class _Phase(Protocol):
    @property
    def closer(self) -> Marker: ...
    @property
    def is_whole(self) -> bool: ...
    def row(self) -> rows.Bitmask: ...
    def push(self, token: int) -> bool: ...
    def pop(self, count: int) -> None: ...
    def fork(self) -> "_Phase": ...


class _Finished(NamedTuple):
    closer: Marker
    is_whole: bool = False

    def row(self) -> rows.Bitmask:
        return rows.only(self.closer)

    def push(self, token: int) -> bool:
        return False

    def pop(self, count: int) -> None:
        raise AssertionError("a finished turn holds no token of its own")

    def fork(self) -> "_Finished":
        return self


class _Stage(NamedTuple):
    """A phase, and where the turn stood when it began."""

    phase: _Phase
    start: int
    messages: int = 0
    """Those of reasoning, and preambles, which count as reasoning throughout."""
    spent: float = 0
    """Tokens of text in those messages. Infinite after a loop, which ends all reasoning."""
    is_reasoning: bool = False
    is_withheld: bool = False


class Guard:
    """Says which tokens keep one turn well-formed. Use it from one thread at a time.

    Args:
        spec: what the turn may do. The default is plain chat.
        prompt: the prompt's token ids, if it may end inside the assistant's message. The
            guard then goes on from there. Without it, `<|start|>assistant` is assumed.
        open_recipient: let a call name any tool. Otherwise a model that wants one which is not
            on offer is steered into one that is.

    Raises:
        SpecError: the spec cannot be enforced, or the prompt cannot be continued.
    """

    def __init__(
        self,
        spec: TurnSpec | None = None,
        *,
        prompt: Sequence[int] | None = None,
        open_recipient: bool = False,
        _policy: Policy = NO_POLICY,
    ):
        spec = self._spec = spec or TurnSpec()
        self._bodies = Bodies(spec, _policy)
        self._withholds = _policy.unoffered is Unoffered.RETRY
        is_open = open_recipient or _policy.opens_recipient
        self._closed = headers(spec.may_answer, spec.may_call)
        self._open = headers(spec.may_answer, spec.may_call.opened()) if is_open else None
        json_object.prepare()

        written = [] if prompt is None else open_message(prompt)
        if written is None:
            raise PromptError(
                "the prompt does not end in an assistant's turn in the Harmony format"
            )
        self._row: rows.Bitmask | None
        self._same_row_until: int
        """Up to this position, a token of whole characters only needs to be added to `_text`."""
        self._text, self._after_boundary = array("I"), utf8.tables().following[BOUNDARY]
        self._position = -len(written)
        self._budget = _NO_BUDGET  # What is written already is not the budget's to refuse.
        budget = Budget(spec)
        is_fresh = len(written) <= len(_OPENING)
        first = self._headers(not is_fresh or budget.fits_reasoning(0, 0))
        self._stages = [
            _Stage(HeaderPhase(first, prompt is None), self._position, _policy.earlier_messages)
        ]
        self._enter()
        if not self._follow(written):
            raise PromptError("the prompt ends in a message that the grammar does not allow")
        self._budget = budget
        self._enter()

    @property
    def finished(self) -> bool:
        """Whether the turn's stop token has been accepted."""
        return type(self._phase) is _Finished

    def fill_mask(self, row: rows.Bitmask) -> None:
        """Overwrite `row`, an `int32[ceil(width / 32)]`, with the tokens that may come next.

        The mask is never empty. That of a finished turn holds its stop token, as padding.
        """
        mask = current_row(self) if self._row is None else self._row
        if row.dtype is _INT32 and row.shape == _SHAPE:  # As `fill_row` does, less one call.
            row[...] = mask
        else:
            fill_row(row, mask)

    def accept(self, token_id: int) -> bool:
        """Advance by one token. False if it is not allowed, and then nothing has changed."""
        if (
            self._position < self._same_row_until
            and 0 <= token_id < FIRST_SPECIAL
            and self._after_boundary[token_id] == BOUNDARY
        ):  # Nearly every token: whole characters, in the midst of free text.
            self._text.append(token_id)
            self._position += 1
            return True
        token, phase = operator.index(token_id), self._phase
        if self._position >= self._tight_from and not rows.allows(current_row(self), token):
            return False
        if token != phase.closer:
            if token < 0 or not phase.push(token):
                return False
            self._position += 1
            self._row = None
            if type(phase) is TextPhase:
                run = min(phase.free_run(0), self._tight_from - 1 - self._position, _FAR)
                self._text, self._same_row_until = phase.tokens, self._position + int(max(run, 0))
        elif phase.is_whole:
            self._stages.append(self._stage_after(phase.closer))
            self._position += 1
            self._enter()
        else:
            return False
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

    def _follow(self, written: Sequence[int]) -> bool:
        """Take a prompt's open message. Runs of plain text need no check of each token."""
        try:
            tokens = array("I", written)
        except OverflowError:
            return False
        for at in range(0, len(tokens), _RUN):
            run = tokens[at : at + _RUN]
            if runs_free(self, len(run)) and utf8.is_plain_text(run):
                skip(self, run)
            elif not all(map(self.accept, run)):
                return False
        return True

    def _headers(self, may_reason: bool) -> Headers:
        """With reasoning over and no tool on offer, the room that is left is the answer's."""
        is_futile = self._withholds and not (may_reason or self._spec.may_call)
        return self._open if self._open and not is_futile else self._closed

    def _stage_after(self, token: Marker) -> _Stage:
        phase, start, messages, spent, *_ = self._stages[-1]
        following = self._position + 1
        if isinstance(phase, HeaderPhase):
            header = phase.header()
            body = self._bodies.phase(header)
            return _Stage(
                body,
                following,
                messages,
                spent,
                header.kind is Kind.ASIDE,
                self._bodies.is_withheld(header),
            )
        if token == Marker.END:
            has_looped = isinstance(phase, TextPhase) and phase.has_looped
            spent += math.inf if has_looped else self._position - start
            next_headers = self._headers(
                self._budget.fits_reasoning(following + len(_OPENING), spent)
            )
            return _Stage(HeaderPhase(next_headers, opened=False), following, messages + 1, spent)
        return _Stage(_Finished(token), following)

    def _enter(self) -> None:
        """Make the last stage the current one, and find where the budget starts to bind it."""
        stage = self._stages[-1]
        self._phase = stage.phase
        if isinstance(stage.phase, HeaderPhase):
            self._tight_from = min(self._header_ends()) - stage.phase.headers.lengths.longest
        elif (stage.is_reasoning or stage.is_withheld) and isinstance(stage.phase, TextPhase):
            # A call that is withheld must leave room for the answer, as reasoning must.
            stage.phase.ends_loops = self._budget.is_on
            spent = stage.spent if stage.is_reasoning else -math.inf
            self._tight_from = self._budget.reasoning_end(stage.start, spent)
        else:
            self._tight_from = math.inf
        self._row, self._same_row_until = None, -_FAR

    def _header_ends(self) -> HeaderEnds:
        stage = self._stages[-1]
        may_reason = stage.messages < MAX_ASIDES
        reasoning = self._budget.reasoning_header_end(stage.spent) if may_reason else -math.inf
        limit = stage.start + _MAX_OPEN_HEADER if self._open else math.inf
        return HeaderEnds(reasoning, min(self._budget.last_header_end, limit))

    def _tight_row(self) -> rows.Bitmask:
        if isinstance(self._phase, TextPhase):
            return self._phase.closing_row()
        assert isinstance(self._phase, HeaderPhase)
        if self._phase.is_in_open_name and self._position < self._stages[-1].start + _LONG_NAME:
            return self._phase.row()  # A name that was cut short might be another tool's.
        reasoning, last = self._header_ends()
        row = self._phase.row_within(HeaderEnds(reasoning - self._position, last - self._position))
        reasoning_is_over = not self._budget.fits_reasoning(
            self._position - 1, self._stages[-1].spent
        )
        if reasoning_is_over and self._spec.may_answer:
            # A model that writes `analysis` most likely means to reason on. Only a call could
            # follow it now, and the mask must not make one up.
            return self._phase.without_analysis(row)
        return row


def warm_up() -> None:
    """Build the tables that all guards share, so that no request waits the seconds it takes."""
    current_row(
        Guard(TurnSpec(response_format={"type": "choice", "choice": ["warm"]}, max_tokens=8))
    )


def fork(guard: Guard) -> Guard:
    """A copy of a guard that has taken only its prompt, so that its earlier stages are final."""
    twin, stage = copy.copy(guard), guard._stages[-1]
    twin._stages = [*guard._stages[:-1], stage._replace(phase=stage.phase.fork())]
    twin._phase, twin._same_row_until = twin._stages[-1].phase, -_FAR
    return twin


def current_row(guard: Guard) -> rows.Bitmask:
    """The guard's mask without a copy, for the package's own maskers. Do not write to it."""
    if guard._row is None:
        is_tight = guard._position >= guard._tight_from
        guard._row = guard._tight_row() if is_tight else guard._phase.row()
    return guard._row


def runs_free(guard: Guard, count: int) -> bool:
    """Whether so many more tokens are sure to be legal, provided that each is whole characters."""
    if type(phase := guard._phase) is not TextPhase:
        return False
    return guard._position + count <= guard._tight_from and phase.free_run(count) >= count


def skip(guard: Guard, tokens: Sequence[int]) -> None:
    """Take tokens of such a run without checking them."""
    assert isinstance(guard._phase, TextPhase)
    guard._phase.tokens.extend(tokens)
    guard._position += len(tokens)
    guard._row = None


def header_start(guard: Guard) -> int | None:
    """Where the header in hand began. None in a body."""
    return guard._stages[-1].start if isinstance(guard._phase, HeaderPhase) else None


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
