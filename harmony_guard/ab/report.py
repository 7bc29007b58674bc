"""`report.html`: one page with no script, that loads nothing."""

import math
from collections.abc import Iterable

from jinja2 import Environment, PackageLoader, StrictUndefined

from harmony_guard.ab import summary
from harmony_guard.ab.grading import Measure
from harmony_guard.ab.plan import Arm
from harmony_guard.ab.results import Results
from harmony_guard.ab.samples import choose_harms, choose_samples
from harmony_guard.ab.stats import Rate, rate
from harmony_guard.files import printable
from harmony_guard.protocol.faults import FaultKind

_MAX_SAMPLES, _MAX_HARMS = 6, 2
_MAX_LEVELS = 12
_MAX_TICKS = 5
_ARMS = {
    Arm.OFF: "no guard",
    Arm.STRICT_TOOLS: "vLLM's own grammar",
    Arm.REPAIR: "tolerant parser only",
    Arm.STOCK_PROMPT: "mask and parser, on vLLM's prompt",
    Arm.GUARD: "mask, parser and prompt",
}

Grid = dict[str, dict[Arm, Rate]]
"""Rates by the level of a factor, and then by arm."""


class Axis:
    """From zero to a round rate at or above every value."""

    def __init__(self, values: Iterable[float]) -> None:
        most = max(values, default=0) or 0.01
        steps = (digit * 10.0**power for power in range(-7, 0) for digit in (1, 2, 5))
        step = next(step for step in steps if most <= step * _MAX_TICKS)
        self.ticks = [step * count for count in range(math.ceil(round(most / step, 9)) + 1)]

    def at(self, value: float) -> float:
        """The distance along the axis, in percent."""
        return round(100 * value / self.ticks[-1], 2)


def render_report(results: Results) -> str:
    pages = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(percent=summary.percent, interval=summary.interval, cells=_cells)
    pages.globals.update(Axis=Axis, FaultKind=FaultKind, Measure=Measure, arms=results.arms)
    settings = results.run.settings
    return pages.get_template("report.html").render(
        results=results,
        run=results.run,
        summary=summary,
        meanings=_ARMS,
        malformed=_by_arm(results, Measure.MALFORMED),
        broken=_by_arm(results, Measure.BROKEN),
        kinds=_by_kind(results),
        temperatures=_by_factor(results, "temperature"),
        budgets=_by_factor(results, "max_tokens") if len(settings.max_tokens) > 1 else {},
        groups=_by_factor(results, "group"),
        harms=choose_harms(results, _MAX_HARMS),
        samples=choose_samples(results, _MAX_SAMPLES),
    )


def _cells(grid: Grid) -> list[Rate]:
    return [cell for rates in grid.values() for cell in rates.values()]


def _by_arm(results: Results, measure: Measure) -> dict[Arm, Rate]:
    return {arm: f.rates[measure] for arm, f in results.arms.items() if measure in f.rates}


def _by_kind(results: Results) -> Grid:
    grid: Grid = {}
    for kind in dict.fromkeys(kind for figures in results.arms.values() for kind in figures.faults):
        for arm, figures in results.arms.items():
            if found := rate(figures.faults.get(kind, 0), figures.graded):
                grid.setdefault(kind, {})[arm] = found
    return grid


def _by_factor(results: Results, factor: str) -> Grid:
    """Empty if the factor has too many levels to draw; `results.json` still has them."""
    grid: Grid = {}
    for arm, figures in results.arms.items():
        for level, found in figures.malformed_by[factor].items():
            grid.setdefault(level, {})[arm] = found
    return grid if len(grid) <= _MAX_LEVELS else {}
