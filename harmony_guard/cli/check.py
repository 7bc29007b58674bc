"""`harmony-guard check`: find, explain and repair faults in saved output."""

import argparse
import sys

from harmony_guard.ab.records import files_at
from harmony_guard.cli.check_report import CheckReport, JsonReport, TextReport
from harmony_guard.cli.saved_output import read_saved
from harmony_guard.cli.saved_turn import Saved
from harmony_guard.cli.tools_file import read_spec
from harmony_guard.errors import CommandError
from harmony_guard.files import STDIN, display_name
from harmony_guard.parsing import Turn
from harmony_guard.parsing.bodies import Allowance
from harmony_guard.parsing.parser import parse_served
from harmony_guard.protocol.faults import Fault, FaultKind
from harmony_guard.protocol.spec import TurnSpec

HELP = "Find, explain and repair faults in saved output."

_GRAMMAR_SECONDS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="Harmony text, token ids, JSON Lines, saved vLLM responses or a capture folder; "
        "standard input if none is given, or for -",
    )
    parser.add_argument(
        "--tools",
        metavar="FILE",
        help="what the model was offered: a JSON list of tools, or a saved request",
    )
    parser.add_argument(
        "--stop-stripped",
        action="store_true",
        help="the server removed the stop tokens, so a turn without one was not cut",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.epilog = "Exit status: 0 if there are no faults, 1 on faults, 2 on any error."


def run(args: argparse.Namespace) -> int:
    if not args.files and (sys.stdin is None or sys.stdin.isatty()):
        raise CommandError("name a file, or pipe saved output in")
    spec = None if args.tools is None else read_spec(args.tools)
    report = JsonReport() if args.json else TextReport()
    for given in args.files or [STDIN]:
        try:
            paths = files_at(given)
        except CommandError as error:
            report.add_error(str(error))
            continue
        for path in paths:
            _check_file(path, spec, args.stop_stripped, report)
    report.close()
    return 2 if report.unreadable else 1 if report.faults else 0


def _check_file(path: str, spec: TurnSpec | None, stop_stripped: bool, report: CheckReport) -> None:
    item = None
    try:
        for item in read_saved(path, stop_stripped):
            if isinstance(item, Saved):
                offered = spec or item.spec
                finish_reason = item.finish_reason or ("stop" if stop_stripped else None)
                turn = parse_served(item.tokens, offered, finish_reason, item.interventions)
                if offered:
                    _check_text_calls(turn, offered, len(item.tokens))
                report.add(path, item, turn)
            else:
                report.add_error(f"{display_name(path)}, line {item.line}: {item.cause}")
        if item is None:
            report.add_error(f"{display_name(path)} holds no model output")
    except CommandError as error:
        report.add_error(str(error))


def _check_text_calls(turn: Turn, spec: TurnSpec, end: int) -> None:
    """The parser loads no grammars, so it leaves a custom tool's to its host."""
    for call in turn.tool_calls:
        function = spec.function_at(call.recipient)
        if call.complete and function and function.takes_text and function.constraint:
            from harmony_guard.serving.text_calls import read_text

            allowance = Allowance()
            allowance.seconds = _GRAMMAR_SECONDS
            _, kinds = read_text(call.arguments, function.constraint, allowance)
            if FaultKind.SCHEMA_MISMATCH in kinds:
                turn.faults.append(Fault(FaultKind.SCHEMA_MISMATCH, end - 1))
