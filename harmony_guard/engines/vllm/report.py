"""The `harmony_guard` field of a response, and the counters that say the same."""

from typing import Any

from harmony_guard.decoding.sampling import Change
from harmony_guard.engines.vllm import log, metrics
from harmony_guard.engines.vllm.metrics import Outcome
from harmony_guard.engines.vllm.options import Mode
from harmony_guard.parsing.turn import Turn
from harmony_guard.protocol.faults import FaultClass


class Report:
    """It never holds generated text."""

    def __init__(self, mode: Mode) -> None:
        self._asked = self.mode = mode
        """The mode that was asked for, until a turn runs in a weaker one."""
        self.stood_down: str | None = None
        self.sampling: dict[str, Change] = {}
        self.unenforced: list[str] = []
        self.reasoning_cut = False
        self.faults: dict[int, list[str]] = {}
        """By the index of the choice."""

    def add_sampling_changes(self, changes: dict[str, Change]) -> None:
        for name in changes.keys() - self.sampling:
            metrics.SAMPLING_CHANGES.labels(name).inc()
        self.sampling |= changes

    def add_unenforced(self, tools: list[str]) -> None:
        self.unenforced = tools
        metrics.UNENFORCED.inc(len(tools))

    def add_unread_turn(self, reason: str | None) -> None:
        self.mode, self.stood_down = Mode.OFF, reason
        metrics.REQUESTS.labels(Mode.OFF, Outcome.UNREAD).inc()

    def add_turn(self, choice: int, turn: Turn, stood_down: str | None, cut: bool) -> None:
        mode = Mode.REPAIR if stood_down else self._asked
        if stood_down:
            self.mode, self.stood_down = mode, stood_down
            metrics.STAND_DOWNS.labels(stood_down).inc()
        kinds = [fault.kind for fault in turn.faults]
        self.faults.setdefault(choice, []).extend(kinds)
        for kind in kinds:
            metrics.FAULTS.labels(mode, kind).inc()
        if cut:
            self.reasoning_cut = True
            metrics.REASONING_CUTS.inc()

        classes = {kind.fault_class for kind in kinds}
        if FaultClass.FORMAT in classes:
            outcome = Outcome.REPAIRED if turn.usable else Outcome.UNUSABLE
            log.warn(outcome, f"a malformed turn ({outcome}): {', '.join(dict.fromkeys(kinds))}")
        else:
            outcome = Outcome.TRUNCATED if FaultClass.TRUNCATION in classes else Outcome.CLEAN
        metrics.REQUESTS.labels(mode, outcome).inc()

    def to_json(self) -> dict[str, Any]:
        by_choice = [
            list(dict.fromkeys(map(str, self.faults.get(choice, ()))))
            for choice in range(max(self.faults, default=-1) + 1)
        ]
        optional = {
            "faults_by_choice": len(by_choice) > 1 and by_choice,
            "reasoning_cut": self.reasoning_cut,
            "sampling": {name: change._asdict() for name, change in self.sampling.items()},
            "stood_down": self.stood_down,
            "unenforced": self.unenforced,
        }
        return {
            "mode": self.mode.value,
            "faults": list(dict.fromkeys(kind for kinds in by_choice for kind in kinds)),
            **{key: value for key, value in optional.items() if value},
        }
