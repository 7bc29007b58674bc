"""One output of the engine can span messages: on a busy API server, or by `--stream-interval`."""

import pytest

from tests import servers
from tests.contract.test_replies import PREAMBLE, check_field_cases
from tests.engines.vllm.turns import ANSWER, APIS, CALL, QUESTION
from tests.field_cases import FIELD_CASES
from tests.servers import replay, script

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def lumpy():
    with servers.start(*servers.GUARD, "--stream-interval", "16") as client:
        yield client


@pytest.mark.parametrize("api", APIS)
def test_field_cases(lumpy, api):
    check_field_cases(lumpy, api, True, FIELD_CASES)


@pytest.mark.parametrize("padding", range(0, 16, 4))
@pytest.mark.parametrize(("rest", "last"), [(ANSWER, "text"), (CALL, "tool_use")])
def test_the_blocks_of_messages_keep_their_order(lumpy, padding, rest, last):
    turn = PREAMBLE.replace("Think", "Think" + " hard" * padding) + rest
    tools = [{"name": "get_weather", "input_schema": {"type": "object"}}]
    body = {"messages": QUESTION, "tools": tools, "max_tokens": 99, "vllm_xargs": replay(turn)}
    events = list(lumpy.stream("/v1/messages", **body))
    blocks = [each["content_block"]["type"] for each in events if "content_block" in each]
    assert blocks == ["thinking", "text", "thinking", last]
    assert events[-2]["usage"]["output_tokens"] == len(script(turn))
    assert events[-1]["harmony_guard"]["faults"] == []
