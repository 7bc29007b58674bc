"""The error for a constraint that cannot be enforced, and the limit on compile work."""

from harmony_guard.constraints.limits import BASE_STEPS, SERVER, CostLimits


class Refusal(Exception):
    """A constraint cannot be enforced. It names no owner, so it can be cached for all of them."""


class Fuel:
    """The work that one constraint may cost, in steps of a few microseconds.

    It grows with the source, so a small request cannot cost much. Steps are counted, not
    timed, so that every process decides alike.
    """

    def __init__(self, source: str, limits: CostLimits = SERVER) -> None:
        self.limits = limits
        self._left = min((BASE_STEPS + 10 * len(source)) * limits.compile_factor, limits.most_steps)

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise Refusal("it expands past the limit on compile cost; simplify it")
