"""From a request's body to its first generation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from harmony_guard.apis.reply import Head
from harmony_guard.apis.routes import CHAT, Api
from harmony_guard.apis.tools import HOSTED_TOOLS, hosted_types
from harmony_guard.gateway.adapters.base import Draw
from harmony_guard.gateway.options import Options
from harmony_guard.gateway.startup import Engine
from harmony_guard.protocol.errors import SpecError
from harmony_guard.serving import background
from harmony_guard.serving.planner import TurnRequest, plan_async
from harmony_guard.serving.prompt import Prompt
from harmony_guard.serving.report import Recorder, Report
from harmony_guard.serving.retry import Generation
from harmony_guard.serving.settings import GuardSettings


class Job(NamedTuple):
    options: Options
    head: Head
    first: Generation
    draw: Draw
    report: Report


async def count_tokens(
    api: Api, body: Mapping[str, Any], size: int, settings: GuardSettings, context: int
) -> int:
    return await background.run_for_body(
        size, lambda: Prompt(api, body, settings.fixes_prompt).count(context)
    )


async def prepare(
    api: Api,
    body: Mapping[str, Any],
    size: int,
    settings: GuardSettings,
    engine: Engine,
    recorder: Recorder | None,
) -> Job:
    """`size` is that of the body. Raises SpecError if the request is at fault."""
    adapter = engine.adapter

    def read() -> tuple[Prompt, Options, list[str]]:
        prompt = Prompt(api, body, settings.fixes_prompt)
        given, offer = dict(prompt.options), prompt.conversation
        hosted = hosted_types(given.pop(HOSTED_TOOLS, ()), offer.tools, offer.tool_choice)
        options = Options.read(given)
        return prompt.within(adapter.context), options, hosted

    prompt, options, hosted = await background.run_for_body(size, read)
    conversation, tokens = prompt.conversation, prompt.tokens
    if (xargs := options.engine_xargs()) and not adapter.takes_xargs:
        raise SpecError(f"{adapter.name} does not take vllm_xargs.{next(iter(xargs))[:100]}")
    if options.n > 1 and api is not CHAT:
        raise SpecError(f"{api.path} has one choice, so `n` must be 1")
    room = adapter.context - len(tokens)
    room = min(room, options.max_tokens or room)

    request = TurnRequest(
        settings,
        conversation.offer,
        tokens,
        room,
        thinking_budget=options.thinking_budget,
        sampling=options.chosen_sampling,
        sampling_defaults=adapter.sampling_defaults,
        conflict=engine.conflict,
        can_retry=True,
        parallel_calls=options.parallel_tool_calls,
    )
    plan = await plan_async(request, size)
    report = Report(settings.mode, recorder)
    report.add_plan(plan)
    report.add_prompt_faults(prompt.fixes)
    report.ignored = [*options.ignored, *hosted]

    model, sampling = options.model or adapter.model, options.sampling(plan)
    head = Head(
        model,
        tokens,
        conversation,
        options.n,
        options.include_reasoning,
        options.include_usage,
        options.parallel_tool_calls,
        options.return_token_ids,
        body,
    )
    draw = Draw(model, tokens, room, sampling, options.logit_bias, None, options.cache_salt, xargs)
    return Job(options, head, Generation(plan, tokens, room), draw, report)
