"""Regular languages, as expressions that become llguidance's terminals.

llguidance matches by derivatives, so intersection and difference cost little, and it never
enters a state from which the terminal cannot be finished.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from harmony_guard.constraints.limits import MAX_COUNT


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Term:
    """`a + b` is concatenation. `a | b`, `a & b` and `a - b` are as for sets."""

    template: str
    """Lark syntax. If there are `parts`, each `{}` stands for one."""
    parts: tuple["Term", ...] = ()

    def __add__(self, other: "Term") -> "Term":
        return concat((self, other))

    def __or__(self, other: "Term") -> "Term":
        return either((self, other))

    def __and__(self, other: "Term") -> "Term":
        return NOTHING if NOTHING in (self, other) else Term("{} & {}", (self, other))

    def __sub__(self, other: "Term") -> "Term":
        return self if NOTHING in (self, other) else Term("{} & ~{}", (self, other))

    def repeat(self, least: int = 0, most: int | None = None) -> "Term":
        if most is not None and most < least:
            return NOTHING
        if self is NOTHING or most == 0:
            return NOTHING if least else EMPTY
        return Term("{}" + quantifier(least, most), (self,))


EMPTY = Term('""')
NOTHING = Term(r"/[^\s\S]/")
EVERYTHING = Term("~{}", (NOTHING,))
"""Any bytes. It vanishes from an intersection, which keeps masks cheap."""


def quantifier(least: int, most: int | None) -> str:
    """For use in a template, so its braces are doubled."""
    if most is None:
        return "{{" + f"{least}," + "}}" if least else "*"
    return "{{" + f"{least},{min(most, max(least, MAX_COUNT))}" + "}}"


def literal(text: str) -> Term:
    return Term(json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f"))


def regex(source: str) -> Term:
    """`source` is in Rust's syntax, with `/` escaped. It is never the user's text."""
    return Term(f"/{source}/")


def concat(terms: Iterable[Term]) -> Term:
    parts = tuple(term for term in terms if term is not EMPTY)
    return NOTHING if NOTHING in parts else _join(" ", parts, EMPTY)


def either(terms: Iterable[Term]) -> Term:
    parts, literals = [], []
    for term in terms:
        if term.template.startswith('"') and not term.parts:
            literals.append(term.template)
        elif term is not NOTHING:
            parts.append(term)
    # A long list of literals is several times cheaper as one terminal.
    if literals:
        parts.append(Term(" | ".join(literals)))
    return _join(" | ", tuple(parts), NOTHING)


def _join(operator: str, parts: tuple[Term, ...], neutral: Term) -> Term:
    if len(parts) <= 1:
        return parts[0] if parts else neutral
    return Term(operator.join(["{}"] * len(parts)), parts)
