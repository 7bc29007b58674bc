"""The `SamplingParams` that a plan runs with."""

import copy
import json
from collections.abc import Mapping

from vllm.sampling_params import SamplingParams

from harmony_guard.decoding.sampling import RECOMMENDED, Change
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
    for name, change in apply_sampling_policy(plan, params).items():
        log.warn(name, f"the sampling policy changed {name} from {change.was} to {change.now}")
    return params


def apply_sampling_policy(
    plan: Plan, sampling: object, defaults: Mapping[str, float] | None = None
) -> dict[str, Change]:
    """Change a request, or its `SamplingParams`, in place, and say what has changed."""
    if plan.options.mode is not Mode.GUARD:
        return {}
    requested = {name: getattr(sampling, name) for name in RECOMMENDED}
    changes = plan.options.sampling.changes(requested, defaults)
    for name, change in changes.items():
        setattr(sampling, name, change.now)
    return changes
