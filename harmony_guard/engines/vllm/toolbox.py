"""vLLM serves gpt-oss with function tools only. So it is given those, and its calls are renamed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from harmony_guard.apis.chat import CustomCalls
from harmony_guard.apis.request import Json
from harmony_guard.apis.tools import Toolbox, call_item, hosted_types
from harmony_guard.engines.vllm.compat import api


class OtherTools:
    """For one request. `runs` says which hosted tools the server can run. Raises SpecError."""

    def __init__(
        self,
        tools: Sequence[Json] = (),
        tool_choice: Any = None,
        runs: Callable[[Json], bool] | None = None,
    ) -> None:
        self.box = box = Toolbox(tools, has_namespaces=runs is not None)
        choice = box.choice(tool_choice)
        left_out = [tool for tool in box.hosted if not (runs and runs(tool))]
        running = [tool for tool in box.hosted if runs and runs(tool)]
        self.ignored = hosted_types(left_out, box.functions + running, choice)
        functions = [{"parameters": None, "strict": None, **each} for each in box.functions]
        self.arguments: Json = {"tools": functions, "tool_choice": choice} if tools else {}
        """Those of `TurnSpec` that it replaces."""
        self._custom_ids: set[str] = set()
        self._calls = defaultdict[int, CustomCalls](lambda: CustomCalls(box.aliases))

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
