"""`chat` for an offline `LLM`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from harmony_guard.apis.request import given_fields
from harmony_guard.decoding.sampling import RECOMMENDED
from harmony_guard.engines.conversations import ChatArguments, Conversations, Messages, Tools
from harmony_guard.engines.rollouts import Reply, Rollout, Sampled, roll_out
from harmony_guard.engines.vllm.api_server.outputs import TrackedRequest, stops_of
from harmony_guard.engines.vllm.compat.api import LLM, RequestOutput, TokensPrompt
from harmony_guard.engines.vllm.compat.engine import SamplingParams, VLLMValidationError
from harmony_guard.engines.vllm.offline.llm import host_of, new_report
from harmony_guard.engines.vllm.params import params_for, turn_request
from harmony_guard.protocol.errors import SpecError
from harmony_guard.serving.settings import SPEC_KEY, Mode

__all__ = ["Reply", "chat"]

_NOT_TAKEN = {
    "sampling_params": "pass its fields, such as temperature, as arguments",
    "structured_outputs": "use response_format, which the model is also shown",
    "prompt_logprobs": "pass the reply's prompt_token_ids to LLM.generate",
}


def chat(
    llm: LLM,
    messages: Messages | Sequence[Messages],
    tools: Tools | None = None,
    *,
    use_tqdm: bool | Callable[..., Any] = True,
    lora_request: Any = None,
    **arguments: Any,
) -> list[Reply]:
    """Generate the assistant's next turn for one conversation, or for a batch of them.

    There is one reply for each conversation, or `n` adjacent ones.

    Args:
        tools: OpenAI's tool dicts, or Python functions with type hints and a docstring.
        lora_request: one for all, or a list with one for each conversation.
        arguments: the fields of `ChatArguments`. Any other is passed on to `SamplingParams`.

    Raises:
        SpecError: an argument is at fault.
        RuntimeError: the plugin is not attached to `llm`, or that is busy.
    """
    if (host := host_of(llm)) is None:
        raise RuntimeError(
            "harmony-guard is not attached: this is no gpt-oss, or the plugin is off"
        )
    if llm.llm_engine.get_num_unfinished_requests():
        raise RuntimeError("this LLM has requests in its queue; call wait_for_completion() first")
    ours, given = ChatArguments.take(arguments), given_fields(arguments)
    extra = given.get("extra_args", {})
    asked = host.settings._replace(mode=Mode.GUARD).for_request(extra)
    if asked.mode is not Mode.GUARD or SPEC_KEY in extra:
        raise SpecError(
            "chat takes no mode or spec in extra_args: use guard=False, tools and so on"
        )
    settings = ours.settings(asked)
    defaults = llm.model_config.get_diff_sampling_param()
    changes = settings.sampling.changes({**host.chosen_sampling, **given}, defaults)
    sampling = {name: defaults[name] for name in RECOMMENDED if name in defaults} | given
    params = _params(sampling | {name: change.now for name, change in changes.items()})
    request = turn_request(host, settings, params, None)._replace(sampling={})
    conversations = Conversations(messages, tools, ours, request, host.max_model_len)
    count = len(conversations.starts)
    adapters = lora_request if isinstance(lora_request, Sequence) else [lora_request] * count
    if len(adapters) != count:
        raise SpecError(f"lora_request has {len(adapters)} entries for {count} conversations")

    def take(rollout: Rollout, tracked: TrackedRequest, output: RequestOutput) -> None:
        _take(rollout, tracked, output)
        if rollout.reply and host.capture:
            report = new_report(host, settings.mode, rollout.start.body, params)
            report.add_sampling_changes(changes)
            report.prompt = rollout.start.faults
            report.add_turn(0, rollout.reader, output.request_id)

    def generate(rollouts: Sequence[Rollout], is_retry: bool) -> None:
        requests = [TrackedRequest.for_choice(params, r.choice, r.next, r.reader) for r in rollouts]
        for rollout, tracked in zip(rollouts, requests, strict=True):
            tracked.on_end = partial(take, rollout)
        prompts = [TokensPrompt(prompt_token_ids=list(each.prompt)) for each in requests]
        own = [params_for(each.plan, each.params, each.number) for each in requests]
        loras = [adapters[each.start.number] for each in rollouts]
        names = llm.enqueue(prompts, own, lora_request=loras, use_tqdm=False)
        try:
            llm.wait_for_completion(use_tqdm=use_tqdm)
        except BaseException:  # Such as Ctrl-C in a notebook, after which the LLM is used again.
            llm.llm_engine.abort_request(names, internal=True)
            raise

    return roll_out(conversations, params.n, changes, generate, stops_of(params))


def _params(fields: dict[str, Any]) -> SamplingParams:
    for name in fields.keys() & _NOT_TAKEN.keys():
        raise SpecError(f"chat does not take {name}: {_NOT_TAKEN[name]}")
    if isinstance(wanted := fields.get("logprobs"), bool):
        fields["logprobs"] = 0 if wanted else None
    fields |= {"max_tokens": None, "detokenize": "stop" in fields}  # Nothing else needs the text.
    try:
        return SamplingParams(**fields)
    except (TypeError, ValueError, VLLMValidationError) as error:
        raise SpecError(str(error)) from None


def _take(rollout: Rollout, tracked: TrackedRequest, output: RequestOutput) -> None:
    [choice], status = output.outputs, tracked.status(0)
    tokens = list(choice.token_ids)
    sampled = Sampled(tracked.prompt, tokens, status.masked(len(tokens)))
    if choice.logprobs is not None:
        rows = [{token: each.logprob for token, each in row.items()} for row in choice.logprobs]
        logprobs = [row[token] for row, token in zip(rows, tokens, strict=True)]
        has_others = tracked.params.num_logprobs != 0
        sampled = sampled._replace(logprobs=logprobs, top_logprobs=rows if has_others else None)
    rollout.take(sampled, status, choice.finish_reason or "abort")
