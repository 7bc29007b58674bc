"""How the guard's parts talk to each other through vLLM, which has no fields for it.

front end -> engine   a `Ticket`, in the request's `extra_args`
engine -> front end   a `Note`, in an output's `trace_headers`
reader -> parser      events, on the list of token ids: `ReadTokens`
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from harmony_guard.engines.vllm.compat.engine import SamplingParams
from harmony_guard.parsing.events import Event
from harmony_guard.protocol.policy import Policy
from harmony_guard.serving.checker import Note
from harmony_guard.serving.settings import NAME, GuardSettings

BACKEND, PROCESSOR = f"{NAME}_ticket", f"{NAME}_processor_ticket"


class Ticket(NamedTuple):
    """What the front end resolved. An engine on another node may not have its environment.

    It travels as bytes. A client can write any JSON into `extra_args`, but never bytes.
    """

    settings: GuardSettings
    number: int | None = None
    """Set if the front end reads the output, and so wants notes."""
    policy: Policy | None = None
    """None if the front end has not planned the request."""
    spec: bytes = b""
    """`TurnSpec`'s arguments as JSON, if the turn is to be guarded."""

    def put_on(self, params: SamplingParams, key: str = BACKEND) -> None:
        """The spec has a line of its own, since it can be long and few readers need it."""
        data = b"%b\n%b" % (msgspec.json.encode(self._replace(spec=b"")), self.spec)
        params.extra_args = {**(params.extra_args or {}), key: data}

    @staticmethod
    def of(params: SamplingParams, key: str = BACKEND) -> "Ticket | None":
        if not isinstance(data := (params.extra_args or {}).get(key), bytes):
            return None
        head, _, spec = data.partition(b"\n")
        return _read_head(head)._replace(spec=spec)


_read_head = msgspec.json.Decoder(Ticket).decode


def with_note(headers: Mapping[str, str] | None, note: Note) -> Mapping[str, str]:
    """A note goes with a turn's first token, and again when it has changed."""
    return {**(headers or {}), NAME: json.dumps(note)}


def note_in(headers: Mapping[str, str]) -> Note | None:
    return Note(*json.loads(headers[NAME])) if NAME in headers else None


class ReadTokens(list[int]):
    """vLLM hands its parser only the ids: not which choice they belong to, nor why it ended."""

    events: list[Event]
    first_position: int
