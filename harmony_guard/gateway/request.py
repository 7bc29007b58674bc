"""A chat request: which fields it may have, and the plan and the prompt that follow from them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from harmony_guard.decoding.sampling import RECOMMENDED, SamplingPolicy
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.vocabulary import LOGITS_WIDTH
from harmony_guard.serving import prompts
from harmony_guard.serving.plan import Plan, TurnRequest, load_json
from harmony_guard.serving.settings import NAME, XARGS, GuardSettings
from harmony_guard.serving.stops import Stops

_Token = Annotated[int, Field(ge=0, lt=LOGITS_WIDTH)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_StopString = Annotated[str, Field(min_length=1)]

_NO_EFFECT: Mapping[str, Any] = {
    "chat_template_kwargs": {},
    "echo": False,
    "ignore_eos": False,
    "logprobs": False,
    "min_tokens": 0,
    "modalities": ["text"],
    "service_tier": "auto",
    "store": False,
    "top_logprobs": 0,
}
"""Fields that the gateway does not support, with the value at which they ask for nothing."""


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class ChatRequest(_Strict):
    """OpenAI's fields, and vLLM's beside them."""

    model: str | None = None
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    reasoning_effort: str = "medium"
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] = {}

    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    thinking_token_budget: int | None = None
    stop: _StopString | Annotated[list[_StopString], Field(max_length=64)] = []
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
    stream_options: _StreamOptions = _StreamOptions()
    include_reasoning: bool = True
    return_token_ids: bool = False
    cache_salt: str | None = None
    vllm_xargs: dict[str, Any] = {}

    # `with_mode_flag` reads these.
    guided_decoding: Any = None
    guided_decoding_backend: Any = None
    # These only label a request.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

    @classmethod
    def read(cls, body: Mapping[str, Any]) -> Self:
        """Raises SpecError, as do the methods below."""
        fields = {k: v for k, v in body.items() if v is not None and v != _NO_EFFECT.get(k)}
        if isinstance(guided := fields.get("guided_decoding"), dict):
            fields |= {f"guided_decoding.{key}": guided[key] for key in guided.keys() - {"backend"}}
        try:
            return cls.model_validate(fields)
        except ValidationError as errors:
            error = errors.errors()[0]
            place = ".".join(map(str, error["loc"]))[:100]
            if error["type"] == "extra_forbidden":
                raise SpecError(f"the gateway does not support the field {place!r}") from None
            raise SpecError(f"{place}: {error['msg']}") from None

    @property
    def stops(self) -> Stops:
        strings = [self.stop] if isinstance(self.stop, str) else self.stop
        return Stops(strings, self.include_stop_str_in_output)

    def render(self) -> list[int]:
        if any(tool.get("type", "function") != "function" for tool in self.tools):
            raise SpecError('the gateway supports only tools of the type "function"')
        if any(message.get("function_call") for message in self.messages):
            raise SpecError(
                "the gateway does not support a message's function_call; use tool_calls"
            )
        return prompts.render(self.messages, self.tools, reasoning_effort=self.reasoning_effort)

    def turn_request(self, settings: GuardSettings, **more: Any) -> TurnRequest:
        return TurnRequest(
            settings,
            arguments={"tools": self.tools, "tool_choice": self.tool_choice},
            response_format=self._answer_format(),
            thinking_budget=self.thinking_token_budget,
            sampling={name: getattr(self, name) for name in RECOMMENDED},
            can_retry=True,
            **more,
        )

    def sampling(self, plan: Plan) -> dict[str, float]:
        """What to send. Under a policy that is every value, as an engine may hide its defaults."""
        has_policy = plan.guarded_spec and plan.settings.sampling is not SamplingPolicy.OFF
        chosen = {name: value for name in RECOMMENDED if (value := getattr(self, name)) is not None}
        changed = {name: change.now for name, change in plan.sampling.items()}
        return {**(RECOMMENDED if has_policy else {}), **chosen, **changed}

    def engine_xargs(self) -> dict[str, Any]:
        """The `vllm_xargs` that are none of ours."""
        others = {key: value for key, value in self.vllm_xargs.items() if key not in XARGS}
        if unknown := [key for key in others if key.startswith(NAME)]:
            raise SpecError(f"the gateway does not support vllm_xargs.{unknown[0][:100]}")
        return others

    def _answer_format(self) -> Mapping[str, Any] | None:
        given = [item for item in self.structured_outputs.items() if item[1] is not None]
        if given and self.response_format not in (None, {"type": "text"}):
            raise SpecError("give either response_format or structured_outputs")
        match given:
            case []:
                return self.response_format
            case [("json", schema)]:
                return {"type": "json_schema", "schema": load_json(schema, "the JSON schema")}
            case [("json_object", True)]:
                return {"type": "json_object"}
            case [("regex" | "choice" | "grammar" as kind, source)]:
                return {"type": kind, kind: source}
        raise SpecError("structured_outputs takes one of json, json_object, regex, choice, grammar")
