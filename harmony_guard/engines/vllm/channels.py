"""How the guard's parts talk to each other through vLLM, which has no fields for it.

front end -> engine   an `EnginePlan`, in the request's `extra_args`
engine -> front end   a `MaskStatus`, in an output's `trace_headers`
reader -> parser      events, on the list of token ids: `ReadTokens`
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from harmony_guard.engines.vllm.compat.engine import SamplingParams
from harmony_guard.parsing.events import Event
from harmony_guard.protocol.policy import Policy
from harmony_guard.serving.checker import MaskStatus
from harmony_guard.serving.settings import NAME, GuardSettings

BACKEND, PROCESSOR = f"{NAME}_plan", f"{NAME}_processor_plan"


class EnginePlan(NamedTuple):
    """What the front end resolved. An engine on another node may not have its environment.

    It travels as bytes. A client can write any JSON into `extra_args`, but never bytes.
    """

    settings: GuardSettings
    number: int | None = None
    """Set if the front end reads the output, and so wants statuses."""
    policy: Policy | None = None
    """None if the front end has not planned the request."""
    spec: bytes = b""
    """`TurnSpec`'s arguments as JSON, if the turn is to be guarded."""

    def put_on(self, params: SamplingParams, key: str = BACKEND) -> None:
        """The spec has a line of its own, since it can be long and few readers need it."""
        data = b"%b\n%b" % (msgspec.json.encode(self._replace(spec=b"")), self.spec)
        params.extra_args = {**(params.extra_args or {}), key: data}

    @staticmethod
    def of(params: SamplingParams, key: str = BACKEND) -> "EnginePlan | None":
        if not isinstance(data := (params.extra_args or {}).get(key), bytes):
            return None
        head, _, spec = data.partition(b"\n")
        return _read_head(head)._replace(spec=spec)


_read_head = msgspec.json.Decoder(EnginePlan).decode


def with_status(headers: Mapping[str, str] | None, status: MaskStatus) -> Mapping[str, str]:
    """A status goes with a turn's first token, and again when it has changed."""
    return {**(headers or {}), NAME: json.dumps(status)}


def status_in(headers: Mapping[str, str]) -> MaskStatus | None:
    return MaskStatus(*json.loads(headers[NAME])) if NAME in headers else None


class ReadTokens(list[int]):
    """vLLM hands its parser only the ids: not which choice they belong to, nor why it ended."""

    events: list[Event]
    first_position: int
