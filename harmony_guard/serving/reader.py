"""One generated turn, read as it arrives."""

from collections import deque
from collections.abc import Sequence

from harmony_guard.decoding.budget import Budget
from harmony_guard.parsing import StreamParser, Turn
from harmony_guard.parsing.events import Event
from harmony_guard.protocol import forms
from harmony_guard.protocol.faults import FaultKind
from harmony_guard.protocol.prompt import open_message
from harmony_guard.protocol.vocabulary import STOP_TOKENS, Marker
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.stops import StopFilter, Stops

_OPENING = forms.to_tokens(forms.OPENING)
_EMPTY_REASONING = [*forms.write_header(forms.Channel.ANALYSIS), Marker.END.value]


class TurnReader:
    def __init__(self, plan: Plan, prompt: Sequence[int], stops: Stops | None = None) -> None:
        self.plan = plan
        self.tokens: list[int] = []
        self._written = written = open_message(prompt) or []
        # The parser starts after an opening. Any other start is a point after a closed message.
        lead = written if written[: len(_OPENING)] == _OPENING else _EMPTY_REASONING + written
        self._lead = len(lead) - len(_OPENING)
        self._parser = StreamParser(plan.spec)
        self._ahead: deque[list[Event]] = deque()
        self.stops = StopFilter(stops or Stops(), self._lead)
        self._parse(lead[len(_OPENING) :])

    @property
    def turn(self) -> Turn:
        return self._parser.turn

    @property
    def position(self) -> int:
        """The position that events will give the next token. It counts what the prompt began."""
        return self._lead + len(self.tokens)

    def peek(self, token: int) -> None:
        """Look for a stop string in a token that `feed` will bring later."""
        self._ahead.append(self._parse([token]))

    def feed(self, tokens: Sequence[int]) -> list[Event]:
        self.tokens += tokens
        peeked = min(len(tokens), len(self._ahead))
        events = [event for _ in range(peeked) for event in self._ahead.popleft()]
        return events + self._parse(tokens[peeked:])

    def finish(self, ended: bool) -> list[Event]:
        """`ended` says that the turn is whole, even if its stop token is missing."""
        return self.stops.apply(self._parser.finish("stop" if ended else None))

    def reasoning_cut_at(self) -> int | None:
        spec = self.plan.guarded_spec
        return Budget(spec).first_cut(self.tokens, self._written) if spec else None

    @property
    def ran_past_stop_token(self) -> bool:
        """Whether the output after the turn is the host's doing, and not the model's."""
        trailing = (f.position for f in self.turn.faults if f.kind is FaultKind.TRAILING_OUTPUT)
        return any(self.tokens[at - self._lead - 1] in STOP_TOKENS for at in trailing)

    def _parse(self, tokens: Sequence[int]) -> list[Event]:
        return self.stops.apply(self._parser.feed(tokens))
