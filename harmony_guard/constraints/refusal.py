"""The error for a constraint that cannot be enforced, and the limit on compile work."""

from harmony_guard.constraints.limits import BASE_STEPS, MAX_SPELLED, SERVER, CostLimits


class Refusal(Exception):
    """A constraint cannot be enforced. It names no owner, so it can be cached for all of them."""


class Fuel:
    """The work that one constraint may cost, in steps of a few microseconds.

    It grows with the source, so a small request cannot cost much. Steps are counted, not
    timed, so that every process decides alike.
    """

    def __init__(self, source: str, limits: CostLimits = SERVER) -> None:
        self.limits, self._spelled = limits, 0
        self._left = min((BASE_STEPS + 10 * len(source)) * limits.compile_factor, limits.most_steps)

    def may_spell(self, count: int) -> bool:
        """Whether this many more listed values can take any spelling. If so, they are counted."""
        if fits := self._spelled + count <= MAX_SPELLED:
            self._spelled += count
        return fits

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise Refusal("it expands past the limit on compile cost; simplify it")
