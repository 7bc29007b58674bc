"""What every Python front end does with a request, over HTTP or offline."""

import asyncio
from collections.abc import Sequence

from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer

from harmony_guard.decoding.bodies import Bodies
from harmony_guard.engines.vllm import metrics
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.options import Mode
from harmony_guard.engines.vllm.params import planned
from harmony_guard.engines.vllm.plan import make_plan
from harmony_guard.engines.vllm.reading import Reading
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.vocabulary import Marker


class Refusal(VLLMValidationError, SpecError):
    """vLLM answers any other error from a generation with an empty 500."""


def check_params(
    host: Host, params: SamplingParams | PoolingParams, prompt: Sequence[int] | None
) -> SamplingParams | PoolingParams:
    """The params for vLLM to validate and send on. Raises SpecError if the request is at fault."""
    if isinstance(params, PoolingParams):
        return params
    try:
        with metrics.contained("input"):
            plan = make_plan(host.options, params, prompt, host.max_model_len)
            if plan.options.mode is Mode.GUARD and plan.spec and not _on_event_loop():
                Bodies(plan.spec)  # Offline, the engine's refusal would be just an empty output.
            if plan.options.mode is not Mode.OFF:
                return planned(params, plan)
    except SpecError as error:
        raise Refusal(str(error)) from None
    return params


def _on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class AnswerStops:
    """Stands in for a detokenizer, to look for stop strings in the answer only."""

    def __init__(
        self, detokenizer: BaseIncrementalDetokenizer, params: SamplingParams, prompt: Sequence[int]
    ) -> None:
        self._detokenizer = detokenizer
        self._reading = Reading(None, params, prompt)
        # A client that reads raw Harmony may stop at a marker, and means the marker.
        detokenizer.stop = [
            stop
            for stop in detokenizer.stop
            if not params.skip_special_tokens and any(marker.text in stop for marker in Marker)
        ]

    def __getattr__(self, name: str) -> object:
        return getattr(self._detokenizer, name)

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        stops, count = self._reading.stops, 0
        with metrics.contained("stop"):  # An error here would end every request in the process.
            while count < len(new_token_ids) and not stops.matched:
                self._reading.feed(new_token_ids[count : count + 1])
                count += 1
        if not stops.matched:
            return self._detokenizer.update(new_token_ids, stop_terminated)
        all_taken = count == len(new_token_ids)
        self._detokenizer.update(new_token_ids[:count], stop_terminated and all_taken)
        self._detokenizer.output_text = self._detokenizer.output_text.removesuffix(stops.dropped)
        return stops.matched
