"""Prometheus counters. They live in the API process, which is the one that serves `/metrics`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum

from prometheus_client import Counter

from harmony_guard.connection import TRIAL
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.faults import BUDGET, FaultKind
from harmony_guard.protocol.prompt_faults import PromptFault
from harmony_guard.serving import log
from harmony_guard.serving.settings import NAME, Mode


class TurnOutcome(StrEnum):
    CLEAN = "clean"
    REPAIRED = "repaired"
    """Malformed, but the client got a usable answer or call."""
    UNUSABLE = "unusable"
    TRUNCATED = "truncated"
    REJECTED = "rejected"
    """A 400 of ours."""
    UNFINISHED = "unfinished"
    """The client left, or the request failed."""
    UNREAD = "unread"
    """Mode `off`, or a request that only computes a prompt."""


IS_TRIAL = ContextVar(TRIAL, default=False)
"""The request is `ab`'s or `doctor`'s. They provoke faults, which must raise no alert."""


def note_trial(headers: Mapping[str, str]) -> None:
    IS_TRIAL.set(TRIAL in headers)


class _OfRealTraffic(Counter):
    def inc(self, amount: float = 1, exemplar: dict[str, str] | None = None) -> None:
        super().inc(0 if IS_TRIAL.get() else amount, exemplar)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    # No `vllm:` prefix: vLLM unregisters every metric that has one.
    return _OfRealTraffic(f"{NAME}_{name}", meaning, labels)


REQUESTS = _counter("requests", "Generated turns, and refused requests.", "mode", "outcome")
FAULTS = _counter("faults", "Faults that the parser found.", "mode", "kind")
PROMPT_FAULTS = _counter("prompt_faults", "Requests with a fault in the prompt.", "kind", "fixed")
INTERVENTIONS = _counter("interventions", "Tokens that the guard had drawn again.", "kind")
PREVENTED = _counter("prevented", "Turns that would have been malformed without the guard.")
REASONING_CUTS = _counter("reasoning_cuts", "Turns whose reasoning the budget closed or skipped.")
SAMPLING_CHANGES = _counter("sampling_changes", "Values that the policy changed.", "parameter")
STAND_DOWNS = _counter("stand_downs", "Turns that were to be masked, and were not.", "reason")
UNENFORCED = _counter("unenforced_schemas", "Schemas that a mask cannot enforce in full.")
UNGUARDABLE = _counter("unguardable", "Repaired requests that could not be guarded.", "reason")
CAPTURE_DROPS = _counter("capture_drops", "Turns that capture could not write.", "reason")
ERRORS = Counter(f"{NAME}_errors", "Errors of our own, each contained to one request.", ["hook"])

HOOKS = (
    "request",
    "prompt",
    "input",
    "stop",
    "parser",
    "admit",
    "compile",
    "mask",
    "accept",
    "rollback",
)


def start_at_zero() -> None:
    """`increase()` misses the first event of a series that did not exist before it."""
    for mode in (Mode.GUARD, Mode.REPAIR):
        for outcome in set(TurnOutcome) - {TurnOutcome.UNREAD}:
            REQUESTS.labels(mode, outcome)
        for kind in FaultKind:
            FAULTS.labels(mode, kind)
    for name in (*FaultKind, BUDGET):
        INTERVENTIONS.labels(name)
    for fault in PromptFault:
        PROMPT_FAULTS.labels(fault, "true")
        PROMPT_FAULTS.labels(fault, "false")
    for hook in HOOKS:
        ERRORS.labels(hook)
    for reason in ("backlog", "too_large", "error"):
        CAPTURE_DROPS.labels(reason)
    STAND_DOWNS.labels("refused_token")
    UNGUARDABLE.labels(TurnOutcome.REJECTED)


@contextmanager
def contained(hook: str, *client_errors: type[Exception]) -> Iterator[None]:
    """Count and swallow an error of ours, so that the caller can fall back."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (SpecError, *client_errors)):
            raise
        ERRORS.labels(hook).inc()
        log.warn_of_error(hook, error)
