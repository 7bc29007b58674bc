"""A comparison from start to end: check, send, grade, and write the results."""

import json
from dataclasses import replace
from datetime import date
from pathlib import Path

from rich.console import Console

from harmony_guard.ab import terminal
from harmony_guard.ab.plan import Run
from harmony_guard.ab.report import render_report
from harmony_guard.ab.results import Results
from harmony_guard.ab.runner import ModelUnderTest, send
from harmony_guard.ab.samples import choose_harms, choose_samples
from harmony_guard.ab.store import Store
from harmony_guard.errors import CommandError
from harmony_guard.files import display_name


def compare(run: Run, target: ModelUnderTest, folder: Path, samples: int = 0) -> Results:
    """Run or resume. Whatever stops the run, the results so far are reported.

    Args:
        samples: how many turns of each sort to print before the table.
    """
    with Store(folder).locked() as store:
        run = store.resumed(run)
        notes = target.check(run.arms)
        run = replace(run, engine=target.engine(), date=date.today().isoformat(), notes=notes)
        store.begin(run)
        try:
            send(run, target, store)
        finally:
            results = _publish(run, store, samples)
        return results


def rebuild(folder: Path) -> Results:
    """Grade and report a stored run again."""
    if not Store(folder).exists():
        raise CommandError(f"{display_name(folder)} holds no stored run")
    with Store(folder).locked() as store:
        return _publish(store.load_run(), store, samples=0)


def discard(folder: Path, workload: str) -> None:
    """Make room for a fresh run. Only a run of the same workload is ever removed."""
    with Store(folder).locked() as store:
        if not store.exists():
            return
        if store.load_run().workload != workload:
            raise CommandError(f"{display_name(folder)} holds another run; choose another --out")
        store.clear()


def _publish(run: Run, store: Store, samples: int) -> Results:
    results = Results(run, store.load_outcomes())
    store.write("results.json", json.dumps(results.to_json(), indent=2) + "\n")
    page = store.write("report.html", render_report(results))
    console = Console()
    for sample in choose_samples(results, samples) + choose_harms(results, samples):
        terminal.print_sample(console, sample)
    terminal.print_results(console, results, page.absolute())
    return results
