"""One generated turn, read as it arrives. It may take several generations: see `retry`."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TypeVar

from harmony_guard.decoding.budget import Budget
from harmony_guard.parsing import Turn
from harmony_guard.parsing.bodies import Allowance
from harmony_guard.parsing.events import Closed, Event, Opened
from harmony_guard.parsing.parser import HostedParser
from harmony_guard.parsing.turn import FinishReason
from harmony_guard.protocol.faults import FaultKind
from harmony_guard.protocol.vocabulary import STOP_TOKENS, Marker
from harmony_guard.serving.checker import Intervention, MaskStatus
from harmony_guard.serving.gate import Gate
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.retry import Generation, plan_resume, plan_retry
from harmony_guard.serving.settings import MaskPolicy
from harmony_guard.serving.stops import StopFilter, Stops
from harmony_guard.serving.text_calls import TextCallFilter

_T = TypeVar("_T")


class TurnReader:
    """For each generation, `feed` its tokens and call `end_generation`. Then `finish`.

    All turns of one request share an `allowance`.
    """

    def __init__(
        self,
        plan: Plan,
        prompt: Sequence[int],
        stops: Stops | None = None,
        allowance: Allowance | None = None,
    ) -> None:
        self.plan = plan
        self.tokens: list[int] = []
        """Those that the client gets."""
        self.sampled = 0
        """How many there were in all, with those of withheld calls."""
        self._gaps: list[tuple[int, int]] = []
        """Where sampled ones are left out of a generation, and how many. None of them counts."""
        self.interventions: list[Intervention] = []
        self.failure: str | None = None
        self.mask_reason: str | None = None
        self.reasoning_cut = False
        self._tries = 0
        self._ahead: deque[tuple[Sequence[int], list[Event]]] = deque()
        allowance = allowance or Allowance()
        self._parser = HostedParser(plan.spec, plan.policy, allowance)
        self._texts = TextCallFilter(plan, allowance, self._parser.turn)
        self._begin(Generation(plan, prompt))
        self._prefilled = plan.prefill.length
        self.stops = StopFilter(stops or Stops(), self._prefilled)
        begun = self.stops.apply(plan.prefill.read_into(self._parser))
        edges = [event for event in begun if isinstance(event, Opened | Closed)]
        self._unsent: list[Event] = [event for event in edges[-1:] if isinstance(event, Opened)]
        """The start of a message that the prompt has begun, and that the turn goes on with."""

    @property
    def turn(self) -> Turn:
        return self._parser.turn

    @property
    def position(self) -> int:
        """The position that events will give the next token. It counts what the prompt began."""
        return self._prefilled + len(self.tokens)

    @property
    def is_withholding(self) -> bool:
        return bool(self._gate and self._gate.recipient)

    @property
    def ran_past_stop_token(self) -> bool:
        """Whether the output after the turn is the host's doing, and not the model's."""
        trailing = (f.position for f in self.turn.faults if f.kind is FaultKind.TRAILING_OUTPUT)
        return any(self.tokens[at - self._prefilled - 1] in STOP_TOKENS for at in trailing)

    def kept(self, values: Iterable[_T], start: int) -> list[_T]:
        """Of a value for each token sampled from the position `start` on, all but the gaps'."""
        kept = list(values)
        for at, count in self._gaps:
            if at >= start:
                del kept[at - start : at - start + count]
        return kept

    def peek(self, token: int) -> None:
        """Look for a stop string in a token that `feed` will bring later."""
        self._ahead.append(self._parse([token]))

    def feed(self, tokens: Sequence[int]) -> list[Event]:
        """The events of the tokens that this adds to `self.tokens`."""
        self._generated += tokens
        self.sampled += len(tokens)
        peeked = min(len(tokens), len(self._ahead))
        events, self._unsent = self._unsent, []
        for passed, more in (
            *(self._ahead.popleft() for _ in range(peeked)),
            self._parse(tokens[peeked:]),
        ):
            self.tokens += passed
            events += more
        mended = self._gate.mended if self._gate else []
        while mended and (at := self._start + mended[0][0]) < len(self.tokens):
            self._leave_out(at, mended.pop(0)[1])
            self._note([(FaultKind.BAD_HEADER, at)])
        return events

    def end_generation(self, status: MaskStatus, context: int) -> Generation | None:
        """Returns the generation that must follow, if one must, in a context of this length."""
        plan, gate, found = self._generation.plan, self._gate, list(status.interventions)
        self.failure = self.failure or status.failure
        self.mask_reason = self.mask_reason or status.mask_reason
        spec, written = None if status.failure else plan.guarded_spec, plan.prefill.written
        if cut := spec and Budget(spec, plan.policy).first_cut(self._generated, written):
            self.reasoning_cut = True
            # A mask that stays on hides what it changes, but this much shows in the tokens.
            is_blind = status.mask_reason or plan.settings.mask is MaskPolicy.ALWAYS
            if is_blind and all(at < cut[1] for _, at in found):
                found.append(cut)
        sources = self.kept(range(len(self._generated)), self._start)
        moved = [(kind, self._start + bisect_left(sources, at)) for kind, at in found]
        if gate:
            gate.end(was_masked=not status.failure)
        if not gate or not gate.kind:
            self._note(moved)
            return None
        began = len(self.tokens)  # What the gate has kept has no position in the turn.
        shown = [(kind, min(at, began)) for kind, at in moved if gate.recipient or at <= began]
        self._note([*shown, (gate.kind, began)])
        self._leave_out(began, gate.dropped)
        self.sampled -= gate.taken_back
        last, sampled, following = self._generation, self._generated, None
        if gate.taken_back:
            following = plan_resume(last, sampled[: -gate.taken_back])
        elif gate.recipient and sampled[-1] == Marker.CALL:
            self._tries += 1
            following = plan_retry(last, sampled, gate.recipient, self._tries, context, not cut)
        if following:
            self._begin(following)
        return following

    def finish(self, ended: bool) -> list[Event]:
        """`ended` says that the turn is whole, even if its stop token is missing."""
        held = self._gate.flush() if self._gate else ()
        self.tokens += held
        reason = "stop" if ended and not self.is_withholding else None
        return self._filter(self._parser.feed(held) + self._parser.finish(reason))

    def finish_reason(self, has_stopped: bool) -> FinishReason:
        """After `finish`. `has_stopped` is False if the generation ran out of room."""
        calls = self.turn.tool_calls
        has_stopped |= any(token in STOP_TOKENS for token in self.tokens[-1:]) and bool(self._gate)
        if not has_stopped or self.is_withholding or not all(call.complete for call in calls):
            return FinishReason.LENGTH
        return FinishReason.TOOL_CALLS if calls else FinishReason.STOP

    def _begin(self, generation: Generation) -> None:
        self._generation, self._start = generation, len(self.tokens)
        self._generated: list[int] = []
        plan = generation.plan
        spec, policy = plan.spec, plan.policy
        self._gate = Gate(spec, policy, plan.prefill.written) if spec and policy.has_gate else None
        if spec and not policy.shows_preambles(spec):
            self._parser.hide_preambles()

    def _note(self, found: Iterable[tuple[str, int]]) -> None:
        for each in found:
            insort(self.interventions, Intervention(*each), key=attrgetter("position"))

    def _leave_out(self, at: int, count: int) -> None:
        self._gaps.append((at, count))
        self.sampled -= count

    def _parse(self, tokens: Sequence[int]) -> tuple[Sequence[int], list[Event]]:
        passed = self._gate.feed(tokens) if self._gate else tokens
        return passed, self._filter(self._parser.feed(passed))

    def _filter(self, events: list[Event]) -> list[Event]:
        return self._texts.apply(self.stops.apply(events))
