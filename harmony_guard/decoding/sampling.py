"""The sampling that OpenAI recommends for gpt-oss, and how firmly it is enforced."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

RECOMMENDED: Mapping[str, float] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
"""Temperature 1 and nothing else: each of the other values turns its filter off."""


class Change(NamedTuple):
    was: float
    now: float


class SamplingPolicy(StrEnum):
    CLAMP = "clamp"
    """Unset values become the recommended ones, and a temperature above 1 comes down to it."""
    PIN = "pin"
    """Always the recommended values."""
    OFF = "off"

    def changes(
        self,
        requested: Mapping[str, float | None],
        defaults: Mapping[str, float | None] | None = None,
    ) -> dict[str, Change]:
        """The values to replace, given the caller's and those that the host would fill in."""
        changes = {}
        for name, recommended in RECOMMENDED.items():
            chosen = requested.get(name)
            value = (defaults or {}).get(name) if chosen is None else chosen
            if value is None or value == recommended or (name == "top_k" and value < 0):
                continue
            too_hot = name == "temperature" and value > recommended
            if self is self.PIN or (self is self.CLAMP and (chosen is None or too_hot)):
                changes[name] = Change(value, recommended)
        return changes
