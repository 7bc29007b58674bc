"""The front end's side of a generation: the readers of its turns, and the engine's statuses."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self
from weakref import WeakValueDictionary

from harmony_guard.engines.vllm.channels import EnginePlan, status_in
from harmony_guard.engines.vllm.compat.api import (
    BaseIncrementalDetokenizer,
    OutputProcessor,
    RequestOutput,
    RequestState,
)
from harmony_guard.engines.vllm.compat.engine import (
    EngineCoreOutput,
    EngineCoreRequest,
    SamplingParams,
)
from harmony_guard.parsing.bodies import Allowance
from harmony_guard.protocol.prompt import open_message
from harmony_guard.protocol.vocabulary import Marker
from harmony_guard.serving.checker import MaskStatus
from harmony_guard.serving.metrics import contained
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.prefill import Prefill
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.retry import Generation
from harmony_guard.serving.settings import NAME, Mode
from harmony_guard.serving.stops import Stops

_tracked: WeakValueDictionary[int, "TrackedRequest"] = WeakValueDictionary()
_numbers = itertools.count()
_NO_STATUS = MaskStatus("engine_not_attached")


class TrackedRequest:
    """Follows one request to the engine. `reader` is given if that goes on with a turn."""

    def __init__(
        self,
        plan: Plan,
        params: SamplingParams,
        prompt: Sequence[int],
        allowance: Allowance | None = None,
        reader: TurnReader | None = None,
    ) -> None:
        self.plan, self.params, self.prompt = plan, params, prompt
        self._allowance = allowance
        self._readers = {0: reader} if reader else {}
        self.statuses: dict[int, MaskStatus] = {}
        self.on_end: Callable[[TrackedRequest, RequestOutput], None] | None = None
        """For an offline `LLM`, which would keep all outputs until the last request is over."""
        self.number = next(_numbers)
        _tracked[self.number] = self

    @classmethod
    def for_choice(
        cls, params: SamplingParams, choice: int, generation: Generation, reader: TurnReader
    ) -> Self:
        """For one generation of one choice of a request that has these `params`."""
        params = copy.copy(params)
        params.n, params.max_tokens, params.prompt_logprobs = 1, generation.room, None
        params.min_tokens = min(max(0, params.min_tokens - reader.sampled), generation.room)
        params.seed = None if params.seed is None else params.seed + choice
        # A prefill server's blocks can be fetched only once.
        params.extra_args = {
            k: v for k, v in (params.extra_args or {}).items() if k != "kv_transfer_params"
        }
        return cls(generation.plan, params, generation.prompt, reader=reader)

    def reader(self, choice: int) -> TurnReader:
        if choice not in self._readers:
            stops = stops_of(self.params)
            self._readers[choice] = TurnReader(self.plan, self.prompt, stops, self._allowance)
        return self._readers[choice]

    def status(self, choice: int) -> MaskStatus:
        return self.statuses.get(choice, _NO_STATUS if self.plan.guarded_spec else MaskStatus())


def stops_of(params: SamplingParams) -> Stops:
    strings = [params.stop] if isinstance(params.stop, str) else params.stop or []
    return Stops(strings, params.include_stop_str_in_output, params.min_tokens)


def start_reading(
    stock: Callable[..., RequestState], *, request: EngineCoreRequest, **kwargs: Any
) -> RequestState:
    """vLLM makes this state for each choice, with the detokenizer that finds stop strings."""
    state, params = stock(request=request, **kwargs), request.sampling_params
    with contained("stop"):
        if not params or not (sent := EnginePlan.of(params)):
            return state
        tracked = None if sent.number is None else _tracked.get(sent.number)
        if tracked:
            setattr(state, NAME, tracked)
        has_stops = params.stop and sent.settings.mode is not Mode.OFF
        if not has_stops or not isinstance(state.detokenizer, BaseIncrementalDetokenizer):
            return state
        prompt = () if request.prompt_token_ids is None else request.prompt_token_ids
        if tracked is None and (written := open_message(prompt)) is not None:
            tracked = TrackedRequest(Plan(sent.settings, prefill=Prefill(written)), params, prompt)
        if tracked:
            _stop_in_answer_only(state.detokenizer, tracked.reader(state.request_index), params)
    return state


def collect_statuses(
    stock: Callable[..., Any],
    processor: OutputProcessor,
    outputs: list[EngineCoreOutput],
    *args: Any,
    **kwargs: Any,
) -> Any:
    for output in outputs:
        if output.trace_headers and (status := status_in(output.trace_headers)):
            state = processor.request_states.get(output.request_id)
            if state is not None and hasattr(state, NAME):
                getattr(state, NAME).statuses[state.request_index] = status
    return stock(processor, outputs, *args, **kwargs)


def hand_over(stock: Callable[..., Any], state: RequestState, *args: Any, **kwargs: Any) -> Any:
    """The engine goes on with other requests meanwhile."""
    output: RequestOutput = stock(state, *args, **kwargs)
    if output.finished and (tracked := getattr(state, NAME, None)) and tracked.on_end:
        tracked.on_end(tracked, output)
    return output


def _stop_in_answer_only(
    detokenizer: BaseIncrementalDetokenizer, reader: TurnReader, params: SamplingParams
) -> None:
    # A client that reads raw Harmony may stop at a marker, and means the marker.
    detokenizer.stop = [
        stop
        for stop in detokenizer.stop
        if not params.skip_special_tokens and any(marker.text in stop for marker in Marker)
    ]
    stock, stops = detokenizer.update, reader.stops

    def update(new_token_ids: list[int], stop_terminated: bool) -> str | None:
        count = 0
        with contained("stop"):  # An error here would end every request in the process.
            while count < len(new_token_ids) and not stops.matched:
                reader.peek(new_token_ids[count])
                count += 1
        if not stops.matched:
            return stock(new_token_ids, stop_terminated)
        stock(new_token_ids[:count], stop_terminated and count == len(new_token_ids))
        detokenizer.output_text = detokenizer.output_text.removesuffix(stops.dropped)
        return stops.matched

    detokenizer.update = update  # type: ignore[method-assign]
