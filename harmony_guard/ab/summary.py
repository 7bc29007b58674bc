"""The figures in words: the table and the sentences that the terminal and the page both show."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from harmony_guard.ab import stats
from harmony_guard.ab.grading import Measure
from harmony_guard.ab.plan import Arm, Run
from harmony_guard.ab.results import Figures, Results
from harmony_guard.ab.stats import Difference, Mean, Rate

STAND_IN = (
    "This is the stand-in, a tiny model that runs with no GPU. "
    "Its figures show that the tools work. They say nothing about gpt-oss."
)
NOTHING = "–"
_T = TypeVar("_T")
_TYPICAL_RATE = 0.01
_SUBJECTS = {
    Measure.MALFORMED: "Malformed turns",
    Measure.BROKEN: "Broken replies",
    Measure.SCHEMA_MISMATCH: "Schema mismatches",
    Measure.RIGHT_TOOL: "Right choices of tool",
    Measure.RIGHT_ARGUMENTS: "Right arguments",
    Measure.MADE_UP_CALL: "Calls made up",
    Measure.TRUNCATED: "Turns cut short",
}
_HEADLINE = (Measure.MALFORMED, Measure.BROKEN, Measure.SCHEMA_MISMATCH)
"""These are always reported, and the others if they have changed."""


class Cell(NamedTuple):
    value: str
    detail: str = ""


class TableRow(NamedTuple):
    label: str
    cells: list[Cell]
    is_key: bool = False


def percent(share: float) -> str:
    digits = 0 if share in (0, 1) else 3 if share < 0.0001 else 2 if share < 0.001 else 1
    return f"{share:.{digits}%}"


def interval(rate: Rate | Mean) -> str:
    return f"{percent(rate.low).rstrip('%')}–{percent(rate.high)}"


def describe(run: Run) -> list[tuple[str, str]]:
    """The model and the settings."""
    settings = run.settings
    api = f"{settings.api}, {'streamed' if settings.stream else 'not streamed'}"
    facts = {
        "Model": settings.model,
        "Engine": run.engine,
        "Server": settings.base_url,
        "API": settings.base_url and f"{api}, {settings.concurrency} at a time",
        "Workload": f"{run.workload}, {len(run.cases):,} prompts",
        "Requests": f"{run.requests:,} an arm, seed {settings.seed}",
        "Temperature": ", ".join(f"{t:g}" for t in settings.temperature) or "not swept",
        "Max tokens": ", ".join(map(str, settings.max_tokens)) or "not swept",
        "Sampling policy": "on" if settings.sampling_policy else "off in every arm",
        "Date": run.date,
    }
    return [(name, value) for name, value in facts.items() if value]


def table(results: Results) -> dict[str, list[TableRow]]:
    """Rows by section, with a cell for each arm. One that no arm can fill is left out."""
    arms = list(results.arms.values())

    def rates(label: str, measure: Measure, is_key: bool = False) -> TableRow:
        found = (figures.rates.get(measure) for figures in arms)
        cells = [Cell(percent(r.rate), f"{r.count}/{r.total}") if r else None for r in found]
        return TableRow(label, [cell or Cell(NOTHING) for cell in cells], is_key)

    def values(
        label: str, pick: Callable[[Figures], _T | None], show: Callable[[_T], str]
    ) -> TableRow:
        return TableRow(label, [Cell(NOTHING if (v := pick(f)) is None else show(v)) for f in arms])

    def paired(figures: Figures) -> Difference | None:
        return figures.against_baseline.get(Measure.MALFORMED)

    sections = {
        "Gain and harm": [
            rates("Malformed turns", Measure.MALFORMED, is_key=True),
            rates("Broken replies", Measure.BROKEN, is_key=True),
            rates("Schema mismatches", Measure.SCHEMA_MISMATCH, is_key=True),
            rates("Good replies changed", Measure.CHANGED_GOOD, is_key=True),
            rates("Changed by a prompt fix", Measure.CHANGED_BY_PROMPT, is_key=True),
        ],
        "What the model wrote": [
            values("Malformed, 95% interval", lambda f: f.rates.get(Measure.MALFORMED), interval),
            values(f"p, against {results.baseline}", paired, lambda d: _p(d.p_value)),
            rates("Refused by strict parser", Measure.STRICT_PARSER_REFUSED),
            rates("Cut short", Measure.TRUNCATED),
            values(
                "Probability removed", lambda f: f.removed_probability, lambda m: percent(m.mean)
            ),
        ],
        "Where the guard stepped in": [
            rates("Faults seen and prevented", Measure.PREVENTED),
            *(
                values(f"Stepped in: {kind}", partial(_interventions, kind), "{:,}".format)
                for kind in dict.fromkeys(kind for f in arms for kind in f.interventions)
            ),
        ],
        "What the client got": [
            rates("HTTP error", Measure.HTTP_ERROR),
            rates("No answer or call", Measure.EMPTY),
            rates("Written, but lost", Measure.LOST),
            rates("Unusable call", Measure.BAD_CALL),
            rates("Markup in the reply", Measure.MARKUP),
            rates("Reasoning in content", Measure.REASONING_LEAK),
        ],
        "Accuracy and cost": [
            rates("Right tool", Measure.RIGHT_TOOL),
            rates("Right arguments", Measure.RIGHT_ARGUMENTS),
            rates("Calls made up", Measure.MADE_UP_CALL),
            rates("Reasoning closed early", Measure.REASONING_CUT),
            values("Tokens saved in loops", lambda f: f.loop_tokens_saved or None, "{:,}".format),
            values("Output tokens, mean", lambda f: f.cost.output_tokens_mean, "{:,.1f}".format),
            values("Output tokens, p95", lambda f: f.cost.output_tokens_p95, "{:,.0f}".format),
            values("First token, median", lambda f: f.cost.first_token_seconds_p50, _milliseconds),
            values("First token, p95", lambda f: f.cost.first_token_seconds_p95, _milliseconds),
            values("Tokens/s a request", lambda f: f.cost.tokens_per_second, "{:,.0f}".format),
        ],
        "Transport": [
            values("Retries", lambda f: f.retries, str),
            values("No reply", lambda f: f.count(Measure.TRANSPORT_FAILURE), str),
        ],
    }
    return {
        title: filled
        for title, rows in sections.items()
        if (filled := [row for row in rows if any(cell.value != NOTHING for cell in row.cells)])
    }


def findings(results: Results) -> Iterator[str]:
    """What the run shows of its last arm against its first, and what it is too small to show."""
    baseline, arm = results.baseline, results.candidate
    before, after = results.arms[baseline], results.arms[arm]
    if (rate := after.rates.get(Measure.MALFORMED)) is None:
        yield f"No turn in {arm} could be graded."
        return

    for measure, subject in _SUBJECTS.items():
        change = after.against_baseline.get(measure)
        if change and (change.significant or measure in _HEADLINE):
            was, now = percent(before.rates[measure].rate), percent(after.rates[measure].rate)
            yield f"{subject}: {was} in {baseline}, {now} in {arm}. {_verdict(change)}"
        if measure is _HEADLINE[-1] and arm is not baseline:
            yield _changed(results)

    if rate.count == 0:
        yield (
            f"No turn in {arm} was malformed. At 95% confidence, {rate.total:,} turns put "
            f"its true rate below {percent(rate.high)}."
        )
    elif arm is baseline:
        yield f"Malformed turns: {percent(rate.rate)} in {arm} (95% interval {interval(rate)})."
    if (saved := after.rates.get(Measure.PREVENTED)) and saved.count:
        yield (
            f"By the guard's own reports, {saved.count:,} of {saved.total:,} turns in {arm} "
            f"({percent(saved.rate)}) would have been malformed without it."
        )
    needed = stats.requests_needed(_TYPICAL_RATE)
    if not before.count(Measure.MALFORMED) and before.graded < needed:
        yield (
            f"The sample is too small to rule out a rate of {_TYPICAL_RATE:.0%}: to see that "
            f"fall to zero takes about {needed:,} requests an arm."
        )
    if removed := after.removed_probability:
        yield (
            f"From the probability that the mask removed, {percent(removed.mean)} of turns "
            f"({interval(removed)}) would have left the grammar or the budget without it."
        )


def cautions(results: Results) -> Iterator[str]:
    """What a reader must know before trusting the figures."""
    run = results.run
    if results.missing:
        yield (
            f"The run is incomplete: {results.missing:,} of {run.requests * len(run.arms):,} "
            "requests have had no reply. The same command sends them."
        )
    if run.skipped_lines:
        yield f"Bad lines skipped in the workload: {run.skipped_lines:,}."
    yield from run.notes
    if (api := run.settings.api.title()) != "Chat":
        yield (
            f"{api} returns no token ids. Turns are graded on the ids of a replay: the same "
            f"request, sent as chat. Replies and timings are those of {api}."
        )
    if Arm.STRICT_TOOLS in run.arms:
        covered = sum(bool(trial.case.spec.may_call) for trial in run.trials)
        if covered < run.requests:
            yield (
                f"In strict-tools, vLLM's grammar covers the {covered:,} of {run.requests:,} "
                "requests that offer tools. The others run as in off."
            )
    for arm, figures in results.arms.items():
        counts = {
            "ended in an HTTP error and have no turn to grade": figures.requests
            - figures.graded
            - figures.count(Measure.TRANSPORT_FAILURE),
            "had a replay that differed, so their turn and reply are graded apart": (
                figures.replays_different
            ),
            "ran without the mask": figures.stood_down,
            "had a strict tool whose schema could not be enforced": figures.unenforced,
            "had their sampling changed by the policy": figures.sampling_changed,
            "were refused by the strict parser, but not counted as malformed": (
                figures.only_strict_parser_refused
            ),
        }
        yield from (
            f"In {arm}, {count:,} of {figures.requests:,} requests {what}."
            for what, count in counts.items()
            if count
        )


def _changed(results: Results) -> str:
    good = sum(graded.is_good for graded in results.grades[results.baseline].values())
    figures = results.arms[results.candidate]
    changed, by_prompt = map(figures.count, (Measure.CHANGED_GOOD, Measure.CHANGED_BY_PROMPT))
    sentence = (
        f"Good replies changed: {changed:,} of the {good:,} that had no fault in "
        f"{results.baseline} differ in {results.candidate}."
    )
    if changed:
        sentence += f" A prompt fix explains {by_prompt:,}, which leaves {changed - by_prompt:,}."
    repair = results.arms.get(Arm.REPAIR) if results.candidate is not Arm.REPAIR else None
    if repair and (anyway := repair.count(Measure.CHANGED_GOOD)):
        sentence += f" In repair, with no mask, {anyway:,} differ."
    return sentence


def _interventions(kind: str, figures: Figures) -> int | None:
    return figures.interventions.get(kind)


def _verdict(change: Difference) -> str:
    low, high = (f"{100 * end:+.1f}" for end in (change.low, change.high))
    span = f"95% interval {low} to {high}"
    if change.significant:
        p_value = _p(change.p_value)
        test = f"p {p_value}" if p_value.startswith("<") else f"p = {p_value}"
        return f"That is {100 * change.difference:+.1f} points ({span}; paired {test})."
    if change.requests_needed is None:
        return f"No difference was seen ({span} points)."
    return (
        f"The sample is too small to tell that from chance (paired p = {_p(change.p_value)}): "
        f"it would take about {change.requests_needed:,} requests an arm."
    )


def _p(value: float) -> str:
    return "< 0.001" if value < 0.001 else f"{value:.2g}"


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.0f} ms"
