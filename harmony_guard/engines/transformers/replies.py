"""From messages to parsed turns, with the guard, the budget and the sampling policy applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedTokenizerBase

from harmony_guard.decoding.effect import Effect
from harmony_guard.decoding.sampling import RECOMMENDED, Change, SamplingPolicy
from harmony_guard.engines.transformers.processor import HarmonyLogitsProcessor, until_stop
from harmony_guard.parsing import Turn
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.vocabulary import STOP_TOKENS, TOKENIZER_SIZE, find_mismatch
from harmony_guard.serving.plan import TurnRequest, plan
from harmony_guard.serving.prompts import Conversation, render
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.settings import GuardSettings, Mode

_PADDING = TOKENIZER_SIZE - 1
"""gpt-oss pads with <|endoftext|>, which could not be told from a turn that ends in it."""
_IMPLICIT = {"top_k": 50}
"""What `generate` assumes where neither the caller nor the model says."""
_SAMPLER_SETTINGS = ("temperature", "top_p", "top_k", "min_p")


@dataclass(frozen=True, slots=True)
class Reply:
    turn: Turn
    token_ids: list[int]
    """As they were sampled, with the stop token."""
    finish_reason: str
    """`stop`, `tool_calls` or `length`."""
    sampling_changes: Mapping[str, Change]
    reasoning_cut: bool
    """Whether the budget closed or skipped the reasoning."""
    effect: Effect | None
    """None unless the turn was guarded and measured."""


def chat(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    messages: Conversation | Sequence[Conversation],
    tools: Sequence[Mapping[str, Any]] | None = None,
    *,
    builtin_tools: Sequence[str] | None = None,
    tool_choice: str | Mapping[str, Any] | None = "auto",
    response_format: Mapping[str, Any] | None = None,
    max_tokens: int | None = 4096,
    answer_reserve: int | None = None,
    thinking_budget: int | None = None,
    reasoning_effort: str = "medium",
    guard: bool = True,
    sampling: str = "clamp",
    measure: bool = False,
    **generate_kwargs: Any,
) -> list[Reply]:
    """Generate the assistant's next turn for one conversation, or for a batch of them.

    There is one reply for each conversation, or `num_return_sequences` adjacent ones. The
    arguments from `tools` to `thinking_budget` are those of `TurnSpec`, and the room left in the
    model's context caps `max_tokens`.

    Args:
        guard: False leaves the mask and the budget off. The turns are still parsed.
        sampling: the policy: `clamp`, `pin` or `off`.
        measure: fill in `Reply.effect`.
        generate_kwargs: passed on to `model.generate`.

    Raises:
        SpecError: an argument is at fault.
    """
    if mismatch := find_mismatch(lambda text: tokenizer.encode(text, add_special_tokens=False)):
        raise SpecError(f"this is not a gpt-oss tokenizer: {mismatch}")
    arguments: dict[str, Any] = {
        "tools": tools,
        "builtin_tools": builtin_tools,
        "tool_choice": tool_choice,
    }
    arguments |= {"max_tokens": max_tokens, "answer_reserve": answer_reserve}
    # With or without the mask, a bad argument is refused and the sampling policy applies.
    ours = GuardSettings(Mode.GUARD, reserve=answer_reserve)
    planned = plan(TurnRequest(ours, arguments, None, response_format, thinking_budget))
    builtins = planned.spec.builtin_tools if planned.spec else ()
    prompts = [render(each, tools, builtins, reasoning_effort) for each in _batch(messages)]
    width, context = max(map(len, prompts)), model.config.max_position_embeddings
    if width >= context:
        raise SpecError(f"a prompt has {width} tokens, and the model's context is {context}")
    room = min(max_tokens or context, context - width)
    planned = planned.for_prompt(prompts[0], room)
    settings, changes = _settings(model.generation_config, generate_kwargs, sampling)

    processor = None
    if guard:
        if measure and (settings.get("num_beams") or 1) > 1:
            raise SpecError("measure=True needs sampling or greedy decoding, not beam search")
        temperature = settings["temperature"] if settings["do_sample"] else 0
        processor = HarmonyLogitsProcessor(planned.spec, measure=measure, temperature=temperature)
        others = settings.get("logits_processor") or ()
        settings["logits_processor"] = LogitsProcessorList([*others, processor])

    input_ids = torch.tensor([[_PADDING] * (width - len(p)) + p for p in prompts])
    sequences = model.generate(
        input_ids.to(model.device),
        attention_mask=(input_ids != _PADDING).long().to(model.device),
        max_new_tokens=room,
        tokenizer=tokenizer,
        **settings,
    )

    effects = processor.effects(sequences) if processor and measure else [None] * len(sequences)
    replies = []
    for tokens, effect in zip(sequences[:, width:].tolist(), effects, strict=True):
        tokens = until_stop(tokens, settings["eos_token_id"])
        while tokens and tokens[-1] == _PADDING:  # A stopping criterion ended this row early.
            tokens.pop()
        reader = TurnReader(planned, prompts[0])
        reader.feed(tokens)
        reader.finish(ended=False)
        if tokens and tokens[-1] in STOP_TOKENS:
            reason = "tool_calls" if reader.turn.tool_calls else "stop"
        else:
            reason = "length" if len(tokens) == room else "stop"
        cut = guard and reader.reasoning_cut_at() is not None
        replies.append(Reply(reader.turn, tokens, reason, changes, cut, effect))
    return replies


def _batch(messages: Any) -> Sequence[Conversation]:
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
