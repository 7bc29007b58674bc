"""OpenAI's Responses."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from harmony_guard.apis import request as common
from harmony_guard.apis.chat import ChatWriter
from harmony_guard.apis.items import INCLUDE_SEALED, read_item, seal, wants_sealed
from harmony_guard.apis.reply import REPORT, Failure, Finish, Head, Update, Writer, new_id
from harmony_guard.apis.request import INSTRUCTING, Json, Request, given_fields, member, objects
from harmony_guard.apis.tools import Toolbox, call_item
from harmony_guard.parsing.events import Closed, Delta, Event, Opened
from harmony_guard.parsing.turn import FinishReason, Message, Part
from harmony_guard.prompting.history import History
from harmony_guard.protocol.conversation import Conversation, PastMessage, Role
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.forms import FUNCTION_PREFIX, Channel, Kind

STORED_ON_SERVER = ("previous_response_id", "conversation", "prompt")
OVERFLOW = "context_length_exceeded"

_PHASES = {False: "commentary", True: "final_answer"}
"""By whether the message is the answer."""


def read(body: Mapping[str, Any], history: History) -> Request:
    options, fixes = given_fields(body), history.fixes
    items = options.pop("input", None)
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if items is None:
        raise SpecError("a request needs an `input`")
    toolbox = Toolbox.take(options, fixes, has_namespaces=True)
    items, instructions = objects(items, "input"), options.pop("instructions", None)
    is_first = "previous_response_id" not in options
    if instructions is None and is_first and items and items[0].get("role") in INSTRUCTING:
        instructions = items.pop(0).get("content")
    instructions = None if instructions is None else history.text(instructions)
    for item in items:
        read_item(item, history, toolbox)
    if "max_output_tokens" in options:
        options["max_tokens"] = options.pop("max_output_tokens")
    if isinstance(included := options.get("include"), list):
        options["include"] = [each for each in included if each != INCLUDE_SEALED]
    if options.get("store") is False:
        del options["store"]
    effort = common.take_members(options, "reasoning", "effort").get("effort")
    shape = common.take_members(options, "text", "format").get("format")
    conversation = Conversation(
        history.finish(),
        tools=toolbox.functions,
        tool_choice=toolbox.choice(options.pop("tool_choice", None)),
        response_format=common.take_format(options, shape),
        **common.take_system(options, instructions, effort, history),
        aliases=toolbox.aliases,
    )
    return Request(conversation, options)


def write_request(request: Request) -> Json:
    """The body that says the same."""
    conversation, options = request.conversation, common.write_options(request)
    choice, shape = conversation.tool_choice, conversation.response_format
    if isinstance(member(choice, "function"), dict):
        choice = {"type": "function"} | choice["function"]
    if shape and "json_schema" in shape:
        shape = {"type": shape["type"], **shape["json_schema"]}
    elif shape and shape["type"] != "json_object":
        kind = shape["type"]
        source = {"json": shape["schema"]} if kind == "json_schema" else {kind: shape[kind]}
        options["structured_outputs"], shape = source, None
    body = {
        "instructions": conversation.instructions,
        "input": list(map(_write_item, conversation.messages)),
        "tools": [{"type": "function", **tool} for tool in conversation.tools] or None,
        "tool_choice": None if choice == "auto" else choice,
        "text": shape and {"format": shape},
        "reasoning": conversation.effort and {"effort": conversation.effort},
        "max_output_tokens": options.pop("max_tokens", None),
    }
    return options | given_fields(body)


def _write_item(message: PastMessage) -> Json:
    text = message.text
    if message.role is Role.TOOL:
        return {"type": "function_call_output", "call_id": message.call_id, "output": text}
    if message.tool:
        call = {"name": message.tool.removeprefix(FUNCTION_PREFIX), "arguments": text}
        return {"type": "function_call", "call_id": message.call_id, **call}
    if message.channel is Channel.ANALYSIS:
        return {"type": "reasoning", "id": "rs", "summary": [], "content": [_thought(text)]}
    return {"role": message.role.value, "content": text}


def echoed_tool(tool: Json) -> Json:
    """A client's tool as a response lists it. A function there must have these two fields."""
    return {"parameters": None, "strict": None} | tool if tool.get("type") == "function" else tool


class Phases(list[str]):
    """The `phase` of each message item so far. A client sends it back, and so marks a preamble."""

    _awaited: Opened | None = None

    def follow(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Opened):
                self._awaited = event if event.part is Part.CONTENT else None
            elif self._awaited and isinstance(event, Delta) and event.text:
                self.append(_PHASES[self._awaited.channel is Channel.FINAL])
                self._awaited = None
            elif isinstance(event, Closed) and (m := event.message).part is Part.CONTENT and m.text:
                self[-1:] = [_PHASES[m.kind is Kind.ANSWER]]


class ResponsesWriter(Writer):
    id_prefix = "resp_"

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._created, self._numbers = int(time.time()), count()
        self._output: list[Json] = []
        self._opened: Opened | None = None
        self._item: Json | None = None
        """That of the open message, from its first text on."""
        self._is_custom = False
        self._has_begun = False

    def write(self, step: Update) -> list[Json]:
        events = self._begin()
        for event in step.events:
            if isinstance(event, Opened):
                self._opened = event if self.admit(event) else None
                events += self._add_item(event) if event.recipient else ()
            elif isinstance(event, Delta) and event.text and (opened := self._opened):
                events += () if self._item else self._add_item(opened)
                events.append(self._text_event(opened.part, "delta", delta=event.text))
            elif isinstance(event, Closed) and self._item:
                events += self._close_item(self._item, event.message)
        if step.ending:
            response = self._ended(step.ending)
            events.append(self._event(response["status"], response=response))
        return events

    def reply(self, steps: Sequence[Update]) -> Json:
        self._output = [self._finished(_new_item(each), each) for each in self.admitted(steps)]
        assert steps[-1].ending is not None
        return self._ended(steps[-1].ending)

    def _ended(self, ending: Finish) -> Json:
        is_cut, prompt = ending.reason is FinishReason.LENGTH, len(self.head.prompt)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": ending.cached or 0, "cache_write_tokens": 0},
            "output_tokens": ending.sampled,
            "output_tokens_details": {"reasoning_tokens": ending.reasoning},
            "total_tokens": prompt + ending.sampled,
        }
        details = {"reason": "max_output_tokens"} if is_cut else None
        response = self._response("incomplete" if is_cut else "completed")
        return response | {"incomplete_details": details, "usage": usage, REPORT: ending.report}

    @staticmethod
    def error(failure: Failure) -> Json:
        code = {"code": OVERFLOW} if failure.overflow else {}
        return {"error": ChatWriter.error(failure)["error"] | code}

    def fail(self, failure: Failure) -> list[Json]:
        code = {429: "rate_limit_exceeded", 400: "invalid_prompt"}.get(
            failure.status, "server_error"
        )
        error = {"code": OVERFLOW if failure.overflow else code, "message": failure.message}
        response = self._response("failed") | {"error": error}
        return [*self._begin(), self._event("failed", response=response)]

    def _begin(self) -> list[Json]:
        kinds, self._has_begun = () if self._has_begun else ("created", "in_progress"), True
        return [self._event(kind, response=self._response("in_progress")) for kind in kinds]

    def _add_item(self, opened: Opened) -> Iterator[Json]:
        self._item = _new_item(opened) | {"status": "in_progress"}
        added = call_item(self._item, self.head.conversation.aliases)
        self._is_custom = added["type"] == "custom_tool_call"
        yield self._event("output_item.added", output_index=len(self._output), item=added)
        if not opened.recipient:
            yield self._part_event("added", opened.part, "")

    def _close_item(self, item: Json, message: Message) -> Iterator[Json]:
        part, text, item = message.part, message.text, self._finished(item, message)
        if part is Part.CALL:
            whole = (
                {"input": text} if self._is_custom else {"arguments": text, "name": item["name"]}
            )
            yield self._text_event(part, "done", **whole)
        else:
            yield self._text_event(part, "done", text=text)
            yield self._part_event("done", part, text)
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item = None

    def _finished(self, item: Json, message: Message) -> Json:
        item = item | {"status": "completed" if message.complete else "incomplete"}
        if message.part is Part.CALL:
            return call_item(item | {"arguments": message.text}, self.head.conversation.aliases)
        item["content"] = [_part(message.part, message.text)]
        if message.part is Part.CONTENT:
            item["phase"] = _PHASES[message.kind is Kind.ANSWER]
        elif wants_sealed(self.head.body):
            item["encrypted_content"] = seal(message.text)
        return item

    def _text_event(self, part: Part, stage: str, **fields: Any) -> Json:
        if part is Part.CALL:
            kind = "custom_tool_call_input" if self._is_custom else "function_call_arguments"
            return self._event(f"{kind}.{stage}", **self._place(), **fields)
        kind = "reasoning_text" if part is Part.REASONING else "output_text"
        fields |= {"logprobs": []} if part is Part.CONTENT else {}
        return self._event(f"{kind}.{stage}", **self._place(), content_index=0, **fields)

    def _part_event(self, stage: str, part: Part, text: str) -> Json:
        fields = {"content_index": 0, "part": _part(part, text)}
        return self._event(f"content_part.{stage}", **self._place(), **fields)

    def _place(self) -> Json:
        return {"item_id": member(self._item, "id"), "output_index": len(self._output)}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        offer = self.head.conversation._replace(messages=(), response_format=None)
        asked = write_request(Request(offer, {}))
        if offer.aliases:  # The client does not know its tools as these functions.
            given = self.head.body
            tools = list(map(echoed_tool, given["tools"]))
            asked |= given_fields({"tools": tools, "tool_choice": given.get("tool_choice")})
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self.head.model,
            "status": status,
            "error": None,
            "output": list(self._output),
            "instructions": asked.get("instructions"),
            "tools": asked.get("tools", []),
            "tool_choice": asked.get("tool_choice", "auto"),
            "parallel_tool_calls": self.head.parallel_tool_calls,
        }


def _new_item(opened: Opened | Message) -> Json:
    if opened.recipient:
        call = {"name": opened.recipient.removeprefix(FUNCTION_PREFIX), "arguments": ""}
        return {"type": "function_call", "id": new_id("fc_"), "call_id": new_id("call_"), **call}
    if opened.part is Part.REASONING:
        return {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
    item: Json = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
    return item | {"phase": _PHASES[opened.channel is Channel.FINAL]}


def _thought(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}


def _part(part: Part, text: str) -> Json:
    shown = {"type": "output_text", "text": text, "annotations": []}
    return _thought(text) if part is Part.REASONING else shown
