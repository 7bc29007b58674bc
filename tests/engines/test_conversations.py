"""The prompts of a batch share work, and must be those of its conversations one by one."""

import pytest

from harmony_guard import render
from harmony_guard.engines.conversations import ChatArguments, Conversations
from harmony_guard.serving.planner import TurnRequest
from harmony_guard.serving.settings import GuardSettings
from tests.prompting.cases import CASES, HELLO

SHAPE = {"type": "json_schema", "json_schema": {"name": "sky", "schema": {"enum": ["wet"]}}}
SAID = {"role": "developer", "content": '# Response Formats\n\n{"enum":["wet"]}'}


@pytest.mark.parametrize("prompt", ["fix", "report"])
def test_each_prompt_is_that_of_render(prompt):
    batch = [each["body"]["messages"] for each in CASES.values() if "chat" in each["path"]]
    batch += [[HELLO], [HELLO, SAID], [{"role": "system", "content": "Reasoning: high"}, HELLO]]
    tools = CASES["ref-defs-1"]["body"]["tools"]
    given = ChatArguments(response_format=SHAPE, prompt=prompt)
    request = TurnRequest(given.settings(GuardSettings()))
    starts = Conversations(batch * 2, tools, given, request, 9999).starts
    for messages, start in zip(batch * 2, starts, strict=True):
        body = {"messages": messages, "tools": tools, "response_format": SHAPE}
        alone = render(body, fix=prompt == "fix")
        assert (start.generation.prompt, start.faults) == (alone.token_ids, alone.faults)
