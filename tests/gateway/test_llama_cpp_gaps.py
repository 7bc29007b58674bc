"""The ids that llama.cpp does not stream, rebuilt from the text that it does."""

import pytest

from harmony_guard.gateway.adapters.llama_cpp_gaps import INVALID, fill_gap
from tests import judge


def events(tokens):
    """The tokens behind each event, as llama.cpp groups valid text."""
    group = []
    for token in tokens:
        group.append(token)
        if not judge.raw(group).decode(errors="replace").endswith("\ufffd"):
            yield group
            group = []


@pytest.mark.parametrize("text", ["a 🫙🧑‍🔬 jar", "龘靐齉", "ᚠᚢᚦ", "ሰላም ለዓለም", "ཀཁག"])
def test_the_ids_of_real_text_come_back(text):
    gaps = [group for group in events(judge.plain(text)) if len(group) > 1]
    assert gaps
    for *hidden, last in gaps:
        assert fill_gap(judge.raw([*hidden, last]).decode(), last, len(hidden)) == hidden


def test_the_count_tells_one_spelling_from_another():
    by_byte = [172, 253, 104, 247]
    assert judge.raw(by_byte).decode() == "🫙"
    assert fill_gap("🫙", by_byte[-1], 3) == by_byte[:-1]
    assert fill_gap("🫙", by_byte[-1]) == judge.plain("🫙")[:-1] != by_byte[:-1]


def test_bytes_that_were_no_character_stay_invalid():
    assert fill_gap("\ufffdab", judge.plain("b")[0], 2) == [INVALID, *judge.plain("a")]
    assert fill_gap("\ufffd<|end|>", judge.END, 1) == [INVALID]
