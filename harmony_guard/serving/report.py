"""The `harmony_guard` field of a response, and the counters that say the same."""

from collections.abc import Callable, Mapping
from typing import Any

from harmony_guard.decoding.sampling import Change
from harmony_guard.prompting.fixes import Fixes
from harmony_guard.protocol.faults import MALFORMING, UNOFFERED, FaultClass, FaultKind
from harmony_guard.protocol.policy import Unoffered
from harmony_guard.serving import log, metrics
from harmony_guard.serving.metrics import TurnOutcome
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.settings import MaskPolicy, Mode

Recorder = Callable[["Report", int, TurnReader, str], None]
"""Gets the report, and the arguments of each `add_turn`."""


class Report:
    """It never holds generated text."""

    def __init__(self, mode: Mode, recorder: Recorder | None = None) -> None:
        self._recorder = recorder
        self._asked = self.mode = mode
        """The mode that was asked for, until a turn runs in a weaker one."""
        self.stood_down: str | None = None
        self.sampling: dict[str, dict[str, object]] = {}
        self.prompt: list[dict[str, object]] = []
        self.ignored: list[str] = []
        self.unenforced: list[str] = []
        self.unguardable: str | None = None
        self.reasoning_cut = False
        self.mask_reason: str | None = None
        self.interventions: dict[int, list[tuple[str, int]]] = {}
        self.faults: dict[int, list[str]] = {}
        """By the index of the choice."""

    def add_sampling_changes(self, changes: Mapping[str, Change], **notes: str) -> None:
        for name, change in changes.items():
            metrics.SAMPLING_CHANGES.labels(name).inc(name not in self.sampling)
            self.sampling[name] = change._asdict() | notes

    def add_plan(self, plan: Plan) -> None:
        """Each thing is counted once, however many generations the request has."""
        self.add_sampling_changes(plan.sampling)
        known = len(self.unenforced)
        self.unenforced = list(dict.fromkeys([*self.unenforced, *plan.unenforced]))
        metrics.UNENFORCED.inc(len(self.unenforced) - known)
        if plan.unguardable and not self.unguardable:
            self.unguardable = plan.unguardable
            metrics.UNGUARDABLE.labels(plan.unguardable).inc()

    def add_prompt_faults(self, fixes: Fixes) -> None:
        self.prompt = fixes.to_json()
        for kind, is_fixed in fixes.found:
            metrics.PROMPT_FAULTS.labels(kind, str(is_fixed).lower()).inc()

    def add_unread_turn(self, reason: str | None) -> None:
        self.mode, self.stood_down = Mode.OFF, reason
        metrics.REQUESTS.labels(Mode.OFF, TurnOutcome.UNREAD).inc()

    def add_turn(self, choice: int, reader: TurnReader, request_id: str) -> None:
        failure = reader.failure
        if failure in metrics.HOOKS:
            metrics.ERRORS.labels(failure).inc()
            failure = "internal_error"
        plan, turn, stood_down = reader.plan, reader.turn, reader.plan.stood_down or failure
        if plan.is_prefill_only:
            metrics.REQUESTS.labels(Mode.OFF, TurnOutcome.UNREAD).inc()
            return
        mode = Mode.REPAIR if stood_down else self._asked
        if stood_down:
            self.mode, self.stood_down = mode, stood_down
            metrics.STAND_DOWNS.labels(stood_down).inc()
        kinds = [fault.kind for fault in turn.faults]
        self.faults.setdefault(choice, []).extend(kinds)
        if reader.ran_past_stop_token:
            kinds.remove(FaultKind.TRAILING_OUTPUT)  # The client asked for it, with `ignore_eos`.
        for kind in kinds:
            metrics.FAULTS.labels(mode, kind).inc()
        if plan.policy.unoffered is Unoffered.DELIVER and UNOFFERED.intersection(kinds):
            # Such calls are meant to pass, and nothing is known of their arguments.
            kinds = [
                k for k in kinds if k not in UNOFFERED and k is not FaultKind.INVALID_ARGUMENTS
            ]
        self._add_interventions(choice, reader)
        if reader.reasoning_cut and not stood_down:
            self.reasoning_cut = True
            metrics.REASONING_CUTS.inc()

        classes = {kind.fault_class for kind in kinds}
        if FaultClass.FORMAT in classes:
            outcome = TurnOutcome.REPAIRED if turn.usable else TurnOutcome.UNUSABLE
            found = ", ".join(dict.fromkeys(kinds))
            log.warn(outcome, f"a malformed turn ({outcome}): {found}", request_id)
        else:
            outcome = (
                TurnOutcome.TRUNCATED if FaultClass.TRUNCATION in classes else TurnOutcome.CLEAN
            )
        metrics.REQUESTS.labels(mode, outcome).inc()
        if self._recorder:
            self._recorder(self, choice, reader, request_id)

    def _add_interventions(self, choice: int, reader: TurnReader) -> None:
        found = reader.interventions
        self.mask_reason = self.mask_reason or reader.mask_reason
        self.interventions.setdefault(choice, []).extend(found)
        for kind, _ in found:
            metrics.INTERVENTIONS.labels(kind).inc()
        metrics.PREVENTED.inc(any(kind in MALFORMING for kind, _ in found))

    def to_json(self) -> dict[str, Any]:
        by_choice = [
            list(dict.fromkeys(map(str, self.faults.get(choice, ()))))
            for choice in range(max(self.faults, default=-1) + 1)
        ]
        optional = {
            "faults_by_choice": len(by_choice) > 1 and by_choice,
            "ignored": self.ignored,
            "interventions": [
                {"kind": kind, "position": at, **({"choice": choice} if len(by_choice) > 1 else {})}
                for choice, found in sorted(self.interventions.items())
                for kind, at in found
            ],
            "mask": self.mask_reason and MaskPolicy.ALWAYS.value,
            "mask_reason": self.mask_reason,
            "prompt": self.prompt,
            "reasoning_cut": self.reasoning_cut,
            "sampling": dict(self.sampling),
            "stood_down": self.stood_down,
            "unenforced": self.unenforced,
            "unguardable": self.unguardable,
        }
        return {
            "mode": self.mode.value,
            "faults": list(dict.fromkeys(kind for kinds in by_choice for kind in kinds)),
            **{key: value for key, value in optional.items() if value},
        }
