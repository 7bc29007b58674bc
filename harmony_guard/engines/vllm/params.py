"""From vLLM's requests to a `TurnRequest`, and from a plan to the params that it runs with."""

import copy
import json
from collections.abc import Sequence
from typing import Any

from harmony_guard.apis.request import CONSTRAINTS, read_structured_outputs
from harmony_guard.decoding.sampling import RECOMMENDED
from harmony_guard.engines.vllm.channels import EnginePlan
from harmony_guard.engines.vllm.compat.engine import SamplingParams, StructuredOutputsParams
from harmony_guard.engines.vllm.host import Host
from harmony_guard.protocol.vocabulary import Marker
from harmony_guard.serving import log
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.planner import TurnRequest, given_arguments
from harmony_guard.serving.settings import GuardSettings, Mode

_CONFLICTS = ("use_beam_search", "ignore_eos", "allowed_token_ids")


def turn_request(
    host: Host,
    settings: GuardSettings,
    fields: object,
    constraint: StructuredOutputsParams | None,
    **more: Any,
) -> TurnRequest:
    """`fields` is an API request or its `SamplingParams`, which name what they share alike."""
    conflicts = [name.removeprefix("use_") for name in _CONFLICTS if getattr(fields, name, None)]
    has_tag = constraint is not None and constraint.structural_tag is not None
    given = {kind: getattr(constraint, kind, None) for kind in CONSTRAINTS}
    asked = {name: getattr(fields, name, None) for name in RECOMMENDED}
    return TurnRequest(
        settings,
        response_format=read_structured_outputs(given) if constraint and not has_tag else None,
        thinking_budget=getattr(fields, "thinking_token_budget", None),
        sampling={**host.chosen_sampling, **{k: v for k, v in asked.items() if v is not None}},
        conflict="structural_tag" if has_tag else next(iter(conflicts), None),
        bad_words=getattr(fields, "bad_words", None) or (),
        min_tokens=getattr(fields, "min_tokens", 0),
        **more,
    )


def raw_request(
    host: Host,
    settings: GuardSettings,
    params: SamplingParams,
    prompt: Sequence[int],
    compiles_schemas: bool = True,
) -> TurnRequest:
    """For one that passed no endpoint of ours. Raises SpecError."""
    if settings.mode is Mode.OFF:
        return TurnRequest(settings)
    extra, is_masked = params.extra_args or {}, settings.mode is Mode.GUARD
    has_scores = params.num_logprobs is not None or params.prompt_logprobs is not None
    return turn_request(
        host,
        settings,
        params,
        params.structured_outputs if is_masked else None,
        prompt=prompt,
        room=host.room(prompt, params.max_tokens),
        arguments=given_arguments(extra),
        is_literal=True,
        wants_scores=params.max_tokens == 1 and has_scores,
        is_prefill_only=host.is_prefill_only(params.max_tokens, extra.get("kv_transfer_params")),
        compiles_schemas=compiles_schemas and is_masked,
    )


def params_for(plan: Plan, params: SamplingParams, number: int | None = None) -> SamplingParams:
    """A copy, since callers reuse their params. It holds an `EnginePlan` with this `number`."""
    params, spec = copy.copy(params), plan.guarded_spec
    arguments = json.dumps(spec.to_full_dict()).encode() if spec else b""
    EnginePlan(plan.settings, number, plan.policy, arguments).put_on(params)
    if plan.settings.mode is not Mode.OFF and not params.ignore_eos:
        # A checkpoint's generation_config.json may lack them, and the model would then run on.
        wanted = [*(params.stop_token_ids or ()), Marker.CALL.value, Marker.RETURN.value]
        params.stop_token_ids = list(dict.fromkeys(wanted))
    if spec:
        # These two move into the spec, out of the sight of vLLM's own validation and sampler.
        params.structured_outputs = params.thinking_token_budget = None
    elif plan.settings.mode is Mode.REPAIR and plan.stood_down:
        log.warn(plan.stood_down, f"a request runs unmasked: {plan.stood_down}")
    for name, change in plan.sampling.items():
        setattr(params, name, change.now)
    if number is None:
        warn_of_changes(plan)
    return params


def warn_of_changes(plan: Plan) -> None:
    """For a request that has no report, or whose caller may not know of it."""
    if plan.guarded_spec and plan.unenforced:
        log.warn_of_gaps(plan.unenforced)
    for name, change in plan.sampling.items():
        log.warn(name, f"the sampling policy changed {name} from {change.was} to {change.now}")
