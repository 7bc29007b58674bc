"""What the guard does with one turn: its mode, its spec and its sampling."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from harmony_guard.decoding.sampling import Change
from harmony_guard.protocol.errors import LimitError, SpecError
from harmony_guard.protocol.policy import NO_POLICY, Policy, Unoffered
from harmony_guard.protocol.prompt import open_message
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.serving.prefill import Prefill
from harmony_guard.serving.settings import GuardSettings, Mode, Unenforceable

REJECTED = "rejected"


class Plan(NamedTuple):
    settings: GuardSettings
    """Its mode is the one that will run."""
    spec: TurnSpec | None = None
    """Always set in mode `guard`."""
    stood_down: str | None = None
    """Why the mode is not the one that was asked for."""
    sampling: Mapping[str, Change] = {}
    is_prefill_only: bool = False
    unenforced: tuple[str, ...] = ()
    """The tools, and `response_format`, whose schemas a mask does not hold in full."""
    unguardable: str | None = None
    """In mode `repair`: why mode `guard` would run without the mask, or `REJECTED`."""
    prefill: Prefill = Prefill()
    host_policy: Policy = NO_POLICY
    """The part of `policy` that does not follow from the settings and the spec."""

    @classmethod
    def left_alone(cls, settings: GuardSettings, reason: str) -> "Plan":
        return cls(settings._replace(mode=Mode.OFF), stood_down=reason)

    @property
    def guarded_spec(self) -> TurnSpec | None:
        return self.spec if self.settings.mode is Mode.GUARD else None

    @property
    def policy(self) -> Policy:
        is_lenient = self.settings.unenforceable is Unenforceable.REPORT
        if (spec := self.guarded_spec) is None:
            return Policy(is_lenient=is_lenient)
        unoffered, own = self.settings.unoffered, self.host_policy
        can_retry = own.has_gate and (self.prefill.is_fresh or own.is_mended)
        if spec.names_a_tool:
            unoffered = Unoffered.STEER
        elif unoffered is Unoffered.RETRY and not can_retry:
            unoffered = Unoffered.without_retry(spec)
        own = own._replace(keeps_fractions=not own.has_gate)
        return own._replace(unoffered=unoffered, is_lenient=is_lenient)

    def for_prompt(self, prompt: Sequence[int], room: int) -> "Plan":
        """The same plan, now that the host knows the prompt and the room for the turn."""
        settings, written = self.settings, open_message(prompt)
        if settings.mode is not Mode.OFF and written is None:
            return Plan.left_alone(settings, "not_harmony")
        spec = self.spec and self.spec.replace(max_tokens=room, answer_reserve=settings.reserve)
        return self._replace(spec=spec, prefill=Prefill(written or []))

    def downgrade_to_repair(self, reason: str) -> "Plan":
        if self.settings.mode is Mode.REPAIR:
            return self._replace(unguardable=self.unguardable or reason)
        settings = self.settings._replace(mode=Mode.REPAIR)
        return self._replace(settings=settings, stood_down=reason, sampling={})

    def reject_if_guarding(self, error: SpecError) -> "Plan":
        """Mode `guard` raises it. Mode `repair` refuses nothing that the host takes."""
        if self.settings.mode is Mode.GUARD:
            raise error
        return self._replace(unguardable=REJECTED)

    def reject_if_strict(self, error: SpecError) -> "Plan":
        """Go on despite a part that cannot be enforced, if the settings and the limits let us."""
        rejects = self.settings.unenforceable is Unenforceable.REJECT
        return self.reject_if_guarding(error) if rejects or isinstance(error, LimitError) else self
