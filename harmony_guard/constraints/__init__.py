"""Matchers that hold one message body to a schema, a regex, a choice or a grammar.

Each kind is translated into rules (`lark`) over regular terms (`terms`), and llguidance runs
those. The translation may leave out a valid text, but never lets in an invalid one: a keyword
that it does not know how to enforce is refused. llguidance caps the work of every step, and
never sees a user's own syntax.
"""

import json
import sys
import threading
from typing import Any

from cachetools import LRUCache, cached

from harmony_guard.constraints import export, grammar, lark, nodes, patterns, schema, sets
from harmony_guard.constraints.guidance import Program
from harmony_guard.constraints.interface import Compiled, Matcher
from harmony_guard.constraints.limits import CACHE_BYTES, MAX_DEPTH, MAX_SOURCE_BYTES
from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.terms import either, literal
from harmony_guard.files import printable
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from harmony_guard.protocol.errors import SpecError

__all__ = ["Compiled", "Matcher", "compile_constraint", "export_schema"]

_SCHEMAS = (ConstraintKind.JSON_SCHEMA, ConstraintKind.ARGUMENTS)


def compile_constraint(constraint: Constraint, owner: str) -> Compiled:
    """Compile `constraint`, or find it in the cache. Any thread may call this.

    Raises:
        SpecError: it cannot be enforced. The message starts with `owner`.
    """
    if len(constraint.source) > MAX_SOURCE_BYTES:
        raise SpecError(f"{owner}: it is larger than the limit of {MAX_SOURCE_BYTES} bytes")
    outcome, _ = _outcome(constraint)
    if isinstance(outcome, str):
        raise SpecError(f"{owner}: {outcome}")
    return outcome


def export_schema(constraint: Constraint) -> dict[str, Any] | None:
    """A schema for which xgrammar's converter yields only valid instances, if there is one."""
    if constraint.kind not in _SCHEMAS:
        return None
    if isinstance(_outcome(constraint)[0], str):
        return None
    try:
        return export.rebuild(_roots(constraint), Fuel(constraint.source))
    except (Refusal, RecursionError):
        return None


@cached(LRUCache(CACHE_BYTES, getsizeof=lambda entry: entry[1]), lock=threading.Lock())
def _outcome(constraint: Constraint) -> tuple[Compiled | str, int]:
    """The program or the reason for refusing it, and the bytes that the cache then holds."""
    size = sys.getsizeof(constraint.source) + 2000
    try:
        program = _compile(constraint)
    except Refusal as refusal:
        # It may quote the user's text, and it goes into responses and logs.
        return printable(str(refusal)[:1000]), size
    return program, size + program.size


def _compile(constraint: Constraint) -> Compiled:
    fuel = Fuel(constraint.source)
    try:
        start = _translate(constraint, fuel)
        program = Program(start, fuel)
    except RecursionError:
        raise Refusal(f"it is nested past the depth limit of {MAX_DEPTH}") from None
    except UnicodeError:
        raise Refusal("it holds a lone surrogate, which is not text") from None
    # A schema's costly parts were rehearsed one by one. The other kinds are all of a piece.
    if not program.rehearse(1 if constraint.kind in _SCHEMAS else 12):
        raise Refusal("no text satisfies it, or only the empty one")
    return sets.WithSets(program) if sets.MARK in lark.symbols(start) else program


def _translate(constraint: Constraint, fuel: Fuel) -> lark.Symbol:
    kind, source = constraint
    match kind:
        case ConstraintKind.REGEX:
            return patterns.full_match(source, fuel)
        case ConstraintKind.CHOICE:
            return either(map(literal, json.loads(source)))
        case ConstraintKind.GRAMMAR:
            return grammar.translate(source, fuel)
    return schema.translate(_roots(constraint), fuel)


def _roots(constraint: Constraint) -> list[nodes.Node]:
    root = nodes.read(constraint.source or "{}")
    if constraint.kind is ConstraintKind.JSON_SCHEMA:
        return [root]
    return [root, root.derive({"type": "object"})]
