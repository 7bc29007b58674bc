"""`harmony-guard prompt`: what the model is shown for a request, and what stock vLLM would hide."""

import argparse
import difflib
import json
import sys
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

from harmony_guard.ab.records import files_at, json_records
from harmony_guard.errors import CommandError
from harmony_guard.files import STDIN, display_name, printable, read_lines
from harmony_guard.streams import Unreadable

if TYPE_CHECKING:
    from harmony_guard.serving.prompt import Prompt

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
    status = shown = 0
    for place, record in _records(args.file or STDIN):
        try:
            prompt = _prompt(record, fix=not args.stock)
            text = json.dumps(_as_json(prompt)) if args.json else _as_text(place, prompt)
        except ValueError as error:
            print(f"harmony-guard prompt: {place}: {printable(str(error))}", file=sys.stderr)
            status = 2
        else:
            print("\n" * bool(shown and not args.json) + text)
            shown += 1
    if not (status or shown):
        raise CommandError(f"{display_name(args.file or STDIN)} holds no request")
    return status


def _records(given: str) -> Iterator[tuple[str, Any]]:
    for path in files_at(given):
        for line, value in json_records(read_lines(path)):
            is_list = isinstance(value, list) and not any(
                "role" in v for v in value if type(v) is dict
            )
            for record in value if is_list else [value]:
                yield f"{display_name(path)}, line {line}", record


def _prompt(record: Any, fix: bool) -> "Prompt":
    from harmony_guard.ab.bodies import unwrap
    from harmony_guard.apis.responses import STORED_ON_SERVER
    from harmony_guard.apis.routes import api_at, api_of
    from harmony_guard.serving.prompt import Prompt

    if isinstance(record, Unreadable):
        raise ValueError(record.cause)
    body = {"messages": record} if isinstance(record, list) else unwrap(record)
    if not isinstance(body, dict) or not body.keys() & {"messages", "input"}:
        raise ValueError("expected a request with `messages` or an `input`")
    if field := next((field for field in STORED_ON_SERVER if body.get(field)), None):
        raise ValueError(f"`{field}` refers to what a server has stored, which is not here to show")
    paths = [record.get(key) for key in ("route", "path", "url")] if type(record) is dict else []
    named = (api_at(path) for path in paths if isinstance(path, str))
    return Prompt(next(filter(None, named), None) or api_of(body), body, fix)


def _as_json(prompt: "Prompt") -> dict[str, Any]:
    from harmony_guard.parsing.tokens import spell

    faults = prompt.fixes.to_json()
    return {"prompt": spell(prompt.tokens), "token_ids": prompt.tokens, "faults": faults}


def _as_text(place: str, prompt: "Prompt") -> str:
    lines = [*_lines(prompt), "", f"{place}: {len(prompt.tokens):,} tokens"]
    if not prompt.fixes.found:
        lines[-1] += ", no faults"
    for kind, is_fixed in prompt.fixes.found:
        lines += [f"{kind} ({'fixed' if is_fixed else 'not fixed'}): {kind.problem}."]
        lines += [f"    {kind.fix}."] if is_fixed else []
    if prompt.fixes.is_on and prompt.fixes.changed_prompt:
        changes = difflib.unified_diff(_lines(prompt.unfixed()), _lines(prompt), n=1, lineterm="")
        if changed := list(changes)[2:]:
            lines += ["", "--- stock vLLM", "+++ harmony-guard", *changed]
    return "\n".join(lines)


def _lines(prompt: "Prompt") -> list[str]:
    """Each message begins a line. A marker that is only spelled out in text is shown as `<¦`."""
    from harmony_guard.parsing.tokens import spell
    from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker

    runs = (list(run) for _, run in groupby(prompt.tokens, lambda t: t < FIRST_SPECIAL or t))
    text = "".join(
        spell(run).replace("<|", "<¦")
        if run[0] < FIRST_SPECIAL
        else "\n" * (run[0] == Marker.START) + spell(run)
        for run in runs
    )
    return printable(text[1:], keep="\n\t").split("\n")
