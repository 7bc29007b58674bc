"""The random choices of the corpus, and the random text that is mixed into it."""

import random
import string
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeVar

from harmony_guard.protocol import vocabulary

UNKNOWN = 199997
"""An ordinary token that stands for all those outside the corpus."""

_EVERYDAY_TEXT = (
    "Please can you tell me what a thing is, and how to do it for the user? I am here. "
    'It is in 1 of 20 or 3: {"a":"b","c":[4]} with "this" (that).\n'
)
_NAME_CHARACTERS = string.ascii_lowercase + string.digits + "___"

_Option = TypeVar("_Option")

encode = cache(vocabulary.encode)
"""The corpus repeats a few texts many times. Do not change the list that comes back."""


class Dice(random.Random):
    def __init__(self, seed: int, rare_words: Sequence[int]) -> None:
        super().__init__(seed)
        self._rare_words = rare_words

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def weighted(self, options: Mapping[_Option, int]) -> _Option:
        return self.choices(list(options), list(options.values()))[0]

    def words(self, most: int) -> list[int]:
        """Unfamiliar text, as the model sees it: a few known tokens among many unknown ones."""
        known = encode(_EVERYDAY_TEXT) if self.chance(0.6) else self.sample(self._rare_words, 12)
        unknown_share = self.uniform(0.3, 0.9)
        words = self.choices(known, k=self.randint(1, most))
        return [UNKNOWN if self.chance(unknown_share) else word for word in words]

    def name(self) -> list[int]:
        """A random identifier. Under a mask, the model spells one letter by letter."""
        letters = self.choices(_NAME_CHARACTERS, k=self.randint(1, 5))
        return [UNKNOWN if self.chance(0.4) else encode(letter)[0] for letter in letters]
