"""Matchers that hold one message body to a schema, a regex, a choice or a grammar.

Each kind is translated into rules (`lark`) over regular terms (`terms`), and llguidance runs
those. The translation may leave out a valid text, but never lets in an invalid one: a keyword
that it does not know how to enforce is refused, or left out if the caller is `lenient`.
llguidance caps the work of every step, and never sees a user's own syntax.
"""

import json
import sys
import threading
from contextlib import suppress
from typing import Any

from cachetools import LRUCache, cached

from harmony_guard.constraints import export, grammar, lark, nodes, patterns, schema, sets
from harmony_guard.constraints.counting import marks_layer
from harmony_guard.constraints.guidance import Program
from harmony_guard.constraints.interface import Compiled, Matcher
from harmony_guard.constraints.lengths import Lengths, MarkedLengths, MarksNeeded, ShortLengths
from harmony_guard.constraints.limits import (
    CACHE_BYTES,
    LIBRARY,
    MAX_DEPTH,
    MAX_GRAMMAR_BYTES,
    QUICK,
    SERVER,
    CostLimits,
)
from harmony_guard.constraints.multiples import multiples_layer
from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.sizes import excess
from harmony_guard.constraints.terms import either, literal
from harmony_guard.files import printable
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from harmony_guard.protocol.errors import LimitError, SpecError

__all__ = [
    "Compiled",
    "LimitError",
    "Matcher",
    "check_size",
    "compile_constraint",
    "compile_quickly",
    "export_schema",
    "unenforced",
]


def compile_constraint(constraint: Constraint, owner: str, lenient: bool = False) -> Compiled:
    """Compile `constraint`, or find it in the cache. Any thread may call this.

    Args:
        lenient: leave out of a JSON schema what cannot be enforced within a server's limits. At
            worst any value passes, or any object as arguments. Otherwise a schema that is past
            those limits is compiled under the higher ones in `LIBRARY`.

    Raises:
        SpecError: it cannot be enforced. The message starts with `owner`. For a lenient schema
            this is always a `LimitError`.
    """
    outcome = _exact(constraint, owner)
    if isinstance(outcome, str) and constraint.is_schema:
        outcome = _outcome(constraint, lenient, SERVER if lenient else LIBRARY)[0]
        if isinstance(outcome, str) and lenient:
            outcome = _exact(Constraint(constraint.kind, "{}"), owner)
    if isinstance(outcome, str):
        raise SpecError(f"{owner}: {outcome}")
    return outcome


def compile_quickly(constraint: Constraint) -> Compiled:
    """A schema, leniently, for a caller that others wait for. Raises SpecError if it is costly."""
    if len(constraint.source) > MAX_GRAMMAR_BYTES or excess(constraint):
        raise LimitError("the schema is too large to compile at once")
    if isinstance(outcome := _outcome(constraint, True, QUICK)[0], str):
        raise SpecError(outcome)
    return outcome


def unenforced(constraint: Constraint, owner: str) -> str | None:
    """Why a server cannot enforce all of `constraint`, if it cannot, starting with `owner`.

    This compiles it leniently, and raises as that does.
    """
    compile_constraint(constraint, owner, lenient=True)
    outcome = _exact(constraint, owner)
    return f"{owner}: {outcome}" if isinstance(outcome, str) else None


def check_size(constraint: Constraint, owner: str) -> None:
    """Raise `LimitError` if `constraint` is too long or too deep. Nothing is translated."""
    if reason := excess(constraint):
        raise LimitError(f"{owner}: {reason}")


def export_schema(constraint: Constraint) -> dict[str, Any] | None:
    """A schema for which xgrammar's converter yields only valid instances, if there is one."""
    if not constraint.is_schema:
        return None
    try:
        compile_constraint(constraint, "the schema")
        return export.rebuild(_roots(constraint), Fuel(constraint.source, LIBRARY))
    except (SpecError, Refusal, RecursionError):
        return None


def _exact(constraint: Constraint, owner: str) -> Compiled | str:
    with _lock:
        known = _cache.get((constraint, False, SERVER))
    if known is None:
        check_size(constraint, owner)
    return (known or _outcome(constraint, False, SERVER))[0]


_Outcome = tuple[Compiled | str, int]
"""The program or the reason for refusing it, and the bytes that it takes up in the cache."""

_cache: LRUCache[tuple[object, ...], _Outcome] = LRUCache(CACHE_BYTES, lambda entry: entry[1])
_lock = threading.Condition()
"""Threads that need the same constraint wait for the one that is compiling it."""


@cached(_cache, key=lambda *arguments: arguments, lock=_lock, condition=_lock)
def _outcome(constraint: Constraint, lenient: bool, limits: CostLimits) -> _Outcome:
    size = sys.getsizeof(constraint.source) + 2000
    try:
        program = _compile(constraint, lenient, limits)
    except Refusal as refusal:
        # It may quote the user's text, and it goes into responses and logs.
        return printable(str(refusal)[:1000]), size
    except RecursionError:
        return f"it is nested past the depth limit of {MAX_DEPTH}", size
    except UnicodeError:
        return "it holds a lone surrogate, which is not text", size
    return program, size + program.size


def _compile(constraint: Constraint, lenient: bool, limits: CostLimits) -> Compiled:
    def build(lengths: type[Lengths]) -> Compiled:
        fuel = Fuel(constraint.source, limits)
        return _build(constraint, lenient, fuel, lengths(limits.counted))

    with suppress(MarksNeeded):
        return build(ShortLengths)
    try:
        return build(MarkedLengths)
    except Refusal:
        # Marks make a pattern larger, so it may still fit without them.
        if not lenient:
            with suppress(Refusal):
                return build(Lengths)
        raise


def _build(constraint: Constraint, lenient: bool, fuel: Fuel, lengths: Lengths) -> Compiled:
    kind, source = constraint
    start: lark.Symbol
    steps = None
    match kind:
        case ConstraintKind.REGEX:
            start = patterns.full_match(source, fuel)
        case ConstraintKind.CHOICE:
            start = either(map(literal, json.loads(source)))
        case ConstraintKind.GRAMMAR:
            start = grammar.translate(source, fuel)
        case _:
            translator = schema.Translator(fuel, lengths)
            start, steps = translator.document(_roots(constraint, lenient)), translator.steps
    program = Program(start, fuel)
    # A schema's costly parts have had their own dry runs.
    if not program.dry_run(1 if constraint.is_schema else 12):
        raise Refusal("no text satisfies it, or only the empty one")
    if steps:
        program.layers.append(multiples_layer(steps))
    if isinstance(lengths, MarkedLengths):
        program.layers.append(marks_layer())
    if sets.MARK in lark.symbols(start):
        program.layers.append(sets.sets_layer())
    return program


def _roots(constraint: Constraint, lenient: bool = False) -> list[nodes.Node]:
    is_shape = constraint.kind is ConstraintKind.SHAPE
    root = nodes.read(constraint.source or "{}", lenient=lenient, has_bounds=not is_shape)
    if constraint.kind is ConstraintKind.JSON_SCHEMA:
        return [root]
    return [root, root.derive({"type": "object"})]
