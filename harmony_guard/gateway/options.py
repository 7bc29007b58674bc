"""The fields of a request beside its conversation: which take effect, and which are refused."""

from collections.abc import Mapping
from itertools import islice
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from harmony_guard.apis.request import take_members
from harmony_guard.apis.responses import STORED_ON_SERVER
from harmony_guard.decoding.sampling import RECOMMENDED, SamplingPolicy
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.vocabulary import LOGITS_WIDTH
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.settings import NAME, XARGS
from harmony_guard.serving.stops import Stops

_Token = Annotated[int, Field(ge=0, lt=LOGITS_WIDTH)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]

_ASKS_FOR_NOTHING: Mapping[str, Any] = {
    "best_of": 1,
    "function_call": "none",
    "include": [],
    "max_tokens": -1,  # No limit, to llama.cpp and LM Studio.
    "modalities": ["text"],
    "service_tier": "auto",
    "truncation": "disabled",
    "add_generation_prompt": True,
}
_STATEFUL = {*STORED_ON_SERVER, "background"}
_UNSUPPORTED = {
    *("logprobs", "top_logprobs", "prompt_logprobs", "echo", "audio", "modalities", "best_of"),
    *("ignore_eos", "min_tokens", "stop_token_ids", "allowed_token_ids", "bad_words"),
    *("use_beam_search", "truncate_prompt_tokens", "functions", "function_call"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "previous_input_messages"),
    *("structural_tag", "structured_outputs.structural_tag", "grammar", "json_schema"),
}
"""To drop one of these would change the reply's shape or meaning."""
_MAX_IGNORED = 64


class Options(BaseModel):
    """Under chat's names, and vLLM's beside them."""

    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None
    parallel_tool_calls: bool = True

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1)] | None = None
    stop: str | Annotated[list[str], Field(max_length=64)] = []
    include_stop_str_in_output: bool = False

    n: Annotated[int, Field(ge=1, le=16)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63 - 16)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    logit_bias: Annotated[dict[_Token, _Bias], Field(max_length=300)] = {}

    stream: bool = False
    include_usage: bool = False
    include_reasoning: bool = True
    return_token_ids: bool = False
    cache_salt: str | None = None
    vllm_xargs: dict[str, Any] = {}

    # `with_mode_flag` reads these.
    guided_decoding: Any = None
    guided_decoding_backend: Any = None

    _ignored: list[str]

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """Raises SpecError, as do the methods below."""
        fields = {k: v for k, v in given.items() if v != _ASKS_FOR_NOTHING.get(k)}
        fields |= take_members(fields, "stream_options", "include_usage")
        asked = [name for name, value in fields.items() if value]
        if stateful := next((name for name in asked if name in _STATEFUL), None):
            raise SpecError(f"the gateway stores nothing, so it does not support {stateful!r}")
        refused = [name for name in asked if name in _UNSUPPORTED]
        if isinstance(guided := fields.get("guided_decoding"), dict):
            refused += [f"guided_decoding.{key}" for key in guided if key != "backend"]
        if "logprobs" in str(fields.get("include")):
            refused.append("include: logprobs")
        if refused:
            raise SpecError(f"the gateway does not support {refused[0][:100]!r}")
        try:
            options = cls.model_validate(fields)
        except ValidationError as errors:
            error = errors.errors()[0]
            raise SpecError(f"{'.'.join(map(str, error['loc'])):.100}: {error['msg']}") from None
        known = cls.model_fields.keys() | _UNSUPPORTED | _STATEFUL
        unknown = (name[:100] for name in fields if name not in known)
        options._ignored = list(islice(unknown, _MAX_IGNORED))
        return options

    @property
    def ignored(self) -> list[str]:
        return self._ignored

    @property
    def stops(self) -> Stops:
        strings = [self.stop] if isinstance(self.stop, str) else self.stop
        return Stops(list(filter(None, strings)), self.include_stop_str_in_output)

    @property
    def thinking_budget(self) -> int | None:
        return None if self.thinking_token_budget == -1 else self.thinking_token_budget

    @property
    def chosen_sampling(self) -> dict[str, float]:
        return {name: value for name in RECOMMENDED if (value := getattr(self, name)) is not None}

    def sampling(self, plan: Plan) -> dict[str, float]:
        """What to send. Under a policy that is every value, as an engine may hide its defaults."""
        has_policy = plan.guarded_spec and plan.settings.sampling is not SamplingPolicy.OFF
        changed = {name: change.now for name, change in plan.sampling.items()}
        return {**(RECOMMENDED if has_policy else {}), **self.chosen_sampling, **changed}

    def engine_xargs(self) -> dict[str, Any]:
        """The `vllm_xargs` that are none of ours."""
        others = {key: value for key, value in self.vllm_xargs.items() if key not in XARGS}
        if unknown := [key for key in others if key.startswith(NAME)]:
            raise SpecError(f"the gateway does not support vllm_xargs.{unknown[0][:100]}")
        return others
