"""What a host has decided for one turn, beside the `TurnSpec` that its client asked for."""

from enum import StrEnum
from typing import NamedTuple

from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import Marker


class Unoffered(StrEnum):
    """What becomes of a call to a tool that is not on offer."""

    RETRY = "retry"
    DELIVER = "deliver"
    STEER = "steer"

    @classmethod
    def without_retry(cls, spec: TurnSpec) -> "Unoffered":
        """The call passes as written wherever a mask could turn it into another tool's."""
        return cls.DELIVER if spec.may_call and not spec.names_a_tool else cls.STEER


class Policy(NamedTuple):
    """With the spec and the prompt, all that a guard or a parser needs. It is plain JSON."""

    unoffered: Unoffered | None = None
    """None if no host deals with such calls."""
    is_lenient: bool = False
    """A schema is masked as far as it can be, and not refused."""
    earlier_messages: int = 0
    """How many the turn had before this generation."""
    is_mended: bool = False
    """The guard has stepped in before this generation."""
    has_gate: bool = False
    """The host can keep tokens from its client, so a call or an answer need not end the turn."""
    keeps_fractions: bool = False
    """It cannot, so `7.5` passes for an integer: see `decoding.fractions`."""
    masks_always: bool = False
    """A wrong end token then gives way to the model's second choice, unseen."""
    parallel_calls: bool = True
    min_tokens: int = 0

    @property
    def opens_recipient(self) -> bool:
        return self.unoffered in (Unoffered.RETRY, Unoffered.DELIVER)

    def answers_on_commentary(self, spec: TurnSpec) -> bool:
        """Whether `<|return|>` may close that channel, as gpt-oss sometimes does."""
        is_free = not (spec.answer_constraint or self.masks_always)
        return self.has_gate and spec.may_answer and is_free

    def takes_slips(self, spec: TurnSpec) -> bool:
        """Whether the model may write `forms.SLIPS`, for the gate to mend."""
        may_do_both = spec.may_answer and bool(spec.may_call)
        return self.has_gate and self.unoffered is Unoffered.RETRY and may_do_both

    def shows_preambles(self, spec: TurnSpec) -> bool:
        """Not beside a format, since its client reads all of the content as that format.

        Nor from a model that is steered away from every call: it writes its arguments as one.
        """
        is_steered_away = self.unoffered is Unoffered.STEER and not spec.may_call
        return not (spec.answer_constraint or is_steered_away)


NO_POLICY = Policy()


def may_retry(spec: TurnSpec, stop: Marker) -> bool:
    """Whether a withheld call is retried after a message that `stop` could have ended.

    A call needs its result first, and a second answer would spoil a response format.
    """
    return stop is Marker.RETURN and not spec.answer_constraint
