"""One row of logits, stored by its few different values, and exact sampling from it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from harmony_guard.protocol.vocabulary import LOGITS_WIDTH

Ids = NDArray[np.int64]
Bits = NDArray[np.uint8]
"""One bit for each token, lowest first: a row of vLLM's bitmask, seen as bytes."""


def pack(flags: NDArray[np.bool_]) -> Bits:
    return np.packbits(flags, bitorder="little")


def bits_of(tokens: Collection[int]) -> Bits:
    flags = np.zeros(LOGITS_WIDTH, bool)
    flags[list(tokens)] = True
    return pack(flags)


@dataclass(frozen=True, slots=True)
class Logits:
    """Token `ids[i]` has `values[i]`, each token of `crowd` has `shared`, and the rest -inf."""

    ids: Ids
    values: NDArray[np.float64]
    crowd: Bits
    shared: float

    def __getitem__(self, token: int) -> float:
        return float(self.at(np.array([token]))[0])

    @property
    def is_empty(self) -> bool:
        return bool(self._classes()[0].max() == -np.inf)

    def dense(self) -> NDArray[np.float32]:
        row = np.where(_unpack(self.crowd), np.float32(self.shared), np.float32(-np.inf))
        row[self.ids] = self.values
        return row

    def with_dense(self, row: NDArray[np.float32]) -> Self:
        """Take over the edits that were made to `dense()`."""
        crowd = row == np.float32(self.shared)
        apart = ~crowd & (row > -np.inf)
        crowd[self.ids] = apart[self.ids] = False
        ids = np.concatenate([self.ids, np.flatnonzero(apart)])
        return replace(self, ids=ids, values=row[ids].astype(float), crowd=pack(crowd))

    def masked(self, allowed: Bits) -> Self:
        values = np.where(_holds(allowed, self.ids), self.values, -np.inf)
        return replace(self, values=values, crowd=self.crowd & allowed)

    def shifted(self, tokens: Collection[int], by: Collection[float] | float) -> Self:
        """Add to the logits of these distinct tokens."""
        chosen = np.fromiter(tokens, np.int64)
        ids = np.concatenate([self.ids, np.setdiff1d(chosen, self.ids, assume_unique=True)])
        values = np.concatenate([self.values, self.at(ids[len(self.ids) :])])
        values[_places(ids, chosen)] += by if isinstance(by, float) else list(by)
        return replace(self, ids=ids, values=values, crowd=self.crowd & ~bits_of(tokens))

    def penalised(self, tokens: Collection[int], penalty: float) -> Self:
        """Apply a repetition penalty to these distinct tokens."""
        values = np.nan_to_num(self.at(np.fromiter(tokens, np.int64)), neginf=0)
        return self.shifted(tokens, values * (np.where(values > 0, 1 / penalty, penalty) - 1))

    def tempered(self, temperature: float) -> Self:
        return replace(self, values=self.values / temperature, shared=self.shared / temperature)

    def truncated(self, min_p: float, top_k: int, top_p: float) -> Self:
        """Drop the tail, in vLLM's order. Tokens that tie are kept or dropped together."""
        if (min_p <= 0 and top_k <= 0 and top_p >= 1) or self.is_empty:
            return self
        values, counts = self._classes()
        order = np.argsort(-values)
        values, counts = values[order], counts[order]
        odds = np.exp(values - values[0])
        kept = odds >= min_p
        if top_k > 0:
            kept &= counts.cumsum() - counts < top_k
        mass = odds * counts * kept
        kept &= mass.cumsum() - mass < top_p * mass.sum()
        floor = values[kept][-1]
        return replace(
            self,
            values=np.where(self.values >= floor, self.values, -np.inf),
            crowd=self.crowd if self.shared >= floor else np.zeros_like(self.crowd),
        )

    def normalised(self) -> Self:
        """The log-probabilities."""
        if self.is_empty:
            return self
        values, counts = self._classes()
        total = np.logaddexp.reduce(values + np.log(counts))
        return replace(self, values=self.values - total, shared=self.shared - total)

    def top(self, count: int) -> list[int]:
        """The likeliest tokens, best first. If too few are possible, others fill the list."""
        ids = self.ids
        if (self.values > self.shared).sum() < count:
            spare = np.arange(min(count + len(ids), LOGITS_WIDTH))
            ids = np.union1d(ids, np.union1d(self._members()[:count], spare))
        best: list[int] = ids[np.argsort(-self.at(ids), kind="stable")[:count]].tolist()
        return best

    def rank(self, token: int) -> int:
        values, counts = self._classes()
        return int(counts[values >= self[token]].sum())

    def sample(self, random: np.random.Generator) -> int:
        """Draw by the Gumbel trick, as vLLM does: masking the losers leaves the same winner."""
        noise = random.gumbel(size=1 + len(self.ids))
        scores = self.values + noise[1:]
        best = scores.argmax()
        if self.shared > -np.inf and self.crowd.any():
            token = self._first_of_crowd(random, noise[0], scores[best] - self.shared)
            if token is not None:
                return token
        # A GPU, too, gives token 0 for a row with nothing left in it.
        return int(self.ids[best]) if scores[best] > -np.inf else 0

    def at(self, tokens: Ids) -> NDArray[np.float64]:
        places = _places(self.ids, tokens)
        unlisted = np.where(_holds(self.crowd, tokens), self.shared, -np.inf)
        return np.where(self.ids[places] == tokens, self.values[places], unlisted)

    def _first_of_crowd(self, random: np.random.Generator, top: float, bar: float) -> int | None:
        """The crowd's token with the highest noise, if that is above `bar`.

        All tokens' noise is drawn from the highest down, as arrivals in a Poisson process. So it
        does not depend on who is in the crowd, and only the first few are needed as a rule.
        """
        time, count = math.exp(-top), 16
        while math.log(LOGITS_WIDTH / time) > bar:
            tokens = random.integers(LOGITS_WIDTH, size=count)
            gaps = random.exponential(size=count)
            if len(hits := np.flatnonzero(_holds(self.crowd, tokens))):
                time += gaps[: hits[0]].sum()
                return int(tokens[hits[0]]) if math.log(LOGITS_WIDTH / time) > bar else None
            time, count = time + gaps.sum(), 2 * count
        return None

    def _classes(self) -> tuple[NDArray[np.float64], Ids]:
        """The values in the row, and how many tokens each entry stands for."""
        values = np.append(self.values, self.shared)
        counts = np.append(np.ones_like(self.ids), self._crowd_size())
        return values[counts > 0], counts[counts > 0]

    def _crowd_size(self) -> int:
        return int(np.bitwise_count(self.crowd.view(np.uint64)).sum())

    def _members(self) -> Ids:
        return np.flatnonzero(_unpack(self.crowd))


def _unpack(bits: Bits) -> NDArray[np.bool_]:
    return np.unpackbits(bits, bitorder="little").view(bool)


def _holds(bits: Bits, tokens: Ids) -> NDArray[np.bool_]:
    return np.asarray(bits[tokens >> 3] >> (tokens & 7) & 1, bool)


def _places(ids: Ids, tokens: Ids) -> Ids:
    """Where each token stands in `ids`, or some valid index if it is not there."""
    order = ids.argsort(kind="stable")
    return order[np.searchsorted(ids, tokens, sorter=order) % len(ids)]
