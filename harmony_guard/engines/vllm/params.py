"""The `SamplingParams` that a plan runs with."""

import copy
import json

from vllm.sampling_params import SamplingParams

from harmony_guard.decoding.sampling import RECOMMENDED
from harmony_guard.engines.vllm import log
from harmony_guard.engines.vllm.options import PLANNED_KEY, SPEC_KEY, Mode
from harmony_guard.engines.vllm.plan import Plan
from harmony_guard.protocol.vocabulary import Marker


def planned(params: SamplingParams, plan: Plan) -> SamplingParams:
    """A copy, since callers reuse their params. Planning that copy again changes nothing."""
    params = copy.copy(params)
    params.extra_args = {**(params.extra_args or {}), PLANNED_KEY: 1}
    if not params.ignore_eos:
        # A checkpoint's generation_config.json may lack them, and the model would then run on.
        wanted = [*(params.stop_token_ids or ()), Marker.CALL.value, Marker.RETURN.value]
        params.stop_token_ids = list(dict.fromkeys(wanted))
    if plan.options.mode is Mode.GUARD and plan.spec:
        # These two move into the spec, out of the sight of vLLM's own validation and sampler.
        params.structured_outputs = params.thinking_token_budget = None
        params.extra_args[SPEC_KEY] = json.dumps(plan.spec.to_dict())
        # Over HTTP this has been done and reported already. Elsewhere only the log can tell.
        requested = {name: getattr(params, name) for name in RECOMMENDED}
        for name, change in plan.options.sampling.changes(requested).items():
            setattr(params, name, change.now)
            log.warn(name, f"the sampling policy changed {name} from {change.was} to {change.now}")
    return params
