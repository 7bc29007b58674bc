"""Send what is not stored yet, one arm at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from harmony_guard.ab.outcome import Outcome
from harmony_guard.ab.plan import Arm, Run, Trial
from harmony_guard.ab.store import Store
from harmony_guard.errors import CommandError

_ROUND = 16
"""Requests for each worker before the next arm has its turn."""
_MAX_FAILURES_IN_A_ROW = 8


class ModelUnderTest(Protocol):
    def engine(self) -> str | None:
        """The name and version of what runs the model."""

    def check(self, arms: Sequence[Arm]) -> list[str]:
        """Raises CommandError if an arm would not take effect. Returns what it cannot tell."""

    def run_trials(
        self, arm: Arm, trials: Sequence[Trial], record: Callable[[Trial, Outcome], None]
    ) -> None:
        """Call `record` for each trial as soon as it ends."""


def send(run: Run, target: ModelUnderTest, store: Store) -> None:
    """Arms never overlap, since one masked request makes its whole batch wait.

    They take turns in rounds, so that a drift in the server's load falls on all alike, and a
    run that is stopped early still has pairs to compare.
    """
    done = {key for key, outcome in store.load_outcomes().items() if not outcome.undelivered}
    total = len(run.arms) * run.requests
    stored = sum(arm in run.arms and number < run.requests for arm, number in done)
    console, failures = Console(stderr=True), 0
    if stored:
        console.print(f"Resuming: {stored} of {total} results are stored already.", highlight=False)

    def record(arm: Arm, trial: Trial, outcome: Outcome) -> None:
        nonlocal failures
        store.add(arm, trial.number, outcome)
        progress.update(bar, advance=1, description=f"{arm:<12}")
        failures = failures + 1 if outcome.undelivered else 0
        if failures >= _MAX_FAILURES_IN_A_ROW:
            raise CommandError(
                f"{failures} requests in a row got no reply ({outcome.error}). "
                "Check the server and --timeout; the same command resumes"
            )

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    size = _ROUND * run.settings.concurrency
    with Progress(*columns, console=console, transient=True) as progress:
        bar = progress.add_task("", total=total, completed=stored)
        for start in range(0, run.requests, size):
            for arm in run.arms:
                trials = run.trials[start : start + size]
                if trials := [trial for trial in trials if (arm, trial.number) not in done]:
                    target.run_trials(arm, trials, partial(record, arm))
