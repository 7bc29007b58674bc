"""The field cases that a server can be made to write, and what a reply must then hold."""

import json
from pathlib import Path

from harmony_guard import TurnSpec, parse
from harmony_guard.standin.topics import function_tool
from tests import judge
from tests.servers import script

_STOPS = (judge.RETURN, judge.CALL, judge.END_OF_TEXT)


class FieldCase:
    def __init__(self, fields):
        tokens = fields.get("token_ids") or script(fields["completion"])
        self.tokens = tokens[: next((i + 1 for i, t in enumerate(tokens) if t in _STOPS), None)]
        self.tools = [function_tool(name, "A tool.", "shelf") for name in fields["tools"]]
        self.id, self._private = fields["id"], fields["private"]

    def check(self, api, reply):
        turn = parse(self.tokens, TurnSpec(self.tools))
        assert reply.report["faults"] == list(dict.fromkeys(f.kind for f in turn.faults)), self.id
        assert (reply.reasoning, reply.content) == (turn.reasoning or "", turn.content or ""), (
            self.id
        )
        if api != "messages":  # It parses the arguments, and so can hold only valid ones.
            assert reply.calls == [(call.name, call.arguments) for call in turn.tool_calls], self.id
        assert not any(secret in reply.content for secret in self._private), self.id


_LINES = Path(__file__).with_suffix(".jsonl").read_text("utf-8").splitlines()
FIELD_CASES = [FieldCase(each) for each in map(json.loads, _LINES) if not each["builtin_tools"]]
