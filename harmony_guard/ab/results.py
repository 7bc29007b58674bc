"""From stored outcomes to the figures of each arm."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from harmony_guard.ab import stats
from harmony_guard.ab.grading import Grade, Measure, changes, grade, made_up_call
from harmony_guard.ab.plan import Arm, Run, Trial
from harmony_guard.ab.stats import Difference, Mean, Rate
from harmony_guard.ab.store import FORMAT, Outcomes
from harmony_guard.protocol.faults import UNOFFERED, FaultKind

FACTORS: dict[str, Callable[[Trial], Any]] = {
    "temperature": lambda trial: trial.request.get("temperature"),
    "max_tokens": lambda trial: trial.request.get("max_tokens"),
    "group": lambda trial: trial.case.group,
}
"""What the malformed rate is broken down by."""


@dataclass(frozen=True)
class Cost:
    """Over the replies that succeeded. A value is None if nothing measured it."""

    output_tokens_mean: float | None
    output_tokens_p95: float | None
    first_token_seconds_p50: float | None
    first_token_seconds_p95: float | None
    tokens_per_second: float | None
    """As one request sees it, from sending to the last token."""


@dataclass(frozen=True)
class Figures:
    requests: int
    rates: dict[Measure, Rate]
    against_baseline: dict[Measure, Difference]
    faults: dict[str, int]
    """Malformed turns by kind. A turn counts once for each kind that it has."""
    interventions: dict[str, int]
    """Guarded turns by the kinds of their interventions, counted in the same way."""
    loop_tokens_saved: int
    """How many fewer tokens than the baseline it took, in turns where it closed a loop."""
    malformed_by: dict[str, dict[str, Rate]]
    only_strict_parser_refused: int
    errors: dict[str, int]
    retries: int
    replays_different: int
    stood_down: int
    unenforced: int
    sampling_changed: int
    cost: Cost
    removed_probability: Mean | None
    """The chance that a turn would have left the mask. Only transformers can measure it."""

    def count(self, measure: Measure) -> int:
        return self.rates[measure].count if measure in self.rates else 0

    @property
    def graded(self) -> int:
        """How many requests have token ids. Rates of turns are out of these."""
        return self.rates[Measure.MALFORMED].total if Measure.MALFORMED in self.rates else 0


class Results:
    def __init__(self, run: Run, outcomes: Outcomes) -> None:
        self.run = run
        self.baseline, self.candidate = run.arms[0], run.arms[-1]
        self.grades = {
            arm: {
                trial.number: grade(trial, outcomes[arm, trial.number])
                for trial in run.trials
                if (arm, trial.number) in outcomes
            }
            for arm in run.arms
        }
        self._compare_with_baseline()
        self.arms = {arm: self._figures(arm) for arm in run.arms}
        self.missing = sum(
            run.requests - figures.requests + figures.count(Measure.TRANSPORT_FAILURE)
            for figures in self.arms.values()
        )
        """How many requests have had no reply yet."""

    def gate(self, limit: float) -> str | None:
        """Why the most guarded arm is over the limit, if it is. What was not graded cannot pass."""
        figures, requests = self.arms[self.candidate], self.run.requests
        malformed, ungraded = figures.count(Measure.MALFORMED), requests - figures.graded
        if (malformed + ungraded) / requests <= limit:
            return None
        return (
            f"{self.candidate} has {malformed} malformed and {ungraded} ungraded of {requests} "
            f"requests, which is above {100 * limit:g}%"
        )

    def to_json(self) -> dict[str, Any]:
        """`results.json`. Apart from the server's error messages, it holds no text of a turn."""
        run = self.run
        return {
            "format": FORMAT,
            "model": run.settings.model,
            "stand_in": run.stand_in,
            "engine": run.engine,
            "date": run.date,
            "workload": run.workload,
            "skipped_lines": run.skipped_lines,
            "settings": asdict(run.settings),
            "complete": not self.missing,
            "baseline": self.baseline,
            "arms": {
                arm: {"requests": figures.requests, "graded": figures.graded}
                | {measure.value: figures.count(measure) for measure in Measure}
                | asdict(figures)
                for arm, figures in self.arms.items()
            },
        }

    def _compare_with_baseline(self) -> None:
        for grades in self.grades.values():
            for number, graded in grades.items():
                if (before := self.grades[self.baseline].get(number)) is None:
                    continue
                graded.marks.update(changes(before, graded))
                has_ids = before.outcome.token_ids and graded.outcome.token_ids
                if has_ids and not self.baseline.is_masked:
                    is_suspect = any(fault.kind in UNOFFERED for fault in before.faults)
                    is_made_up = is_suspect and made_up_call(before, graded)
                    graded.marks[Measure.MADE_UP_CALL] = is_made_up

    def _figures(self, arm: Arm) -> Figures:
        grades = list(self.grades[arm].values())
        baseline = {} if arm is self.baseline else self.grades[self.baseline]
        pairs = [(baseline[n].marks, g.marks) for n, g in self.grades[arm].items() if n in baseline]
        outcomes = [g.outcome for g in grades]
        reports = [outcome.report or {} for outcome in outcomes]
        faults = Counter(kind for g in grades for kind in sorted({f.kind.value for f in g.faults}))
        interventions = Counter(kind for o in outcomes for kind in dict(o.interventions))
        errors = Counter(
            o.error if o.undelivered else f"HTTP {o.status}: {o.error}"
            for o in outcomes
            if o.error is not None
        )
        errors.update(f"In the replay, {o.replay_error}" for o in outcomes if o.replay_error)
        return Figures(
            requests=len(grades),
            rates={m: found for m in Measure if (found := _rate(grades, m))},
            against_baseline={
                m: change
                for m in Measure
                if (change := stats.difference((a[m], b[m]) for a, b in pairs if m in a and m in b))
            },
            faults=dict(faults.most_common()),
            interventions=dict(interventions.most_common()),
            loop_tokens_saved=sum(
                baseline[n].outcome.output_tokens - g.outcome.output_tokens
                for n, g in self.grades[arm].items()
                if n in baseline and FaultKind.LOOP in dict(g.outcome.interventions)
            ),
            malformed_by={name: _break_down(grades, level) for name, level in FACTORS.items()},
            only_strict_parser_refused=sum(
                g.marks.get(Measure.STRICT_PARSER_REFUSED, False) and not g.faults for g in grades
            ),
            errors=dict(errors.most_common()),
            retries=sum(outcome.retries for outcome in outcomes),
            replays_different=sum(o.replay == "different" and o.error is None for o in outcomes),
            stood_down=sum("stood_down" in report for report in reports),
            unenforced=sum("unenforced" in report for report in reports),
            sampling_changed=sum("sampling" in report for report in reports),
            cost=_cost(grades),
            removed_probability=stats.mean(
                o.removed_probability for o in outcomes if o.removed_probability is not None
            ),
        )


def _rate(grades: Iterable[Grade], measure: Measure) -> Rate | None:
    marks = [g.marks[measure] for g in grades if measure in g.marks]
    return stats.rate(sum(marks), len(marks))


def _break_down(grades: list[Grade], level_of: Callable[[Trial], Any]) -> dict[str, Rate]:
    levels = defaultdict(list)
    for graded in grades:
        if (level := level_of(graded.trial)) is not None:
            levels[level].append(graded)
    return {
        f"{level:g}" if isinstance(level, float) else str(level): found
        for level in sorted(levels)
        if (found := _rate(levels[level], Measure.MALFORMED))
    }


def _cost(grades: list[Grade]) -> Cost:
    good = [g.outcome for g in grades if g.outcome.error is None]
    tokens, seconds = [o.output_tokens for o in good], sum(o.seconds for o in good)
    waits = [o.first_token_seconds for o in good if o.first_token_seconds is not None]
    return Cost(
        output_tokens_mean=sum(tokens) / len(tokens) if tokens else None,
        output_tokens_p95=float(np.percentile(tokens, 95)) if tokens else None,
        first_token_seconds_p50=float(np.median(waits)) if waits else None,
        first_token_seconds_p95=float(np.percentile(waits, 95)) if waits else None,
        tokens_per_second=sum(tokens) / seconds if seconds else None,
    )
