"""From a chat request to its first generation."""

from typing import NamedTuple

from harmony_guard.gateway.adapters.base import Draw
from harmony_guard.gateway.request import ChatRequest
from harmony_guard.gateway.startup import Engine
from harmony_guard.protocol.errors import SpecError
from harmony_guard.serving import background
from harmony_guard.serving.plan import plan
from harmony_guard.serving.report import Recorder, Report
from harmony_guard.serving.retry import Retry
from harmony_guard.serving.review import review_on_loop
from harmony_guard.serving.settings import GuardSettings

_QUICK_BYTES = 16_384
"""A body of this size renders in a few milliseconds."""


class Job(NamedTuple):
    request: ChatRequest
    first: Retry
    draw: Draw
    report: Report


async def prepare(
    request: ChatRequest,
    size: int,
    settings: GuardSettings,
    engine: Engine,
    recorder: Recorder | None,
) -> Job:
    """`size` is that of the body. Raises SpecError if the request is at fault.

    Slow work goes to a thread, so that it holds up no other stream.
    """
    adapter, xargs = engine.adapter, request.engine_xargs()
    if xargs and not adapter.takes_xargs:
        raise SpecError(f"{adapter.name} does not take vllm_xargs.{next(iter(xargs))[:100]}")
    prompt = request.render() if size < _QUICK_BYTES else await background.run(request.render)
    if (room := adapter.context - len(prompt)) < 1:
        raise SpecError(
            f"the prompt has {len(prompt)} tokens, and the model's maximum context length "
            f"is {adapter.context} tokens"
        )
    room = min(room, request.max_completion_tokens or request.max_tokens or room)

    defaults = adapter.sampling_defaults
    planned = plan(
        request.turn_request(settings, sampling_defaults=defaults, conflict=engine.conflict)
    )
    planned = (await review_on_loop(planned)).for_prompt(prompt, room)
    report = Report(settings.mode, recorder)
    report.add_plan(planned)

    model, sampling = request.model or adapter.model, request.sampling(planned)
    draw = Draw(model, prompt, room, sampling, request.logit_bias, None, request.cache_salt, xargs)
    return Job(request, Retry(planned, prompt, room), draw, report)
