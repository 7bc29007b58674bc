"""`harmony-guard prompt`: what the model is shown for a request, and what stock vLLM would hide."""

import argparse
import difflib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import harmony_guard  # Its `render` loads the vocabulary when first used: not for `--help`.
from harmony_guard.ab.bodies import unwrap
from harmony_guard.ab.records import files_at, json_records
from harmony_guard.apis.request import member
from harmony_guard.apis.routes import api_at
from harmony_guard.errors import CommandError
from harmony_guard.files import STDIN, display_name, printable, read_lines
from harmony_guard.parsing.tokens import spell
from harmony_guard.protocol.prompt_faults import PromptFault
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker
from harmony_guard.streams import Unreadable

HELP = "Show the prompt of a request, and its faults."


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        metavar="FILE",
        help="chat, Responses or Messages requests as JSON or JSON Lines, or a capture file or "
        "folder; standard input if none is given, or for -",
    )
    add("--stock", action="store_true", help="show stock vLLM's prompt, and fix nothing")
    add("--json", action="store_true", help="print one JSON object for each request")
    parser.epilog = "Exit status: 0 if every request could be shown, and otherwise 2."


def run(args: argparse.Namespace) -> int:
    if not args.file and (sys.stdin is None or sys.stdin.isatty()):
        raise CommandError("name a file, or pipe a request in")
    status = shown = faulty = 0
    totals: Counter[str] = Counter()
    for place, record in _records(args.file or STDIN):
        try:
            prompt = _render(record, fix=not args.stock)
            text = json.dumps(_as_json(prompt)) if args.json else _as_text(place, prompt, record)
        except ValueError as error:
            print(f"harmony-guard prompt: {place}: {printable(str(error))}", file=sys.stderr)
            status = 2
        else:
            print("\n" * bool(shown and not args.json) + text)
            shown, faulty = shown + 1, faulty + bool(prompt.faults)
            totals.update(map(_label, prompt.faults))
    if not (status or shown):
        raise CommandError(f"{display_name(args.file or STDIN)} holds no request")
    if shown > 1 and not args.json:
        print(f"\n{shown:,} requests, {faulty:,} with faults")
        for label, count in totals.most_common():
            print(f"{count:>7,}  {label}")
    return status


def _records(given: str) -> Iterator[tuple[str, Any]]:
    for path in files_at(given):
        for line, value in json_records(read_lines(path)):
            is_list = isinstance(value, list) and not any(
                "role" in v for v in value if type(v) is dict
            )
            for record in value if is_list else [value]:
                yield f"{display_name(path)}, line {line}", record


def _render(record: Any, fix: bool) -> "harmony_guard.Rendered":
    if isinstance(record, Unreadable):
        raise ValueError(record.cause)
    body = {"messages": record} if isinstance(record, list) else unwrap(record)
    paths = [record.get(key) for key in ("route", "path", "url")] if type(record) is dict else []
    route = next((path for path in paths if type(path) is str and api_at(path)), None)
    builtins = member(member(record, "spec"), "builtin_tools") or ()  # A capture has them.
    return harmony_guard.render(body, route, fix=fix, builtin_tools=builtins)


def _as_json(prompt: "harmony_guard.Rendered") -> dict[str, Any]:
    tokens = prompt.token_ids
    return {"prompt": spell(tokens), "token_ids": tokens, "faults": prompt.faults}


def _as_text(place: str, prompt: "harmony_guard.Rendered", record: Any) -> str:
    own = _lines(prompt.token_ids)
    lines = [*own, "", f"{place}: {len(prompt.token_ids):,} tokens"]
    if not prompt.faults:
        lines[-1] += ", no faults"
    for fault in prompt.faults:
        kind = PromptFault[str(fault["kind"]).upper()]
        lines += [f"{_label(fault)}: {kind.problem}."]
        lines += [f"    {kind.fix}."] if fault["fixed"] else []
    if any(fault["fixed"] for fault in prompt.faults):
        stock = _lines(_render(record, fix=False).token_ids)
        if changed := list(difflib.unified_diff(stock, own, n=1, lineterm=""))[2:]:
            lines += ["", "--- stock vLLM", "+++ harmony-guard", *changed]
    return "\n".join(lines)


def _label(fault: dict[str, object]) -> str:
    return f"{fault['kind']} ({'fixed' if fault['fixed'] else 'not fixed'})"


def _lines(tokens: list[int]) -> list[str]:
    """Each message begins a line. A marker that is only spelled out in text is shown as `<¦`."""
    runs = (list(run) for _, run in groupby(tokens, lambda t: t < FIRST_SPECIAL or t))
    text = "".join(
        spell(run).replace("<|", "<¦")
        if run[0] < FIRST_SPECIAL
        else "\n" * (run[0] == Marker.START) + spell(run)
        for run in runs
    )
    return printable(text[1:], keep="\n\t").split("\n")
