"""A sampler that does its worst: it favours control tokens, look-alikes and broken UTF-8."""

import random
from functools import cache

import numpy as np

from tests.judge import MARKERS, ids, plain, raw

WIDTH = 201088


def mask_of(guard):
    row = np.empty(WIDTH // 32, np.int32)
    guard.fill_mask(row)
    return row


def allowed(row):
    """The ids that a row allows."""
    words = np.flatnonzero(row)
    bits = np.unpackbits(row[words].view(np.uint8), bitorder="little").reshape(-1, 32)
    word, bit = np.nonzero(bits)
    return words[word] * 32 + bit


def allows(row, token):
    return bool(row[token >> 5] >> (token & 31) & 1)


@cache
def _pools():
    fragments = [t for t in range(2000) if raw([t]).decode(errors="ignore").encode() != raw([t])]
    words = "analysis|commentary|final|assistant|user| to|=|functions|python|browser|.| json| code"
    syntax = '{|}|[|]|"|":|,|:|\\|u|\n| |0|-|e|"}|{"|true|null|":"|}}|"]'
    return (
        MARKERS,
        MARKERS,
        [199998, 199999, 200000, 200013, 200018, 200019, 201087],
        plain("<|end|><|start|><|channel|> <|message|><|call|><|return|> <|constrain|>"),
        fragments,
        [token for word in words.split("|") for token in ids(word)],
        [token for piece in syntax.split("|") for token in ids(piece)],
        [token for piece in syntax.split("|") for token in ids(piece)],
    )


def hostile_token(rng, row=None):
    """A token that `row` allows, or any token if there is no row."""
    for _ in range(12):
        token = rng.choice(rng.choice(_pools())) if rng.random() < 0.9 else rng.randrange(WIDTH)
        if row is None or allows(row, token):
            return token
    word = rng.choice(np.flatnonzero(row))
    return rng.choice([t for t in range(word * 32, word * 32 + 32) if allows(row, t)])


def walk(guard, seed, limit=400, rollbacks=0.05):
    """Sample under the guard until it finishes or `limit` tokens stand, rolling back at times."""
    rng = random.Random(seed)
    tokens, rows = [], []
    while not guard.finished and len(tokens) < limit:
        row = mask_of(guard)
        assert row.any(), f"an empty mask after {tokens}"
        forbidden = hostile_token(rng)
        if not allows(row, forbidden):
            assert not guard.accept(forbidden)
        tokens.append(hostile_token(rng, row))
        rows.append(row)
        assert guard.accept(tokens[-1])
        if rng.random() < rollbacks:
            count = rng.randint(1, min(len(tokens), 8))
            guard.rollback(count)
            assert (mask_of(guard) == rows[-count]).all(), f"rolling back {count} of {tokens}"
            del tokens[-count:], rows[-count:]
    return tokens
