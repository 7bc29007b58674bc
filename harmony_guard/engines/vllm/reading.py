"""One generated turn, read as it arrives from the engine."""

from collections.abc import Sequence

from vllm.outputs import CompletionOutput
from vllm.sampling_params import SamplingParams

from harmony_guard.engines.vllm.stops import StopFilter
from harmony_guard.parsing import StreamParser
from harmony_guard.parsing.events import Event
from harmony_guard.parsing.turn import Turn
from harmony_guard.protocol.forms import ROLE
from harmony_guard.protocol.prompt import open_message
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import Marker, encode

_OPENING = encode(Marker.START.text + ROLE)
_EMPTY_ASIDE = encode("<|channel|>analysis<|message|><|end|>")


class ReadTokens(list[int]):
    """Token ids that carry their reading.

    vLLM hands its parser only the ids: not which choice they belong to, nor why it ended. So
    the turn is read once, where all that is known, and the events travel with the ids.
    """

    events: list[Event]
    first_position: int


class Reading:
    def __init__(
        self, spec: TurnSpec | None, params: SamplingParams, prompt: Sequence[int]
    ) -> None:
        self.written = open_message(prompt) or []
        """What the prompt holds of the first message."""
        # The parser starts after an opening. Any other start is a point after an aside.
        opened = self.written[: len(_OPENING)] == _OPENING
        lead = self.written[len(_OPENING) :] if opened else _EMPTY_ASIDE + self.written
        self._parser = StreamParser(spec)
        self._lead = len(lead)
        self.stops = StopFilter(params, self._lead)
        self.stops.apply(self._parser.feed(lead))
        self.tokens: list[int] = []

    @property
    def turn(self) -> Turn:
        return self._parser.turn

    def feed(self, tokens: Sequence[int]) -> list[Event]:
        self.tokens += tokens
        return self.stops.apply(self._parser.feed(tokens))

    def read(self, output: CompletionOutput) -> None:
        """Attach the events to the output's ids, and mend its finish reason if a call was cut."""
        tokens = output.token_ids = ReadTokens(output.token_ids)
        tokens.first_position = self._lead + len(self.tokens)
        tokens.events = self.feed(tokens)
        if output.finish_reason is None:
            return
        # A client's own stop token cuts the turn. Our stop strings and beam search end it.
        ended = output.finish_reason == "stop" and (self.stops.matched or not output.stop_reason)
        tokens.events += self.stops.apply(self._parser.finish("stop" if ended else None))
        if output.finish_reason == "stop" and not all(c.complete for c in self.turn.tool_calls):
            output.finish_reason = "length"  # Or vLLM would turn it into "tool_calls".
