"""What came back for one trial in one arm, before any grading."""

from dataclasses import dataclass, field
from typing import Any

STOP_STRING = "stop_string"
"""The `finish_reason` of a turn that a stop string cut, which a server reports as `stop`."""


@dataclass
class Outcome:
    """Its fields are the stored format: add to them, with a default, and never change one."""

    token_ids: list[int] | None = None
    finish_reason: str | None = None
    replay: str | None = None
    """Set if the ids come from a second request: `same` if it matched the first, or `different`."""
    replay_error: str | None = None

    content: str = ""
    calls: list[dict[str, str]] = field(default_factory=list)
    """The `name` and `arguments` of each. With `content`, this is what the client got."""
    report: dict[str, Any] | None = None
    """The response's `harmony_guard` field."""

    error: str | None = None
    status: int | None = None
    """The HTTP status of an error. An error without one is a transport failure."""
    retries: int = 0

    output_tokens: int = 0
    seconds: float = 0.0
    first_token_seconds: float | None = None
    removed_probability: float | None = None

    def __post_init__(self) -> None:
        if not all(call.keys() >= {"name", "arguments"} for call in self.calls):
            raise ValueError("a call needs a name and arguments")

    @property
    def interventions(self) -> list[tuple[str, int]]:
        """The kind and the position of each."""
        return [(i["kind"], i["position"]) for i in (self.report or {}).get("interventions", ())]

    @property
    def shows_interventions(self) -> bool:
        """Whether a server guarded the turn. A mask that is always on shows only the budget's."""
        return (self.report or {}).get("mode") == "guard"

    @property
    def undelivered(self) -> bool:
        """No reply came, so this says nothing about the model."""
        return self.error is not None and self.status is None


def holds(text: str, part: str) -> bool:
    """Whether `part` is in `text`, in order, though other characters may come between.

    Parsers differ in the white space, stray markers and bad bytes that they keep.
    """
    remaining = iter(text)
    return all(c in remaining for c in part if not c.isspace() and c != "\ufffd")
