"""The compact row against the same operations on all 201,088 floats."""

from collections import Counter

import numpy as np
import pytest

from harmony_guard.protocol.vocabulary import LOGITS_WIDTH
from harmony_guard.standin.logits import Logits, bits_of, pack


@pytest.fixture(params=[-12.0, -1.0, 9.0], ids=["rare crowd", "middling crowd", "crowd on top"])
def logits(request):
    random = np.random.default_rng(0)
    ids = random.choice(LOGITS_WIDTH, 300, replace=False)
    values = random.normal(0, 2, 300).astype(np.float32).astype(float)
    return Logits(ids, values, ~bits_of(ids), request.param)


def softmax(row):
    odds = np.exp(row.astype(float) - row.max())
    return odds / odds.sum()


def test_mask_bias_and_penalty(logits):
    allowed = np.random.default_rng(1).random(LOGITS_WIDTH) < 0.5
    tokens = [*logits.ids[:20], *range(20)]
    wanted = np.where(allowed, logits.dense(), -np.inf)
    wanted[tokens] += np.arange(40)
    wanted[tokens] = np.where(wanted[tokens] > 0, wanted[tokens] / 1.3, wanted[tokens] * 1.3)

    found = logits.masked(pack(allowed)).shifted(tokens, range(40)).penalised(tokens, 1.3)

    np.testing.assert_allclose(found.dense(), wanted, rtol=1e-6)


def test_edits_to_the_dense_row_are_taken_over(logits):
    row = logits.dense()
    row[::3] = -np.inf
    row[5:50] = np.arange(45)
    np.testing.assert_array_equal(logits.with_dense(row.copy()).dense(), row)


@pytest.mark.parametrize(
    ("min_p", "top_k", "top_p"),
    [(0.05, 0, 1), (0, 1, 1), (0, 40, 1), (0, 0, 0.5), (0, 0, 0.999), (0.001, 100, 0.9)],
)
def test_truncation(logits, min_p, top_k, top_p):
    row = logits.dense()
    row[softmax(row) < min_p * softmax(row).max()] = -np.inf
    if top_k:
        row[row < np.sort(row)[-top_k]] = -np.inf
    if top_p < 1:
        ranked = np.sort(row)[::-1]
        row[row < ranked[np.searchsorted(softmax(ranked).cumsum(), top_p)]] = -np.inf
    np.testing.assert_array_equal(logits.truncated(min_p, top_k, top_p).dense(), row)


def test_logprobs_top_and_rank(logits):
    row = logits.dense()
    np.testing.assert_allclose(logits.normalised().dense(), np.log(softmax(row)), atol=1e-5)
    for count in (1, 20, 400):
        best = logits.top(count)
        assert len(set(best)) == count
        np.testing.assert_array_equal(row[best], np.sort(row)[::-1][:count])
    for token in (0, logits.ids[0]):
        assert logits.rank(token) == (row >= row[token]).sum()


def test_samples_follow_the_softmax(logits):
    narrow = logits.masked(bits_of([*logits.ids[:5], 7, 8, 9])).tempered(6)
    wanted, random = softmax(narrow.dense()), np.random.default_rng(2)
    counts = Counter(narrow.sample(random) for _ in range(3000))
    assert set(counts) == set(np.flatnonzero(wanted))
    for token, count in counts.items():
        assert count / 3000 == pytest.approx(wanted[token], abs=0.03)


@pytest.mark.parametrize("kept", [0.97, 0.5, 0.001])
def test_masking_other_tokens_leaves_the_draw(logits, kept):
    allowed = pack(np.random.default_rng(3).random(LOGITS_WIDTH) < kept)
    hot = logits.tempered(1.6)
    for seed in range(200):
        token = hot.sample(np.random.default_rng(seed))
        assert hot.masked(allowed | bits_of([token])).sample(np.random.default_rng(seed)) == token


def test_an_empty_row_gives_token_zero(logits):
    empty = logits.masked(bits_of([]))
    assert empty.is_empty
    assert empty.truncated(0.1, 5, 0.5).sample(np.random.default_rng(0)) == 0
    assert empty.top(1) == [0]
