"""What a comparison sends: arms, settings, and the trials that follow from them."""

import random
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from harmony_guard.ab.workload import Case

BUILT_IN = "built-in"
"""The name of the workload that comes with the package."""


class Arm(StrEnum):
    """From the least guarded to the most."""

    OFF = "off"
    STRICT_TOOLS = "strict-tools"
    REPAIR = "repair"
    STOCK_PROMPT = "stock-prompt"
    """`guard`, but with the prompt's faults left in. It runs only if it is asked for."""
    GUARD = "guard"

    @property
    def mode(self) -> str:
        return "off" if self.is_stock else "guard" if self is Arm.STOCK_PROMPT else self.value

    @property
    def is_stock(self) -> bool:
        return self in (Arm.OFF, Arm.STRICT_TOOLS)

    @property
    def is_masked(self) -> bool:
        return self in (Arm.STRICT_TOOLS, Arm.STOCK_PROMPT, Arm.GUARD)


DEFAULT_ARMS: list[Arm] = [arm for arm in Arm if arm is not Arm.STOCK_PROMPT]


@dataclass(frozen=True)
class Settings:
    """All that must stay the same for results to belong to one run."""

    model: str
    base_url: str | None = None
    """Without credentials. None for a run through transformers."""
    api: str = "chat"
    stream: bool = True
    concurrency: int = 8
    temperature: list[float] = field(default_factory=list)
    max_tokens: list[int] = field(default_factory=list)
    """Like `temperature`, the values to sweep. With none, each request keeps its own."""
    sampling_policy: bool = False
    seed: int = 0

    @property
    def sweep(self) -> list[dict[str, Any]]:
        """Each combination of the swept values, as fields of a request."""
        factors: dict[str, list[Any]]
        factors = {"temperature": self.temperature, "max_tokens": self.max_tokens}
        swept = {name: values for name, values in factors.items() if values}
        return [dict(zip(swept, values, strict=True)) for values in product(*swept.values())]


class Trial(NamedTuple):
    """One request, the same in every arm."""

    number: int
    case: Case
    request: dict[str, Any]


@dataclass(frozen=True)
class Run:
    """A trial depends on its number alone, so a stored run can take more requests or arms."""

    settings: Settings
    arms: list[Arm]
    """In the order of `Arm`. The others are compared with the first."""
    requests: int
    workload: str
    cases: list[Case]
    stand_in: bool = False
    engine: str | None = None
    """The name and version of what ran the model."""
    date: str | None = None
    notes: list[str] = field(default_factory=list)
    """What the checks before the run could not establish."""
    skipped_lines: int = 0
    """How many lines of the workload were bad."""

    @cached_property
    def trials(self) -> list[Trial]:
        """Stored runs rely on this order. Only `random()` is the same in every Python."""
        sweep = self.settings.sweep
        # Shuffled, so that a short run is a fair sample of a file that is sorted by kind.
        generator = random.Random(self.settings.seed)
        cases = sorted(self.cases, key=lambda _: generator.random())
        trials = []
        for number in range(self.requests):
            index, step = divmod(number, len(sweep))
            case, seed = cases[index % len(cases)], int(generator.random() * 2**31)
            trials.append(Trial(number, case, case.request | sweep[step] | {"seed": seed}))
        return trials
