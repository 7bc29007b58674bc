"""Which values each sampling policy changes."""

import pytest

from harmony_guard.decoding.sampling import SamplingPolicy

HOT = {"temperature": 1.5, "top_p": 0.5, "repetition_penalty": 1.2}
DEFAULTS = {"temperature": 0.6, "top_k": 50}


@pytest.mark.parametrize(
    ("policy", "requested", "expected"),
    [
        ("clamp", {}, {"temperature": (0.6, 1.0), "top_k": (50, 0)}),
        ("clamp", HOT, {"temperature": (1.5, 1.0), "top_k": (50, 0)}),
        ("clamp", {"temperature": 0, "top_k": 50}, {}),
        ("pin", {"temperature": 0, "top_k": -1}, {"temperature": (0, 1.0)}),
        ("pin", HOT | {"top_k": 0}, {name: (value, 1.0) for name, value in HOT.items()}),
        ("off", HOT, {}),
    ],
)
def test_changes(policy, requested, expected):
    assert SamplingPolicy(policy).changes(requested, DEFAULTS) == expected
