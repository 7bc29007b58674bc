"""A client's messages, put back into the Harmony messages that they once were."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, groupby
from typing import Any

from harmony_guard import cancellation
from harmony_guard.parsing import parse
from harmony_guard.prompting.fixes import Fixes
from harmony_guard.protocol.conversation import PastMessage, Role
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.faults import FaultKind
from harmony_guard.protocol.forms import FUNCTION_PREFIX, Channel
from harmony_guard.protocol.prompt_faults import PromptFault
from harmony_guard.protocol.vocabulary import escape_surrogates

_RAW_TURN = re.compile(
    r"\s{0,8}(<\|start\|>)?(assistant)?( ?to=[^\s<]{1,256} ?)?<\|channel\|>"
    r"(analysis|commentary|final)[^\n]{0,320}?<\|message\|>(?![ ,](?!\{))"
)
"""A body does not begin with a space or a comma, as does a sentence that quotes a header."""
_NOT_ONE_TURN = {
    FaultKind.FOREIGN_MESSAGE,
    FaultKind.TRAILING_OUTPUT,
    FaultKind.UNCLEAR_RECIPIENT,
    FaultKind.STRAY_TEXT,
    FaultKind.STRAY_TOKEN,
}
"""With one of these, the parser would leave some of the text out."""
_LONGEST_TURN = 1 << 20
"""In characters. gpt-oss has no room to write as many."""
_UNKNOWN_TOOL = FUNCTION_PREFIX + "unknown"
_THINK, _END_THINK = re.compile(r"\s{0,8}<think>"), "</think>"
_EFFORT_LINE = re.compile(r"\s*Reasoning: *(low|medium|high)\.? *(?:[\r\n]\s*|\Z)", re.I | re.A)
"""How gpt-oss's model card says to set the effort: at the start of the system text."""
_LOST_REPLY = "The assistant's reply at this point cannot be shown."


class History:
    """An API's reader adds the messages in order, and then calls `finish`. Raises SpecError.

    `earlier_calls` has the names, by id, of calls that the host has stored.
    """

    def __init__(
        self,
        fixes: Fixes,
        builtins: Sequence[str] = (),
        earlier_calls: Mapping[str, str] | None = None,
    ) -> None:
        self.fixes, self._builtins = fixes, builtins
        self._messages: list[PastMessage] = []
        self._unsure: list[int] = []
        """The answers since the last message of another role. A call makes them preambles."""
        self._tools: dict[str | None, str] = {
            key: FUNCTION_PREFIX + name for key, name in (earlier_calls or {}).items()
        }
        """The address of each call so far, by its id. None stands for the latest."""
        self._numbers = count()
        self._ranks: dict[str | None, int] = dict(zip(self._tools, self._numbers, strict=False))
        """The order of those calls."""
        self._answered: dict[int, int] = {}
        """The rank of each result's call, by the result's place."""
        self._lost_at: int | None = None
        self._tagged: PastMessage | None = None
        """The latest reasoning that came in `<think>` tags."""
        self.effort: str | None = None
        """What a system text has asked for."""
        self._faults_of_reasoning: list[tuple[int, PromptFault]] = []
        """They count only if no answer follows, since that drops the reasoning anyway."""

    def parts(self, content: Any, joint: str = "") -> tuple[str, ...]:
        """The text of a `content`. `joint` is what stock vLLM puts between its parts."""
        cancellation.check()
        if isinstance(content, str | None):
            return (self._encodable(content or ""),)
        if not isinstance(content, list | tuple):
            raise SpecError(f"content must be text or a list of parts, not {reprlib.repr(content)}")
        parts: list[str] = []
        for text in filter(None, map(self._part, content)):
            if parts and joint:
                parts[-1] += joint
            elif parts and not (parts[-1][-1].isspace() or text[0].isspace()):
                parts[-1] += "\n" * self.fixes.apply(PromptFault.GARBLED_TEXT)
            parts.append(self._encodable(text))
        return tuple(parts) or ("",)

    def text(self, content: Any, joint: str = "") -> str:
        return "".join(self.parts(content, joint))

    def without_effort(self, text: str) -> str:
        """A system text, less the line that sets `effort`."""
        line = _EFFORT_LINE.match(text)
        if not (line and self.fixes.apply(PromptFault.IGNORED_EFFORT)):
            return text
        self.effort = line[1].lower()
        return text[line.end() :]

    def instruct(self, text: str) -> None:
        if text and not self._messages and not (text := self.without_effort(text)):
            return
        self._add_input(PastMessage(Role.DEVELOPER, (text,)))

    def lose(self) -> None:
        """Something of the assistant's stood here. If it ended a turn, the model is told so."""
        self._lost_at = len(self._messages)

    def user(self, content: Any) -> None:
        if self._lost_at == len(self._messages) and not self.ends_in_answer():
            self.instruct(_LOST_REPLY)  # Or it would answer the last question again.
        self._add_input(PastMessage(Role.USER, self.parts(content)))

    def result(self, text: str, call_id: Any, name: Any = None, is_misnamed: bool = False) -> None:
        """`name` counts if the id is unknown. `is_misnamed`: stock finds another call by the id."""
        tool = self._tools.get(call_id) if isinstance(call_id, str) else None
        if tool is None or is_misnamed:
            if self.fixes.apply(PromptFault.BROKEN_MESSAGE):
                tool = (
                    tool or (name and self._address(name)) or self._tools.get(None, _UNKNOWN_TOOL)
                )
            else:
                tool = FUNCTION_PREFIX + (name if is_misnamed else "")
        self._mark_preambles()  # Some clients put the text of a turn after its calls.
        if self.knows_call(call_id):
            self._answered[len(self._messages)] = self._ranks[call_id]
        self._add_input(PastMessage(Role.TOOL, (text,), Channel.COMMENTARY, tool, call_id))

    def knows_call(self, call_id: Any) -> bool:
        return isinstance(call_id, str) and call_id in self._tools

    def thought(self, text: Any) -> PastMessage:
        return PastMessage(Role.ASSISTANT, (self.text(text),), Channel.ANALYSIS)

    def said(self, content: Any, channel: Channel = Channel.FINAL) -> PastMessage:
        return PastMessage(Role.ASSISTANT, self.parts(content), channel)

    def call(self, name: Any, arguments: Any, call_id: Any, is_json: bool = True) -> PastMessage:
        if not isinstance(arguments, str) or not isinstance(call_id, str | None):
            raise SpecError("the arguments and the id of a past call must be strings")
        if not is_json:  # Stock has no call of a custom tool.
            self.fixes.apply(PromptFault.GARBLED_TEXT, stock_refuses=True)
        tool, arguments = self._address(name), self._encodable(arguments)
        return PastMessage(Role.ASSISTANT, (arguments,), Channel.COMMENTARY, tool, call_id, is_json)

    def add(self, message: PastMessage, may_be_preamble: bool = True) -> None:
        """A `thought`, something `said` or a `call`."""
        if message.tool:
            self._add_call(message)
            return
        if message.channel is not Channel.ANALYSIS and (rest := self._after_think_tags(message)):
            if not rest.text:
                return
            message = rest
        if message.channel is not Channel.ANALYSIS and (turn := self._raw_turn(message.text)):
            for each in turn:
                if each.tool:
                    self._add_call(each)
                else:  # Its place says more about an answer than its header does.
                    is_answer = each.channel is Channel.FINAL
                    channel = message.channel if is_answer else each.channel
                    self._add_text(each._replace(channel=channel), may_be_preamble)
        elif message.text or not self.fixes.apply(PromptFault.BROKEN_MESSAGE):
            self._add_text(message, may_be_preamble)

    def add_turn(self, written: Iterable[PastMessage]) -> None:
        """What chat holds in one message. Stock keeps one piece of reasoning, and one of text."""
        written = [each for each in written if each.tool or each.text]
        calls = [each for each in written if each.tool]
        ours: list[PastMessage] = []
        for channel, group in groupby((m for m in written if not m.tool), lambda m: m.channel):
            if channel is Channel.ANALYSIS:
                ours += group
            else:
                ours.append(self.said([part for each in group for part in each.parts]))
        thoughts = [each for each in ours if each.channel is Channel.ANALYSIS]
        texts = [each for each in ours if each.channel is Channel.FINAL]
        stock = [self.thought("".join(each.text for each in thoughts))] if thoughts else []
        if texts:
            text = texts[0]._replace(parts=tuple(part for each in texts for part in each.parts))
            stock.insert(0 if calls else 1, text)
        if ours != stock:
            kind = PromptFault.MISPLACED_PREAMBLE if texts else PromptFault.GARBLED_TEXT
            if len(texts) > 1:
                self.fixes.apply(kind)
            else:
                self._faults_of_reasoning.append((len(self._messages), kind))
        chosen = ours if self.fixes.is_on else stock
        answer = None if calls else next((m for m in reversed(chosen) if m not in thoughts), None)
        for message in chosen:
            if message.channel is Channel.FINAL and message is not answer:
                message = self.said(message.text, Channel.COMMENTARY)
            self.add(message)
        for call in calls:
            self.add(call)

    def ends_in_answer(self) -> bool:
        return bool(self._messages) and self._messages[-1].channel is Channel.FINAL

    def finish(self) -> list[PastMessage]:
        messages = self._messages
        self._order_results()
        answers = (at for at, each in enumerate(messages) if each.channel is Channel.FINAL)
        answered = max(answers, default=-1)
        for at, kind in self._faults_of_reasoning:
            if at > answered:
                self.fixes.apply(kind)
        loop = [each for each in messages[answered + 1 :] if each.role is Role.ASSISTANT]
        if any(m.tool for m in loop) and not any(m.channel is Channel.ANALYSIS for m in loop):
            self.fixes.cannot(PromptFault.MISSING_REASONING)
        return messages

    def _order_results(self) -> None:
        """Between two turns, the model can match results to calls only by their order."""
        messages, ranks = self._messages, self._answered
        places = range(len(messages))
        for _, group in groupby(places, lambda at: messages[at].role is Role.ASSISTANT):
            sent = [at for at in group if at in ranks]
            right = sorted(sent, key=ranks.__getitem__)
            has_own_ids = len({ranks[at] for at in sent}) == len(sent)
            if right != sent and has_own_ids and self.fixes.apply(PromptFault.SWAPPED_RESULTS):
                for at, result in zip(sent, [messages[at] for at in right], strict=True):
                    messages[at] = result

    def _encodable(self, text: str) -> str:
        if (escaped := escape_surrogates(text)) != text:
            self.fixes.apply(PromptFault.GARBLED_TEXT, stock_refuses=True)
        return escaped

    def _after_think_tags(self, message: PastMessage) -> PastMessage | None:
        """Adds the reasoning that a client has put at the start of an answer, if it has."""
        text, thoughts, at = message.text, [], 0
        while (start := _THINK.match(text, at)) and (end := text.find(_END_THINK, at)) > 0:
            thoughts.append(text[start.end() : end].strip())
            at = end + len(_END_THINK)
        last = self._messages[-1] if self._messages else message
        known = last.text if last.channel is Channel.ANALYSIS and last is not self._tagged else ""
        if not thoughts or (known and unspaced(known) != unspaced("".join(thoughts))):
            return None  # Beside other reasoning, the tags are what the model said.
        if not self.fixes.apply(PromptFault.MARKERS_IN_HISTORY):
            return None
        for thought in () if known else filter(None, thoughts):
            self._tagged = self.thought(thought)
            self._messages.append(self._tagged)
        return message._replace(parts=(text[at:].lstrip(),))

    def _part(self, part: Any) -> str:
        match part:
            case str(text) | {"text": str(text)}:
                return text
            case (
                {"refusal": str(text)}
                | {"source": {"type": "text", "data": str(text)}}
                | {"resource": {"text": str(text)}}
            ):
                pass
            case {"content": list(inner)} | {"source": {"content": str(inner) | list(inner)}}:
                labels = (part.get(key) for key in ("title", "source"))
                lines = [*(each for each in labels if type(each) is str), self.text(inner, "\n")]
                text = "\n".join(lines)
            case {"type": "tool_reference", "tool_name": str(name)}:
                text = f"The tool {name} is available."
            case {"type": str(kind)} if "text" not in kind:
                what = "An image" if "image" in kind else "An attachment"
                text = f"[{what} that cannot be shown]"
            case _:
                raise SpecError(f"a message has a part with no text: {reprlib.repr(part)}")
        return str(text) if self.fixes.apply(PromptFault.GARBLED_TEXT) else ""

    def _address(self, name: Any) -> str:
        if not isinstance(name, str):
            raise SpecError("a past call needs the 'name' of its tool")
        if "<|" in name[1:] and self.fixes.apply(PromptFault.MARKERS_IN_HISTORY):
            name = name[: name.index("<|", 1)].rstrip()
        if not name and self.fixes.apply(PromptFault.BROKEN_MESSAGE):
            return _UNKNOWN_TOOL
        is_builtin = name in self._builtins or name.partition(".")[0] in self._builtins
        return str(name if is_builtin else FUNCTION_PREFIX + name)

    def _add_input(self, message: PastMessage) -> None:
        self._unsure.clear()
        self._messages.append(message)

    def _add_text(self, message: PastMessage, may_be_preamble: bool) -> None:
        if message.channel is Channel.FINAL and may_be_preamble:
            self._unsure.append(len(self._messages))
        self._messages.append(message)

    def _mark_preambles(self) -> None:
        if self._unsure and self.fixes.apply(PromptFault.MISPLACED_PREAMBLE):
            for at in self._unsure:
                self._messages[at] = self._messages[at]._replace(channel=Channel.COMMENTARY)
        self._unsure.clear()

    def _add_call(self, call: PastMessage) -> None:
        assert call.tool is not None
        self._mark_preambles()
        last = self._messages[-1] if self._messages else call
        is_same = last.tool == call.tool and unspaced(last.text) == unspaced(call.text)
        if call.call_id and last.call_id == "" and is_same:
            self._messages.pop()  # The raw turn before it held the same call.
        self._tools[call.call_id] = self._tools[None] = call.tool
        self._ranks[call.call_id] = next(self._numbers)
        self._messages.append(call)

    def _raw_turn(self, text: str) -> list[PastMessage]:
        """The assistant's messages, if `text` is one turn and does not merely quote markers."""
        if len(text) > _LONGEST_TURN or not (start := _RAW_TURN.match(text)):
            return []
        after_opening = max(start.end(1), start.end(2), len(text) - len(text.lstrip()))
        turn = parse(re.sub("^to=", " to=", text[after_opening:]), finish_reason="stop")
        if not turn.messages or any(fault.kind in _NOT_ONE_TURN for fault in turn.faults):
            return []
        if not self.fixes.apply(PromptFault.MARKERS_IN_HISTORY):
            return []
        return [
            PastMessage(Role.ASSISTANT, (m.text,), Channel.COMMENTARY, m.recipient, "")
            if m.recipient
            else PastMessage(Role.ASSISTANT, (m.text,), m.channel)
            for m in turn.messages
        ]


def unspaced(text: str) -> str:
    return "".join(text.split())
