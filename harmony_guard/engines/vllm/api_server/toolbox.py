"""vLLM serves gpt-oss with function tools only. So it is given those, and its calls are renamed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from harmony_guard.apis.chat import CustomCalls
from harmony_guard.apis.request import Json, member
from harmony_guard.apis.routes import CHAT, RESPONSES, Api
from harmony_guard.apis.tools import Toolbox, call_item, hosted_types
from harmony_guard.engines.vllm.compat import api

_MAY_RUN = ("mcp", *api.BUILTIN_TOOL_TO_MCP_SERVER_LABEL.values())


def is_function(tool: Json) -> bool:
    return tool.get("type") in (None, "function") or "input_schema" in tool


class OtherTools:
    """The tools of one request, if not all of them are functions. Reading them raises SpecError."""

    def __init__(self, tools: Sequence[Json] = (), choice: Any = None, of: Api = CHAT) -> None:
        self.tools, self._choice, self._api = tools, choice, of
        self._custom_ids: set[str] = set()
        self._calls = defaultdict[int, CustomCalls](lambda: CustomCalls(self.box.aliases))

    @cached_property
    def box(self) -> Toolbox:
        return Toolbox(self.tools, has_namespaces=self._api is RESPONSES)

    def for_vllm(self) -> Json:
        """Fields that it takes: its hosted types are a closed list, and 0.35 refuses a grammar."""
        box, choice = self.box, self.box.choice(self._choice)
        if self._api is RESPONSES:
            tools = [{"type": "function", **function} for function in box.functions]
            tools += [tool for tool in box.hosted if tool["type"] in _MAY_RUN]
            match choice:
                case {"function": {"name": name}}:
                    choice = {"type": "function", "name": name}
                case {"type": kind} if kind not in ("allowed_tools", *(t["type"] for t in tools)):
                    choice = "auto"
        else:
            tools = [{"type": "function", "function": function} for function in box.functions]
            if self._api is not CHAT:
                tools, choice = list(filter(is_function, self.tools)), self._choice
            choice = None if member(choice, "type") in [t["type"] for t in box.hosted] else choice
        return {"tools": tools, "tool_choice": choice} if tools else {}

    def offer(self, runs: Callable[[Json], bool] = lambda _: False) -> tuple[Json, list[str]]:
        """The arguments of `TurnSpec` that it replaces, and the hosted tools that do not run."""
        box, choice = self.box, self.box.choice(self._choice)
        left_out = [tool for tool in box.hosted if not runs(tool)]
        ignored = hosted_types(left_out, [*box.functions, *filter(runs, box.hosted)], choice)
        functions = [{"parameters": None, "strict": None, **each} for each in box.functions]
        return {"tools": functions, "tool_choice": choice} if self.tools else {}, ignored

    def rewrite_calls(self, choice: int, message: Any) -> None:
        """Those of chat, in a message or a delta."""
        for call in message.tool_calls if self.box.aliases else ():
            given = call.model_dump(exclude_none=True)
            if "custom" in (fields := self._calls[choice].rewrite(given)):
                del call.function
                for name, value in fields.items():
                    setattr(call, name, value)

    def item(self, item: Any) -> Any:
        if item.type != "function_call" or item.name not in self.box.aliases:
            return item
        fields = call_item(item.model_dump(exclude_none=True), self.box.aliases)
        if fields["type"] == item.type:
            return type(item).model_validate(fields)
        self._custom_ids.add(item.id)
        return api.ResponseCustomToolCall.model_validate(fields)

    def event(self, event: Any) -> Any:
        if getattr(event, "item", None):
            event.item = self.item(event.item)
        elif getattr(event, "item_id", None) in self._custom_ids:
            fields = event.model_dump(exclude={"name"})
            fields["type"] = event.type.replace("function_call_arguments", "custom_tool_call_input")
            if "delta" in fields:
                return api.ResponseCustomToolCallInputDeltaEvent(**fields)
            fields["input"] = fields.pop("arguments")
            return api.ResponseCustomToolCallInputDoneEvent(**fields)
        return event
