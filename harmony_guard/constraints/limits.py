"""Bounds on what a request may ask for, and on what a JSON body may hold."""

import time
from typing import NamedTuple

MAX_WHITESPACE = 64
"""The longest run of whitespace between the tokens of a JSON body, or around it."""

MAX_SOURCE_BYTES = 2**20
"""The size of one schema, written compactly, or of one list of choices."""

MAX_DEPTH = 64
"""How deep schemas, or the groups of a regex, may nest."""

MAX_GRAMMAR_BYTES = 2**16
"""The size of one grammar, or the characters of one regex or `pattern`."""

MAX_COUNT = 2**20
"""No body is this long. A larger minimum length is refused, and a larger maximum lowered."""

MAX_ALTERNATIVES = 1024
"""The cases that `anyOf`, `oneOf`, `if` and their like may multiply out to, for one value."""

MAX_OPEN_KEYS = 512
"""The keys that could come next in one object, over all its cases. Each adds to a key's cost."""

RULE_BITS = 64
"""A rule's parameter in llguidance has a bit for each key of an object, or item of a set."""

MAX_COUNTED_MEMBERS = 256
"""The optional members that `maxProperties` counts by recursion, each of which slows the next.
Only undeclared names can follow them."""

MAX_SPELLED = 512
"""The listed values of one schema that take any spelling, where a string that is not ASCII counts
as 8. Others take only the usual ones, or a mask would cost too much."""

MAX_DECIMALS = 20
"""The decimal places of a `multipleOf`."""

BASE_STEPS = 30_000
"""The fuel for compiling the smallest constraint."""

CACHE_BYTES, LEXER_CACHE_BYTES = 32 * 2**20, 224 * 2**20
"""The memory that compiled constraints may keep, and the lexers of those that were used last."""

MAX_COMPILE_SECONDS = 20
"""The CPU time for all of one turn's new schemas. 1,024 ordinary ones take a quarter of it."""


class CostLimits(NamedTuple):
    """The limits that depend on whether other requests wait for this one."""

    compile_factor: int
    """Multiplies the fuel for compiling."""
    most_steps: int
    """The most of that fuel, however long the constraint is."""
    token_factor: int
    """Multiplies the lexer's fuel and the CPU time for each token."""
    counted: int
    """The characters of a string that the lexer may count. Each needs states of its own."""
    states_per_byte: int
    """The extra states that a replacement lexer gets, for each byte of the text so far."""
    steps: int
    """The `multipleOf` keywords of one schema that differ in size or bounds."""


SERVER = CostLimits(1, 400_000, 1, 14_000, 0, 128)
QUICK = SERVER._replace(most_steps=15_000)
LIBRARY = CostLimits(3, 1_200_000, 40, MAX_COUNT, 2, MAX_COUNT)

_clock_runs = True


def cpu_seconds() -> float:
    """The clock behind every limit on time."""
    return time.thread_time() if _clock_runs else 0.0


def stop_clock() -> None:
    """Lift those limits in this process, because others must come to the same decisions."""
    global _clock_runs
    _clock_runs = False
