"""The masker against a plain boolean mask, and what it asks of a device."""

import math
import random
from functools import cache

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from harmony_guard import Guard, TurnSpec
from harmony_guard.decoding import masker as module
from harmony_guard.decoding.guard import current_row
from harmony_guard.decoding.masker import Masker
from tests.judge import ids
from tests.walks import WIDTH, allowed, hostile_token

CPU = torch.device("cpu")
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
SPEC = TurnSpec([{"name": "f"}, {"name": "g", "strict": True, "parameters": SCHEMA}], ["browser"])
TEXT = "<|channel|>analysis<|message|>Hm"
PLACES = (
    "",
    "<|channel|>commentary to=browser.",
    TEXT,
    '<|channel|>commentary to=functions.f<|message|>{"a":"x',
    "<|channel|>commentary to=functions.g<|message|>{",
    '<|channel|>commentary to=functions.g<|message|>{"text":"x',
)


def mask_after(source):
    guard = Guard(SPEC)
    assert all(map(guard.accept, ids(source)))
    return current_row(guard)


@cache
def some_masks():
    """Sparse, dense and between, shared and not, with rows to leave alone among them."""
    masks, guard, rng = [None, *map(mask_after, PLACES), None], Guard(SPEC), random.Random(0)
    while len(masks) < 20 and guard.accept(hostile_token(rng, current_row(guard))):
        masks.append(current_row(guard))
    assert {mask.flags.writeable for mask in masks if mask is not None} == {True, False}
    return masks


def random_logits(count, width=WIDTH, dtype=torch.float32):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(0)).to(dtype)


def plainly_masked(logits, masks):
    expected = logits.clone()
    for row, mask in zip(expected, masks, strict=True):
        if mask is not None:
            bits = np.unpackbits(mask.view(np.uint8), count=len(row), bitorder="little")
            row.masked_fill_(torch.from_numpy(bits == 0), -math.inf)
    return expected


def run(masker, logits, masks):
    """Apply the masks, and return the stuck rows."""
    stuck = []
    masker.apply(logits, masks, stuck.append)
    tokens = torch.tensor([[3, 1], [4, 1]], device=logits.device)
    assert masker.read(tokens).tolist() == [[3, 1], [4, 1]]
    return stuck


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def make(request):
    device = request.getfixturevalue("gpu") if request.param == "gpu" else "cpu"
    return lambda width=WIDTH: Masker(width, torch.device(device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [WIDTH, 200019, 202001])
def test_it_masks_exactly_the_forbidden_tokens(make, dtype, width):
    masker, masks = make(width), some_masks()
    logits = random_logits(len(masks), width, dtype)
    expected, logits = plainly_masked(logits, masks), logits.to(masker.device)
    assert run(masker, logits, masks) == []
    assert torch.equal(logits.cpu(), expected)


@pytest.mark.parametrize("view", [lambda x: x[:, 1], lambda x: x.view(len(x), -1)[:, ::2]])
def test_it_writes_through_a_view_and_nowhere_else(make, view):
    masker, masks = make(), some_masks()[:8]
    whole = random_logits(len(masks), 2 * WIDTH).view(len(masks), 2, WIDTH)
    expected = whole.clone()
    view(expected).copy_(plainly_masked(view(whole), masks))
    whole = whole.to(masker.device)
    run(masker, view(whole), masks)
    assert torch.equal(whole.cpu(), expected)


@pytest.mark.parametrize("removed", [-math.inf, math.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_with_no_legal_token_is_left_alone_and_reported(make, removed, dtype, monkeypatch):
    monkeypatch.setattr(module, "_TRIAL_ROWS", 5)
    masker, masks = make(), [*map(mask_after, PLACES)] * 2
    logits = random_logits(len(masks) + 1, dtype=dtype)
    for index, mask in enumerate(masks):
        # The second half keeps one legal token each.
        logits[index, allowed(mask)[: None if index < len(PLACES) else -1]] = removed
    logits[-1] = removed
    expected = plainly_masked(logits, [None] * len(PLACES) + masks[len(PLACES) :] + [None])
    logits = logits.to(masker.device)
    assert run(masker, logits, [*masks, None]) == list(range(len(PLACES)))
    torch.testing.assert_close(logits.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_a_row_that_is_not_shared_is_read_afresh(make):
    masker, mask = make(), mask_after(TEXT).copy()
    run(masker, random_logits(1).to(masker.device), [mask])
    mask[:] = mask_after("")
    logits = random_logits(1).to(masker.device)
    run(masker, logits, [mask])
    assert torch.equal(logits.cpu(), plainly_masked(random_logits(1), [mask]))


def test_evicted_rows_cannot_be_mistaken_for_new_ones(make, monkeypatch):
    monkeypatch.setattr(module, "_CACHED_ROWS", 2)
    masker = make()
    for token in range(20):
        mask = np.zeros(WIDTH // 32, np.int32)
        mask[0], mask.flags.writeable = 1 << token, False
        logits = torch.zeros(1, WIDTH, device=masker.device)
        run(masker, logits, [mask])
        assert logits[0].isfinite().nonzero().tolist() == [[token]]


class Traffic(TorchFunctionMode):
    """Counts the calls that would make the host wait for a device."""

    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        names = ("cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__index__")
        self.waits += function.__name__ in names
        return function(*args, **(kwargs or {}))


def test_a_step_of_text_uploads_no_mask_and_waits_once(monkeypatch):
    masker, masks = Masker(WIDTH, CPU), [mask_after(TEXT)] * 4
    run(masker, random_logits(4), masks)
    uploaded, upload = [], masker._upload
    monkeypatch.setattr(masker, "_upload", lambda rows: uploaded.extend(rows) or upload(rows))
    logits = random_logits(4)
    with Traffic() as traffic:
        run(masker, logits, masks)
    assert (uploaded, traffic.waits) == ([], 1)


def test_it_refuses_what_it_cannot_mask():
    with pytest.raises(ValueError, match=r"50257 logits.*gpt-oss"):
        Masker(50257, CPU)
