"""A client's stop strings, applied to the answer only.

An engine looks for them in all of the output, so one in the reasoning would end the turn there.
On `commentary`, only the closer tells an answer from a preamble, so a match there waits for it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from harmony_guard.parsing.events import Closed, Delta, Event, Opened
from harmony_guard.parsing.turn import Part
from harmony_guard.protocol.forms import Channel, Kind

NO_TOKEN = -1
"""The position of a delta that only releases text held from earlier tokens."""


class Stops(NamedTuple):
    strings: Sequence[str] = ()
    keep_string: bool = False
    min_tokens: int = 0


class StopFilter:
    """Ends the answer's events at the first stop string, and holds back what may start one."""

    def __init__(self, stops: Stops, first_position: int) -> None:
        """`first_position` is where the generated tokens start, after any from the prompt."""
        self._stops, self._keep_stop, min_tokens = stops
        self._from_position = first_position + min_tokens
        self._in_content = self._is_final = False
        self._held = ""
        self._found: str | None = None
        self.matched: str | None = None
        self.dropped = ""
        """The end of the answer that the client must not get."""

    def apply(self, events: list[Event]) -> list[Event]:
        return list(self._filter(events)) if self._stops else events

    def _filter(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, Opened):
                self._in_content = event.part is Part.CONTENT
                self._is_final = event.channel is Channel.FINAL
            elif self._in_content and isinstance(event, Delta):
                if event.position >= self._from_position:
                    event = Delta(self._release(event.text), event.position)
                    self.matched = self._found if self._is_final else self.matched
            elif self._in_content and isinstance(event, Closed):
                if event.message.kind is Kind.ANSWER:
                    self.matched = self._found
                if not self.matched:  # A preamble comes whole.
                    self._held, self._found, self.dropped = self._held + self.dropped, None, ""
                if self._held:
                    yield Delta(self._held, NO_TOKEN)
                text = event.message.text.removesuffix(self.dropped)
                event, self._held = Closed(replace(event.message, text=text)), ""
            yield event

    def _release(self, more: str) -> str:
        text, self._held = self._held + more, ""
        if self._found:
            self.dropped += text
            return ""
        ends = [(at + len(stop), stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if ends:
            end, self._found = min(ends)
            cut = end if self._keep_stop else end - len(self._found)
            self.dropped = text[cut:]
            return text[:cut]
        for cut in range(len(text)):
            if any(stop.startswith(text[cut:]) for stop in self._stops):
                self._held = text[cut:]
                return text[:cut]
        return text
