"""A turn that took several generations has a row of experts for each token that its client gets."""

import asyncio

import numpy as np
import pytest

from tests.engines.vllm.turns import ANSWER, CALL, PROMPT
from tests.servers import script

pytest.importorskip("vllm")

RUNS_ON = CALL.replace("<|call|>", "<|end|><|start|>functions<|call|>")
SLIP = ANSWER.replace("final", "final <|constrain|>commentary")


@pytest.mark.parametrize("skipped", [0, 3])
@pytest.mark.parametrize(
    "turns",
    [
        [ANSWER],
        [RUNS_ON],
        [CALL.replace("weather", "user")] * 2 + [ANSWER],
        [CALL.replace("weather", "user"), SLIP],
    ],
    ids=["plain", "dropped", "withheld twice", "mended"],
)
def test_the_rows_follow_the_tokens(turns, skipped):
    from vllm import CompletionOutput, RequestOutput, SamplingParams

    from harmony_guard.engines.vllm.api_server.joining import JoinedOutputs
    from harmony_guard.engines.vllm.api_server.outputs import TrackedRequest
    from harmony_guard.serving.checker import MaskStatus
    from harmony_guard.serving.planner import TurnRequest, plan
    from harmony_guard.serving.settings import GuardSettings, Mode

    scripts, prompt = map(script, turns), script(PROMPT)

    async def generate(tracked, *_):
        """Each row holds the token that it is for."""
        tokens, tracked.statuses[0] = next(scripts), MaskStatus()
        rows = np.array([*tracked.prompt, *tokens][skipped:-1])
        choice = CompletionOutput(0, "", tokens, None, None, rows, finish_reason="stop")
        yield RequestOutput("name", None, list(tracked.prompt), None, [choice], True)

    async def joined():
        offer = {"tools": [{"name": "get_weather"}]}
        planned = plan(TurnRequest(GuardSettings(Mode.GUARD), offer, can_retry=True))
        params = SamplingParams(routed_experts_prompt_start=skipped)
        first = TrackedRequest(planned.for_prompt(prompt, 500), params, prompt)
        return [each async for each in JoinedOutputs(first, generate, 9999).read(generate(first))]

    [choice] = asyncio.run(joined())[0].outputs
    assert choice.routed_experts.tolist() == [*prompt, *choice.token_ids][skipped:-1]
