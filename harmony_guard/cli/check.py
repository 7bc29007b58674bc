"""`harmony-guard check`: find, explain and repair faults in saved output."""

import argparse
import sys

from harmony_guard.cli.check_report import Checked, JsonReport, TextReport
from harmony_guard.cli.errors import CommandError
from harmony_guard.cli.saved_output import Saved, read_saved
from harmony_guard.cli.tools_file import read_spec
from harmony_guard.files import STDIN, UnreadableFileError, display_name
from harmony_guard.parsing import parse
from harmony_guard.protocol.forms import ROLE
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import Marker, encode_text

HELP = "Find, explain and repair faults in saved output."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="Harmony text, token ids, JSON Lines or saved vLLM responses; "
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
    parser.epilog = "Exit status: 0 if there are no faults, 1 on faults, 2 on unreadable input."


def run(args: argparse.Namespace) -> int:
    if not args.files and sys.stdin.isatty():
        raise CommandError("name a file, or pipe saved output in")
    spec = None if args.tools is None else read_spec(args.tools)
    finish_reason = "stop" if args.stop_stripped else None
    report = JsonReport() if args.json else TextReport()
    for path in args.files or [STDIN]:
        item = None
        try:
            for item in read_saved(path):
                if isinstance(item, Saved):
                    report.add(_check(path, item, spec, finish_reason))
                else:
                    report.add_error(f"{display_name(path)}, line {item.line}: {item.cause}")
            if item is None:
                report.add_error(f"{display_name(path)} holds no model output")
        except UnreadableFileError as error:
            report.add_error(str(error))
    report.close()
    return 2 if report.unreadable else 1 if report.faults else 0


def _check(path: str, saved: Saved, spec: TurnSpec | None, finish_reason: str | None) -> Checked:
    skipped = _prompt_length(saved.tokens)
    tokens = saved.tokens[skipped:]
    turn = parse(tokens, spec, finish_reason=saved.finish_reason or finish_reason)
    return Checked(path, saved.line, skipped, tokens, turn)


def _prompt_length(tokens: list[int]) -> int:
    """How many tokens come before the turn to check.

    Only a prompt starts with `<|start|>`. It takes in each earlier turn of the assistant that
    has no fault, so that a fault is never skipped.
    """
    if tokens[:1] != [Marker.START]:
        return 0
    role = encode_text(ROLE)
    start, in_turn = 0, False
    for index in (index for index, token in enumerate(tokens) if token == Marker.START):
        if tokens[index + 1 : index + 2] == role:
            start, in_turn = start if in_turn else index + 2, True
        elif in_turn and parse(tokens[start:index]).faults:
            break
        else:
            in_turn = False
    return start
