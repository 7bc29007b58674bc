"""The guard: a small phase machine that masks one turn.

    header --<|message|>--> body --<|end|>--> header ...
                                 --<|return|> or <|call|>--> finished

A phase can check one token, list all that may come next as a row, and take tokens back. Checking
builds no row, and tests hold the two equal. Near a deadline of the budget the guard narrows the
row, and judges by that.

Where the host has a gate, `<|end|>` may close a call or an answer too, since a call may follow.
Until the next header names a tool, any token may come, for a mask would make that call up. The
first that no call has there leaves only the stop token, and the gate drops what lies between.
`fractions` has the other place where a gate is used so.
"""

import math
import operator
from array import array
from collections.abc import Sequence

import numpy as np

from harmony_guard.decoding import json_object, utf8
from harmony_guard.decoding.bodies import Bodies
from harmony_guard.decoding.budget import Budget
from harmony_guard.decoding.constrained import ConstrainedPhase
from harmony_guard.decoding.fractions import SIGNALS
from harmony_guard.decoding.header import HeaderPhase, Headers, headers
from harmony_guard.decoding.header_lengths import HeaderEnds
from harmony_guard.decoding.json_object import JsonObjectPhase
from harmony_guard.decoding.stages import Stage, StopPhase
from harmony_guard.decoding.text import TextPhase
from harmony_guard.decoding.utf8 import BOUNDARY
from harmony_guard.protocol import rows
from harmony_guard.protocol.errors import PromptError
from harmony_guard.protocol.forms import MAX_ASIDES, OPENING, Channel, Header, Kind, to_tokens
from harmony_guard.protocol.policy import NO_POLICY, Policy, Unoffered, may_retry
from harmony_guard.protocol.prompt import open_message
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, STOP_TOKENS, TOKENIZER_SIZE, Marker

_SHAPE, _INT32 = (rows.WORDS,), np.dtype(np.int32)
_OPENING = to_tokens(OPENING)
_LONG_NAME, _MAX_OPEN_HEADER = 64, 1024
"""In tokens. An open recipient has no end of its own."""
_FAR = 2**29
"""As a position. Python compares small integers faster than an integer with infinity."""
_NO_BUDGET = Budget(TurnSpec())
_ANY_TOKEN, _ANY_TEXT = (
    rows.frozen(rows.pack(np.ones(count, np.bool_))) for count in (TOKENIZER_SIZE, FIRST_SPECIAL)
)
_ALL_BUT_CHANNEL = rows.frozen(_ANY_TOKEN & ~rows.only(Marker.CHANNEL))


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
        policy: Policy = NO_POLICY,
    ):
        spec = self.spec = spec or TurnSpec()
        self._bodies, self._policy = Bodies(spec, policy), policy
        self._withholds = policy.unoffered is Unoffered.RETRY
        is_open = open_recipient or policy.opens_recipient
        self._closed = headers(spec.may_answer, spec.may_call)
        slips = policy.takes_slips(spec)
        self._open = headers(spec.may_answer, spec.may_call.opened(slips)) if is_open else None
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
        budget = Budget(spec, policy)
        self._spares_commentary = budget.spares_commentary
        is_fresh = len(written) <= len(_OPENING)
        first = self._headers(not is_fresh or budget.fits_reasoning(0, 0))
        phase, messages = HeaderPhase(first, prompt is None), policy.earlier_messages
        self._stages = [Stage(phase, self._position, messages, is_mended=policy.is_mended)]
        self._enter()
        if not all(map(self.accept, written)):
            raise PromptError("the prompt ends in a message that the grammar does not allow")
        self._budget = budget
        self._enter()

    @property
    def finished(self) -> bool:
        """Whether the turn's stop token has been accepted."""
        return type(self._phase) is StopPhase and not self._phase.is_whole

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
        if token == phase.closer or (token >= FIRST_SPECIAL and token == self._second_closer):
            following = self._stage_after(Marker(token)) if phase.is_whole else None
        elif token >= 0 and phase.push(token):
            self._position += 1
            self._row = None
            if type(phase) is TextPhase:
                run = min(phase.free_run(0), self._tight_from - 1 - self._position, _FAR)
                self._text, self._same_row_until = phase.tokens, self._position + int(max(run, 0))
            return True
        else:
            following = None
        if not following and (way_out := self._way_out()) and rows.allows(way_out[1], token):
            following = Stage(StopPhase(way_out[0], token not in STOP_TOKENS), self._position + 1)
        if following:
            self._stages.append(following)
            self._position += 1
            self._enter()
        return following is not None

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

    def _headers(self, may_reason: bool) -> Headers:
        """With reasoning over and no tool on offer, the room that is left is the answer's."""
        is_futile = self._withholds and not (may_reason or self.spec.may_call)
        return self._open if self._open and not is_futile else self._closed

    @property
    def _second_closer(self) -> Marker | None:
        """The stage's other closer, if it counts here. No mask may end a preamble as an answer."""
        stage = self._stages[-1]
        is_forced = stage.is_reasoning and (stage.is_mended or self._position >= self._tight_from)
        return None if is_forced or self._position == stage.start else stage.other_closer

    def _way_out(self) -> tuple[Marker, rows.Bitmask] | None:
        """Where a mask would invent: the stop token to force, after any other of these tokens."""
        stop, phase = self._stages[-1].stop, self._phase
        if stop and isinstance(phase, HeaderPhase) and not phase.has_recipient:
            # A misplaced `<|channel|>` is a slip in the assistant's header, which may be a call's.
            return stop, _ANY_TOKEN if phase.after(Marker.CHANNEL) else _ALL_BUT_CHANNEL
        if self._policy.has_gate and isinstance(phase, ConstrainedPhase) and phase.lacks_exponent:
            return SIGNALS[phase.closer], _ANY_TEXT
        return None

    def _stage_after(self, token: Marker) -> Stage:
        stage, start = self._stages[-1], self._position + 1
        if isinstance(phase := stage.phase, HeaderPhase):
            return self._body_after(phase.header(), start)
        if token != Marker.END:
            return Stage(StopPhase(token, is_whole=False), start)
        if not stage.is_reasoning:
            header = HeaderPhase(self._open or self._closed, opened=False)
            return stage.then(header, start)._replace(stop=phase.closer)
        has_looped = isinstance(phase, TextPhase) and phase.has_looped
        length = 0 if stage.is_spared else self._position - stage.start
        spent = stage.spent + (math.inf if has_looped else length)
        # A mask that stays on hides its other changes even from the guard.
        was_cut = has_looped or self._position >= self._tight_from
        is_mended = stage.is_mended or (was_cut and self._policy.unoffered is not None)
        next_headers = self._headers(self._budget.fits_reasoning(start + len(_OPENING), spent))
        header = HeaderPhase(next_headers, opened=False)
        return Stage(header, start, stage.messages + 1, spent, is_mended)

    def _body_after(self, header: Header, start: int) -> Stage:
        stage, is_withheld = self._stages[-1], self._bodies.is_withheld(header)
        if stage.stop and (
            not header.recipient or (is_withheld and not may_retry(self.spec, stage.stop))
        ):
            return Stage(StopPhase(stage.stop, is_whole=True), start)
        body = self._bodies.phase(header)
        if stage.is_mended and header.recipient and isinstance(body, JsonObjectPhase):
            body = self._bodies.held_to_schema(body, header.recipient)
        is_free = (
            self._policy.has_gate and not is_withheld and max(start, 0) >= self._policy.min_tokens
        )
        return stage.then(body, start)._replace(
            is_reasoning=header.kind is Kind.ASIDE,
            is_spared=self._is_spared(header),
            is_withheld=is_withheld,
            recipient=header.recipient,
            other_closer=self._other_closer(header) if is_free else None,
        )

    def _is_spared(self, header: Header) -> bool:
        stage, is_preamble = self._stages[-1], header[:2] == (Kind.ASIDE, Channel.COMMENTARY)
        return is_preamble and self._spares_commentary(stage.start, stage.spent)

    def _other_closer(self, header: Header) -> Marker | None:
        spec, policy = self.spec, self._policy
        if header.kind is not Kind.ASIDE:
            may_call = spec.may_call and (header.kind is Kind.ANSWER or policy.parallel_calls)
            return Marker.END if may_call else None
        may_answer = policy.answers_on_commentary(spec)
        return Marker.RETURN if may_answer and header.channel is Channel.COMMENTARY else None

    def _enter(self) -> None:
        """Make the last stage the current one, and find where the budget starts to bind it."""
        stage = self._stages[-1]
        self._phase = stage.phase
        if isinstance(stage.phase, HeaderPhase):
            self._tight_from = min(self._header_ends()) - stage.phase.headers.lengths.longest
        elif (stage.is_reasoning or stage.is_withheld) and isinstance(stage.phase, TextPhase):
            # A call that is withheld must leave room for the answer, as reasoning must.
            stage.phase.end_loops(self._budget.loop_span)
            spent = stage.spent if stage.is_reasoning else -math.inf
            end = self._budget.reasoning_end(stage.start, spent)
            self._tight_from = math.inf if stage.is_spared else end
        else:
            self._tight_from = math.inf
        self._row, self._same_row_until = None, -_FAR

    def _header_ends(self) -> HeaderEnds:
        stage = self._stages[-1]
        limit = stage.start + _MAX_OPEN_HEADER if self._open else math.inf
        if stage.stop:  # The turn has its answer or call, which is all that the budget is for.
            return HeaderEnds(math.inf, limit)
        may_reason = stage.messages < MAX_ASIDES
        reasoning = self._budget.reasoning_header_end(stage.spent) if may_reason else -math.inf
        return HeaderEnds(reasoning, min(self._budget.last_header_end, limit))

    def _next_row(self) -> rows.Bitmask:
        if way_out := self._way_out():
            return way_out[1]
        row = self._tight_row() if self._position >= self._tight_from else self._phase.row()
        if (closer := self._second_closer) and rows.allows(row, self._phase.closer):
            return rows.adding(row, closer)
        return row

    def _tight_row(self) -> rows.Bitmask:
        if isinstance(self._phase, TextPhase):
            return self._phase.closing_row()
        assert isinstance(self._phase, HeaderPhase)
        if self._phase.is_in_open_name and self._position < self._stages[-1].start + _LONG_NAME:
            return self._phase.row()  # A name that was cut short might be another tool's.
        reasoning, last = self._header_ends()
        row = self._phase.row_within(HeaderEnds(reasoning - self._position, last - self._position))
        may_say_more = self._phase.is_whole and self._stages[-1].messages < MAX_ASIDES
        if may_say_more and self._is_spared(self._phase.header()):
            return rows.adding(row, Marker.MESSAGE)  # Or only a call could follow `commentary`.
        reasoning_is_over = not self._budget.fits_reasoning(
            self._position - 1, self._stages[-1].spent
        )
        if reasoning_is_over and self.spec.may_answer:
            # A model that writes `analysis` most likely means to reason on. Only a call could
            # follow it now, and the mask must not make one up.
            return self._phase.without_analysis(row)
        return row


def warm_up() -> None:
    """Build the tables that all guards share, so that no request waits the seconds it takes."""
    current_row(
        Guard(TurnSpec(response_format={"type": "choice", "choice": ["warm"]}, max_tokens=8))
    )


def current_row(guard: Guard) -> rows.Bitmask:
    """The guard's mask without a copy, for the package's own maskers. Do not write to it."""
    if guard._row is None:
        guard._row = guard._next_row()
    return guard._row


def note_mended(guard: Guard) -> None:
    """The host is stepping in. From here on a call is held to its schema, if it still can be."""
    if not (stage := guard._stages[-1]).is_mended:
        if stage.recipient and isinstance(stage.phase, JsonObjectPhase):
            stage = stage._replace(phase=guard._bodies.held_to_schema(stage.phase, stage.recipient))
        guard._stages[-1] = stage._replace(is_mended=True)
        guard._enter()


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


def current_stage(guard: Guard) -> Stage:
    return guard._stages[-1]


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
