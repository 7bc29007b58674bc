"""From messages to parsed turns, with the guard, the budget and the sampling policy applied."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedTokenizerBase

from harmony_guard.apis.routes import CHAT
from harmony_guard.decoding.effect import Effect
from harmony_guard.decoding.sampling import RECOMMENDED, Change, SamplingPolicy
from harmony_guard.engines.transformers.processor import HarmonyLogitsProcessor, until_stop
from harmony_guard.parsing import Turn
from harmony_guard.prompting.tokens import refusing_bad_input
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.policy import Unoffered
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import STOP_TOKENS, TOKENIZER_SIZE, find_mismatch
from harmony_guard.serving.checker import Intervention, MaskStatus
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.planner import TurnRequest, plan
from harmony_guard.serving.prompt import Prompt
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.settings import GuardSettings, Mode, PromptPolicy, Unenforceable

_Messages = Sequence[Mapping[str, Any]]

_PADDING = TOKENIZER_SIZE - 1
"""gpt-oss pads with <|endoftext|>, which could not be told from a turn that ends in it."""
_IMPLICIT = {"top_k": 50}
"""What `generate` assumes where neither the caller nor the model says."""
_SAMPLER_SETTINGS = ("temperature", "top_p", "top_k", "min_p")


@dataclass(frozen=True, slots=True)
class Reply:
    turn: Turn
    token_ids: list[int]
    """As they were sampled, with the stop token, less any withheld call."""
    finish_reason: str
    """`stop`, `tool_calls` or `length`."""
    sampling_changes: Mapping[str, Change]
    reasoning_cut: bool
    """Whether the budget closed or skipped the reasoning."""
    effect: Effect | None
    """None unless the turn was guarded and measured. It covers the turn up to any retry."""
    interventions: Sequence[Intervention] = ()
    """Each withheld call, and where reasoning was closed. The mask hides any others."""
    withheld_tokens: int = 0
    """Those of withheld calls: sampled, but not in `token_ids`."""
    prompt_faults: Sequence[Mapping[str, Any]] = ()
    """Each with its `kind`, and whether it was `fixed`."""


def chat(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    messages: _Messages | Sequence[_Messages],
    tools: Sequence[Mapping[str, Any]] | None = None,
    *,
    builtin_tools: Sequence[str] | None = None,
    tool_choice: str | Mapping[str, Any] | None = "auto",
    response_format: Mapping[str, Any] | None = None,
    max_tokens: int | None = 4096,
    answer_reserve: int | None = None,
    thinking_budget: int | None = None,
    reasoning_effort: str | None = None,
    parallel_tool_calls: bool = True,
    guard: bool = True,
    sampling: str = "clamp",
    unoffered: str = "retry",
    prompt: str = "fix",
    continue_final_message: bool = False,
    measure: bool = False,
    **generate_kwargs: Any,
) -> list[Reply]:
    """Generate the assistant's next turn for one conversation, or for a batch of them.

    There is one reply for each conversation, or `num_return_sequences` adjacent ones. The
    arguments from `tools` to `thinking_budget` are those of `TurnSpec`, and the room left in the
    model's context caps `max_tokens`.

    Args:
        parallel_tool_calls: False ends a guarded turn at its first call.
        guard: False leaves the mask and the budget off. The turns are still parsed.
        sampling: the policy: `clamp`, `pin` or `off`.
        unoffered: for a call to a tool that is not on offer: `retry`, `deliver` or `steer`.
        prompt: `fix` the faults that stock vLLM's prompt would have, or only `report` them.
        continue_final_message: go on with a last message of the assistant's.
        measure: fill in `Reply.effect`.
        generate_kwargs: passed on to `model.generate`.

    Raises:
        SpecError: an argument is at fault.
    """
    if mismatch := find_mismatch(lambda text: tokenizer.encode(text, add_special_tokens=False)):
        raise SpecError(f"this is not a gpt-oss tokenizer: {mismatch}")
    if unoffered not in list(Unoffered):
        raise SpecError(f'unoffered is {unoffered!r}; use "retry", "deliver" or "steer"')
    if prompt not in list(PromptPolicy):
        raise SpecError(f'prompt is {prompt!r}; use "fix" or "report"')
    arguments: dict[str, Any] = {
        "tools": tools,
        "builtin_tools": builtin_tools,
        "tool_choice": tool_choice,
        "response_format": response_format,
        "max_tokens": max_tokens,
        "answer_reserve": answer_reserve,
        "thinking_budget": thinking_budget,
    }
    builtins = TurnSpec(**arguments).builtin_tools  # Even with no mask, a bad argument is refused.
    ours = GuardSettings(
        Mode.GUARD if guard else Mode.REPAIR,
        reserve=answer_reserve,
        unoffered=Unoffered(unoffered),
        unenforceable=Unenforceable.REJECT,
    )
    request = TurnRequest(ours, arguments, can_retry=True, is_literal=True, compiles_schemas=False)
    least = generate_kwargs.get("min_new_tokens") or 0
    planned = plan(request._replace(parallel_calls=parallel_tool_calls, min_tokens=least))
    functions = [tool for tool in tools or () if tool.get("type", "function") == "function"]
    with refusing_bad_input():  # As a server would get them: with no tuple, say.
        functions = json.loads(json.dumps(functions, default=dict))
    body = {
        "tools": functions,
        "response_format": response_format,
        "reasoning_effort": reasoning_effort,
        "continue_final_message": continue_final_message,
    }
    fix, context = prompt == PromptPolicy.FIX, model.config.max_position_embeddings
    shown = [
        Prompt(CHAT, body | {"messages": each}, fix, builtins).within(context)
        for each in _batch(messages)
    ]
    prompts = [each.tokens for each in shown]
    width = max(map(len, prompts))
    room = min(max_tokens or context, context - width)
    if len({each.conversation.is_open for each in shown}) > 1:
        raise SpecError("to be continued, every conversation must end in an answer")
    planned = planned.for_prompt(prompts[0], room)
    settings, changes = _settings(model.generation_config, generate_kwargs, sampling)

    if guard and measure and (settings.get("num_beams") or 1) > 1:
        raise SpecError("measure=True needs sampling or greedy decoding, not beam search")
    settings["tokenizer"] = tokenizer

    replies = []
    turns = _generate(model, planned, prompts, room, settings, measure)
    for row, (tokens, effect) in enumerate(turns):
        own = shown[row * len(prompts) // len(turns)]
        reader = TurnReader(planned.for_prompt(own.tokens, room), own.tokens)
        reader.feed(tokens)
        is_full = len(tokens) == room
        while retry := reader.end_generation(MaskStatus(mask_reason="logits_processor"), context):
            single = settings | {"num_return_sequences": 1}
            [(tokens, _)] = _generate(model, retry.plan, [retry.prompt], retry.room, single, False)
            reader.feed(tokens)
            is_full = len(tokens) == retry.room
        reader.finish(ended=False)
        reason = reader.finish_reason(not is_full or tokens[-1] in STOP_TOKENS).value
        outcome = (
            reader.reasoning_cut,
            effect,
            reader.interventions,
            reader.sampled - len(reader.tokens),
            own.fixes.to_json(),
        )
        replies.append(Reply(reader.turn, reader.tokens, reason, changes, *outcome))
    return replies


def _generate(
    model: Any,
    planned: Plan,
    prompts: Sequence[Sequence[int]],
    room: int,
    settings: dict[str, Any],
    measure: bool,
) -> list[tuple[list[int], Effect | None]]:
    processor = None
    if spec := planned.guarded_spec:
        processor = HarmonyLogitsProcessor(
            spec,
            measure=measure,
            temperature=settings["temperature"] if settings["do_sample"] else 0,
            open_recipient=False,  # The policy decides.
            policy=planned.policy,
        )
        others = settings.get("logits_processor") or ()
        settings = settings | {"logits_processor": LogitsProcessorList([*others, processor])}

    width = max(map(len, prompts))
    input_ids = torch.tensor([[*[_PADDING] * (width - len(p)), *p] for p in prompts])
    sequences = model.generate(
        input_ids.to(model.device),
        attention_mask=(input_ids != _PADDING).long().to(model.device),
        max_new_tokens=room,
        **settings,
    )
    turns = [until_stop(row, settings["eos_token_id"]) for row in sequences[:, width:].tolist()]
    for tokens in turns:
        while tokens and tokens[-1] == _PADDING:  # A stopping criterion ended this row early.
            tokens.pop()
    effects = processor.effects(sequences) if processor and measure else [None] * len(turns)
    return list(zip(turns, effects, strict=True))


def _batch(messages: Any) -> Sequence[_Messages]:
    def is_conversation(value: Any) -> bool:
        return _is_list(value) and all(isinstance(m, Mapping) and "role" in m for m in value)

    if is_conversation(messages):
        return [messages]
    if _is_list(messages) and all(map(is_conversation, messages)):
        return list(messages)
    raise SpecError("messages must be a list of dicts that have a `role`, or a list of such lists")


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _settings(
    model_defaults: GenerationConfig, arguments: dict[str, Any], sampling: str
) -> tuple[dict[str, Any], dict[str, Change]]:
    """The arguments for `generate`, and what the policy changed in them."""
    if sampling not in list(SamplingPolicy):
        raise SpecError(f'sampling is {sampling!r}; use "clamp", "pin" or "off"')
    given = _given(arguments)
    if config := given.pop("generation_config", None):
        given = _given(config.to_dict()) | given
    for length in ("max_new_tokens", "max_length"):
        if given.pop(length, None) is not None:
            raise SpecError(f"use max_tokens, not {length}: the budget is derived from it")

    # The policy knows greedy decoding as temperature 0.
    defaults = {"temperature": 1.0} | _IMPLICIT | _given(model_defaults.to_dict())
    if given.get("do_sample") is False:
        given["temperature"] = 0.0
    elif not (given.get("do_sample") or defaults.get("do_sample")):
        defaults["temperature"] = 0.0
    changes = SamplingPolicy(sampling).changes(given, defaults)

    settings = {name: defaults[name] for name in ("num_beams", *RECOMMENDED) if name in defaults}
    settings |= given | {name: change.now for name, change in changes.items()}
    settings["temperature"] = float(settings["temperature"])
    settings["do_sample"] = settings["temperature"] != 0
    if not settings["do_sample"]:  # transformers complains of a filter that it will not use.
        settings |= dict.fromkeys(_SAMPLER_SETTINGS)
        changes = {name: c for name, c in changes.items() if name not in _SAMPLER_SETTINGS}

    stops = torch.as_tensor(given.get("eos_token_id", [])).flatten().tolist()
    settings["eos_token_id"] = list(dict.fromkeys([*STOP_TOKENS, *stops]))
    return settings | {"pad_token_id": _PADDING, "return_dict_in_generate": False}, changes


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in settings.items()
        if value is not None and not name.startswith("_") and name != "transformers_version"
    }
