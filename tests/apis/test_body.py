import json
import random

import pytest

from harmony_guard import SpecError
from harmony_guard.apis import body
from harmony_guard.apis.body import MAX_DEPTH, MAX_VALUES, load


def deep(depth, before=""):
    return f'{{"text":{json.dumps(before)},"a":{"[" * (depth - 1)}{"]" * (depth - 1)}}}'.encode()


def test_it_takes_as_many_values_as_stated_and_no_more():
    assert len(load(json.dumps({"a": [1] * (MAX_VALUES - 1)}).encode())["a"]) == MAX_VALUES - 1
    with pytest.raises(SpecError, match="more than 100,000 JSON values"):
        load(json.dumps({"a": [1] * MAX_VALUES}).encode())


@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 1 << 16])
def test_only_brackets_outside_strings_count_wherever_a_chunk_ends(monkeypatch, chunk):
    monkeypatch.setattr(body, "_CHUNK", chunk)
    dice = random.Random(chunk)
    for _ in range(50):
        text = "".join(dice.choices('\\\\""[]{},é\n', k=dice.randrange(12)))
        assert load(deep(MAX_DEPTH, text))["text"] == text
        with pytest.raises(SpecError, match="nested more than 128 deep"):
            load(deep(MAX_DEPTH + 1, text))


def test_a_body_may_have_a_byte_order_mark_a_long_integer_and_half_a_pair():
    raw = b'\xef\xbb\xbf{"a": [18446744073709551617, "\\ud83d"]}'
    assert load(raw) == {"a": [2**64 + 1, "\ud83d"]}


@pytest.mark.parametrize(
    ("raw", "cause"), [(b'{"a": NaN}', "NaN is not JSON"), ("{}".encode("utf-16"), "utf-8")]
)
def test_a_body_that_is_not_json_in_utf8_is_refused(raw, cause):
    with pytest.raises(SpecError, match=f"not valid JSON: .*{cause}"):
        load(raw)


def test_json_in_a_string_has_the_same_limits():
    assert body.load_json('{"a": "\ud800"}', "it") == {"a": "\ud800"}
    with pytest.raises(SpecError, match="the schema has more than 100,000"):
        body.load_json(json.dumps([1] * (MAX_VALUES + 1)), "the schema")
