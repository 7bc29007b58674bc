"""Bounds on what a request may ask for, and on what a JSON body may hold."""

import time

MAX_WHITESPACE = 64
"""The longest run of whitespace between the tokens of a JSON body, or around it."""

MAX_SOURCE_BYTES = 2**20
"""The size of one schema, written compactly, or of one list of choices."""

MAX_DEPTH = 64
"""How deep schemas, or the groups of a regex or a grammar, may nest."""

MAX_GRAMMAR_BYTES = 2**16
"""The size of one regex, `pattern` or grammar."""

MAX_COUNT = 2**20
"""No body is this long. A larger minimum length is refused, and a larger maximum lowered."""

MAX_ALTERNATIVES = 1024
"""The cases that `anyOf`, `oneOf`, `if` and their like may multiply out to, for one value."""

MAX_OPEN_KEYS = 512
"""The keys that could come next in one object, over all its cases. Each adds to a key's cost."""

RULE_BITS = 64
"""The memory that llguidance gives a rule: a bit for each key of an object, or item of a set."""

MAX_COUNTED_MEMBERS = 256
"""The optional members that `maxProperties` counts by recursion, each of which slows the next.
Only undeclared names can follow them."""

MAX_COUNTED = 14_000
"""The characters of a string that the lexer may count one by one. Each takes some of its states."""

MAX_DECIMALS = 20
MAX_REMAINDERS = 16_000
"""The decimal places of a `multipleOf`, and the states that track one schema's remainders."""

BASE_STEPS = 30_000
MAX_STEPS = 400_000
"""The fuel for compiling the smallest constraint, and the largest."""

CACHE_BYTES = 2**29
"""The memory that compiled constraints may keep."""

MAX_COMPILE_SECONDS = 20
"""The CPU time for all of one turn's new schemas. 1,024 ordinary ones take a quarter of it."""

_clock_runs = True


def cpu_seconds() -> float:
    """The clock behind every limit on time."""
    return time.thread_time() if _clock_runs else 0.0


def stop_clock() -> None:
    """Lift those limits in this process, because others must come to the same decisions."""
    global _clock_runs
    _clock_runs = False
