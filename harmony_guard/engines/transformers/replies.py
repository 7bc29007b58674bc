"""From messages to parsed turns, with the guard, the budget and the sampling policy applied."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedTokenizerBase

from harmony_guard.decoding.sampling import RECOMMENDED, Change, SamplingPolicy
from harmony_guard.engines.conversations import ChatArguments, Conversations, Messages, Tools
from harmony_guard.engines.rollouts import Reply, Rollout, Sampled, roll_out
from harmony_guard.engines.transformers.processor import HarmonyLogitsProcessor, until_stop
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.policy import Policy
from harmony_guard.protocol.vocabulary import STOP_TOKENS, TOKENIZER_SIZE, find_mismatch
from harmony_guard.serving.checker import MaskStatus
from harmony_guard.serving.planner import TurnRequest
from harmony_guard.serving.settings import GuardSettings

_PADDING = TOKENIZER_SIZE - 1
"""gpt-oss pads with <|endoftext|>, which could not be told from a turn that ends in it."""
_IMPLICIT = {"top_k": 50, "num_return_sequences": 1}
"""What `generate` assumes where neither the caller nor the model says."""
_SAMPLER_SETTINGS = ("temperature", "top_p", "top_k", "min_p")


def chat(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    messages: Messages | Sequence[Messages],
    tools: Tools | None = None,
    *,
    measure: bool = False,
    **arguments: Any,
) -> list[Reply]:
    """Generate the assistant's next turn for one conversation, or for a batch of them.

    There is one reply for each conversation, or `num_return_sequences` adjacent ones.

    Args:
        tools: OpenAI's tool dicts, or Python functions with type hints and a docstring.
        measure: fill in `Reply.effect`.
        arguments: the fields of `ChatArguments`. Any other is passed on to `model.generate`.

    Raises:
        SpecError: an argument is at fault.
    """
    if mismatch := find_mismatch(lambda text: tokenizer.encode(text, add_special_tokens=False)):
        raise SpecError(f"this is not a gpt-oss tokenizer: {mismatch}")
    ours = ChatArguments.take(arguments)
    request = TurnRequest(
        ours.settings(GuardSettings()), min_tokens=arguments.get("min_new_tokens") or 0
    )
    settings, changes = _settings(model.generation_config, arguments, request.settings.sampling)
    if ours.guard and measure and (settings.get("num_beams") or 1) > 1:
        raise SpecError("measure=True needs sampling or greedy decoding, not beam search")
    settings["tokenizer"] = tokenizer
    context = model.config.max_position_embeddings
    conversations = Conversations(messages, tools, ours, request, context)

    def generate(rollouts: Sequence[Rollout], is_retry: bool) -> None:
        batches: dict[Policy, list[Rollout]] = defaultdict(list)  # A processor has one policy.
        for rollout in rollouts:
            batches[rollout.next.plan.policy].append(rollout)
        own = settings | {"num_return_sequences": 1} if is_retry else settings
        for batch in batches.values():
            _generate(model, batch, own, measure and not is_retry)

    return roll_out(conversations, settings["num_return_sequences"], changes, generate)


def _generate(
    model: Any, rollouts: Sequence[Rollout], settings: dict[str, Any], measure: bool
) -> None:
    generations = [each.next for each in rollouts[:: settings["num_return_sequences"]]]
    processor, status = None, MaskStatus(mask_reason="logits_processor")
    if specs := [spec for each in generations if (spec := each.plan.guarded_spec)]:
        processor = HarmonyLogitsProcessor(
            specs,
            measure=measure,
            temperature=settings["temperature"] if settings["do_sample"] else 0,
            open_recipient=False,  # The policy decides.
            policy=generations[0].plan.policy,
        )
        others, status = settings.get("logits_processor") or (), status._replace(switches=[0])
        settings = settings | {"logits_processor": LogitsProcessorList([*others, processor])}

    width = max(len(each.prompt) for each in generations)
    padded = [[*[_PADDING] * (width - len(each.prompt)), *each.prompt] for each in generations]
    input_ids = torch.tensor(padded)
    sequences = model.generate(
        input_ids.to(model.device),
        attention_mask=(input_ids != _PADDING).long().to(model.device),
        max_new_tokens=max(each.room for each in generations),
        **settings,
    )
    effects = processor.effects(sequences) if processor and measure else [None] * len(rollouts)
    for rollout, row, effect in zip(rollouts, sequences[:, width:].tolist(), effects, strict=True):
        prompt, room = rollout.next.prompt, rollout.next.room
        tokens = until_stop(row[:room], settings["eos_token_id"])
        while tokens and tokens[-1] == _PADDING:  # A stopping criterion ended this row early.
            tokens.pop()
        is_cut = len(tokens) == room and tokens[-1] not in STOP_TOKENS
        rollout.effect = rollout.effect or effect
        sampled = Sampled(prompt, tokens, status.masked(len(tokens)))
        rollout.take(sampled, status, "length" if is_cut else "stop")


def _settings(
    model_defaults: GenerationConfig, arguments: dict[str, Any], sampling: SamplingPolicy
) -> tuple[dict[str, Any], dict[str, Change]]:
    """The arguments for `generate`, and what the policy changed in them."""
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
    changes = sampling.changes(given, defaults)

    kept = ("num_beams", "num_return_sequences", *RECOMMENDED)
    settings = {name: defaults[name] for name in kept if name in defaults}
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
