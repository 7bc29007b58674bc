"""`harmony-guard grammar`."""

import argparse
import sys
from importlib import metadata

from packaging.version import Version

from harmony_guard.cli.tools_file import read_spec
from harmony_guard.errors import CommandError
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec

HELP = "Print the whole-turn grammar, for other engines."
_NEEDS = "0.2.9"  # Before it, a grammar cannot hold a stop token.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", choices=("ebnf", "structural-tag"), default="ebnf", help="default: ebnf"
    )
    parser.add_argument(
        "--tools",
        metavar="FILE",
        help="a JSON list of tools, or a saved request (default: plain chat)",
    )


def run(args: argparse.Namespace) -> int:
    spec = read_spec(args.tools) if args.tools else TurnSpec()
    from harmony_guard.decoding.export import Export

    try:
        export = Export(spec)
    except SpecError as error:
        raise CommandError(f"{args.tools}: {error}") from None
    for owner in export.unenforced:
        print(f"warning: only the guard can enforce {owner}; not this grammar", file=sys.stderr)
    if Version(installed := metadata.version("xgrammar")) < Version(_NEEDS):
        needs = (
            f"the engine needs xgrammar {_NEEDS} for this grammar; {installed} is installed here"
        )
        print(f"warning: {needs}", file=sys.stderr)
    grammar = export.ebnf() if args.format == "ebnf" else export.structural_tag()
    sys.stdout.buffer.write(grammar.encode())  # engines read UTF-8, whatever the locale
    return 0
