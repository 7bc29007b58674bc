"""What the guard does with one generation, decided from its sampling parameters and prompt.

The API server, the engine and the logits processor all decide with these functions, so they
agree without trusting each other: a client can write anything into `vllm_xargs`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from harmony_guard.engines.vllm.options import SPEC_KEY, Mode, Options
from harmony_guard.protocol import forms
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.prompt import offered_tools, open_message
from harmony_guard.protocol.spec import TurnSpec


class Plan(NamedTuple):
    options: Options
    """Its mode is the one that will run."""
    spec: TurnSpec | None = None
    """Always set in mode `guard`."""
    stood_down: str | None = None
    """Why the mode is not the one that was asked for."""


def make_plan(
    server: Options, params: SamplingParams, prompt: Sequence[int] | None, max_model_len: int
) -> Plan:
    """Raises SpecError if the request is at fault."""
    options = server.for_request(params.extra_args)
    if options.mode is Mode.OFF:
        return Plan(options)
    if prompt is None or open_message(prompt) is None:
        return Plan(options.in_mode(Mode.OFF), stood_down="not_harmony")
    if _only_scores(params):
        return Plan(options.in_mode(Mode.OFF), stood_down="scoring")

    arguments = spec_arguments(params.extra_args, prompt)
    room = max(1, max_model_len - len(prompt))
    arguments["max_tokens"] = min(params.max_tokens or room, room)
    arguments["answer_reserve"] = options.reserve
    if params.thinking_token_budget is not None:
        arguments["thinking_budget"] = params.thinking_token_budget
    return plan_for(options, arguments, params, params.structured_outputs)


def plan_for(
    options: Options,
    arguments: dict[str, Any],
    sampling: object,
    constraint: StructuredOutputsParams | None,
) -> Plan:
    """`sampling` is a request or its `SamplingParams`, which name their fields alike."""
    try:
        if response_format := _response_format(constraint):
            arguments = {**arguments, "response_format": response_format}
        spec = TurnSpec(**arguments)
    except SpecError:
        if options.mode is Mode.GUARD:
            raise
        return Plan(options)  # Mode `repair` refuses nothing that stock vLLM takes.
    if options.mode is Mode.GUARD and (conflict := _conflict(sampling, constraint, spec)):
        return Plan(options.in_mode(Mode.REPAIR), spec, conflict)
    return Plan(options, spec)


def spec_arguments(xargs: Mapping[str, Any] | None, prompt: Sequence[int]) -> dict[str, Any]:
    """The spec that `vllm_xargs` gives, or else the tools that the prompt shows."""
    source = (xargs or {}).get(SPEC_KEY)
    if source is None:
        functions, builtins = offered_tools(prompt)
        return {"tools": [{"name": name} for name in functions], "builtin_tools": builtins}
    arguments = _load(source, f"vllm_xargs.{SPEC_KEY}")
    known = TurnSpec().to_dict().keys()
    if not isinstance(arguments, dict) or not arguments.keys() <= known:
        raise SpecError(f"vllm_xargs.{SPEC_KEY} must be a JSON object of: {', '.join(known)}")
    return dict(arguments)


def _only_scores(params: SamplingParams) -> bool:
    """Whether a request reads scores and writes no turn, as each step of a beam search does.

    A mask would turn the scores that it came for into -inf.
    """
    has_scores = params.num_logprobs is not None or params.prompt_logprobs is not None
    asks_for_mask = params.structured_outputs or SPEC_KEY in (params.extra_args or ())
    return params.max_tokens == 1 and has_scores and not asks_for_mask


def _response_format(constraint: StructuredOutputsParams | None) -> dict[str, Any] | None:
    if constraint is None or constraint.structural_tag is not None:
        return None
    if constraint.json is not None:
        return {"type": "json_schema", "schema": _load(constraint.json, "the JSON schema")}
    if constraint.json_object:
        return {"type": "json_object"}
    for kind in ("regex", "choice", "grammar"):
        if (source := getattr(constraint, kind)) is not None:
            return {"type": kind, kind: source}
    raise SpecError("structured_outputs.json_object must be true, or left out")


def _load(source: Any, what: str) -> Any:
    try:
        return json.loads(source) if isinstance(source, str) else source
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{what} is not valid JSON: {error}") from None


def _conflict(
    sampling: object, constraint: StructuredOutputsParams | None, spec: TurnSpec
) -> str | None:
    """The setting, if any, that cannot be honoured under a mask."""
    if constraint is not None and constraint.structural_tag is not None:
        return "structural_tag"
    for setting in ("use_beam_search", "ignore_eos", "allowed_token_ids"):
        if getattr(sampling, setting, None):
            return setting.removeprefix("use_")
    if any(_may_be_forced(word, spec) for word in getattr(sampling, "bad_words", None) or ()):
        return "bad_words"
    return None


def _may_be_forced(word: str, spec: TurnSpec) -> bool:
    """Whether a mask might leave no token but the last one of `word`."""
    if spec.is_constrained:
        return True
    end = "".join(word.split()[-1:])
    header_words = (forms.ROLE, *forms.Channel, *forms.CONTENT_TYPES)
    recipients = (forms.TO + name for name in (*spec.may_call.names, *spec.may_call.namespaces))
    return len(end) < 2 or "<|" in word or any(end in text for text in (*header_words, *recipients))
