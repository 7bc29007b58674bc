"""The results on a terminal. Text from a model or a server goes out only as `Text`, escaped."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harmony_guard.ab import summary
from harmony_guard.ab.plan import Arm
from harmony_guard.ab.results import Results
from harmony_guard.ab.samples import Sample, Shown
from harmony_guard.files import printable

_STYLES = {
    "text": "",
    "marker": "cyan",
    "gap": "dim",
    "fault": "bold white on red",
    "intervention": "bold white on blue",
}


def print_sample(console: Console, sample: Sample) -> None:
    grid = Table(box=box.ROUNDED, expand=True, show_lines=True)
    for turn in sample.turns:
        grid.add_column(f"{turn.arm}: {turn.verdict}", ratio=1, overflow="fold")
    grid.add_row(*(_turn(turn) for turn in sample.turns))
    grid.add_row(*(_text(f"The client got: {t.reply or 'nothing'}") for t in sample.turns))
    console.print(
        _text(f"\n{sample.title}, on one prompt and seed: {sample.prompt}", keep="\n"), grid
    )


def print_results(console: Console, results: Results, page: Path) -> None:
    run = results.run
    console.line()
    console.print(_text(f"{run.settings.model}, {run.requests:,} requests an arm", "bold"))
    if run.stand_in:
        console.print(Text(summary.STAND_IN, "yellow"))

    headline, *details = summary.table(results).values()
    console.print(_table(run.arms, [headline]))
    for sentence in summary.findings(results):
        console.print(_text(sentence))
    for sentence in summary.cautions(results):
        console.print(_text(sentence, "yellow"))
    for arm, figures in results.arms.items():
        for error, count in figures.errors.items():
            console.print(_text(f"{arm}: {count} x {error}", "red"))
    console.print(_table(run.arms, details))
    console.print(_text(f"Report: {page}"), soft_wrap=True)


def _table(arms: list[Arm], sections: list[list[summary.TableRow]]) -> Table:
    grid = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for arm in arms:
        grid.add_column(arm, justify="right", overflow="fold")
    for rows in sections:
        for label, cells, is_key in rows:
            values = [cell.detail or cell.value if is_key else cell.value for cell in cells]
            grid.add_row(*map(_text, (label, *values)), style="bold" if is_key else None)
        grid.add_section()
    return grid


def _turn(turn: Shown) -> Text:
    text = Text()
    for kind, piece, at_fault, is_redrawn in turn.pieces:
        shown = f"[{piece}]" if kind in ("fault", "intervention") else piece
        style = "red underline" if at_fault else "blue underline" if is_redrawn else _STYLES[kind]
        text.append(_text(shown, style))
    for fault in turn.faults:
        text.append(f"\n\n{fault.kind}: {fault.kind.problem}", "red")
    return text


def _text(text: str, style: str = "", keep: str = "") -> Text:
    return Text(printable(text, keep=keep), style)
