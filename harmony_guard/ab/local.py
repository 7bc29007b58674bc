"""Running trials through transformers, with no server."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from openai_harmony import HarmonyError, Role, TextContent

from harmony_guard.ab.outcome import Outcome
from harmony_guard.ab.plan import Arm, Settings, Trial
from harmony_guard.ab.workload import ask
from harmony_guard.engines.transformers import Reply, chat
from harmony_guard.errors import CommandError
from harmony_guard.parsing import ToolCall
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.forms import Channel
from harmony_guard.protocol.vocabulary import encoding

_PASSED_ON = (
    *("tools", "tool_choice", "response_format", "max_tokens", "reasoning_effort"),
    *("continue_final_message", "parallel_tool_calls"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
)
_AS_VLLM_SAMPLES: dict[str, Any] = {"do_sample": True, "top_k": 0}
_BAD_REQUEST = 400


class LocalModel:
    """One request at a time, since the rows of a batch cannot each have a seed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def engine(self) -> str:
        return f"transformers {transformers.__version__}"

    def check(self, arms: Sequence[Arm]) -> list[str]:
        if Arm.STRICT_TOOLS in arms:
            raise CommandError("arm strict-tools is vLLM's own grammar, so it needs --base-url")
        for arm in arms:  # This also keeps what is done only once out of the timings.
            if error := self._generate(arm, ask("Hello!", max_tokens=8, seed=0)).error:
                raise CommandError(f"a test request in arm {arm} failed: {error}")
        return []

    def run_trials(
        self, arm: Arm, trials: Sequence[Trial], record: Callable[[Trial, Outcome], None]
    ) -> None:
        for trial in trials:
            record(trial, self._generate(arm, trial.request))

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        path = self._settings.model
        # With accelerate, weights go straight to the GPUs, where MXFP4 can stay quantised.
        device_map = "auto" if find_spec("accelerate") else None
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(path)
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                path, dtype="auto", device_map=device_map
            )
        except (OSError, ValueError, ImportError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise CommandError(f"cannot load {path}: {cause}") from None
        if device_map is None and torch.cuda.is_available():
            model.to("cuda")
        return model, tokenizer

    def _generate(self, arm: Arm, request: dict[str, Any]) -> Outcome:
        model, tokenizer = self._loaded
        guard = arm.is_masked
        arguments = _AS_VLLM_SAMPLES | {key: request[key] for key in _PASSED_ON if key in request}
        torch.manual_seed(request["seed"])
        start = time.perf_counter()
        try:
            (reply,) = chat(
                model,
                tokenizer,
                request["messages"],
                guard=guard,
                prompt="fix" if arm is Arm.GUARD else "report",
                measure=guard,
                sampling="clamp" if guard and self._settings.sampling_policy else "off",
                **arguments,
            )
        except SpecError as error:
            return Outcome(error=str(error), status=_BAD_REQUEST)
        seconds = time.perf_counter() - start

        turn = reply.turn
        content, calls = (
            _read_strictly(reply.token_ids) if arm.is_stock else (turn.content, turn.tool_calls)
        )
        return Outcome(
            token_ids=reply.token_ids,
            finish_reason=reply.finish_reason,
            content=content or "",
            calls=[{"name": call.name, "arguments": call.arguments} for call in calls],
            report=_report(reply),
            output_tokens=len(reply.token_ids) + reply.withheld_tokens,
            seconds=seconds,
            removed_probability=None if reply.effect is None else 1 - reply.effect.kept,
        )


def _read_strictly(ids: list[int]) -> tuple[str, list[ToolCall]]:
    """What a program gets from `openai_harmony` alone: nothing, if that raises."""
    try:
        messages = encoding().parse_messages_from_completion_tokens(ids, Role.ASSISTANT)
    except HarmonyError:
        return "", []
    shown, calls = [], []
    for message in messages:
        text = "".join(part.text for part in message.content if isinstance(part, TextContent))
        if message.recipient and message.channel != Channel.FINAL:
            calls.append(ToolCall(message.recipient, text))
        elif message.channel in (Channel.FINAL, Channel.COMMENTARY):
            shown.append(text)
    return "\n".join(shown), calls


def _report(reply: Reply) -> dict[str, Any]:
    """The parts of a server's report that grading reads."""
    sampling = {name: change._asdict() for name, change in reply.sampling_changes.items()}
    interventions = [each._asdict() for each in reply.interventions]
    parts = {
        "reasoning_cut": reply.reasoning_cut,
        "prompt": reply.prompt_faults,
        "sampling": sampling,
        "interventions": interventions,
    }
    return {name: value for name, value in parts.items() if value}
