"""What `check` prints, for people or for scripts. Each turn is printed as soon as it is read."""

import json
import sys
from abc import ABC, abstractmethod
from collections import Counter

from rich.cells import cell_len

from harmony_guard.cli.saved_turn import Saved
from harmony_guard.files import display_name, printable
from harmony_guard.parsing import Turn
from harmony_guard.parsing.tokens import spell
from harmony_guard.protocol.faults import BUDGET, FaultKind

_MAX_FAULTS_SHOWN = 10
_CONTEXT = 40
"""Characters shown on each side of a fault, and at each end of a long text."""


class CheckReport(ABC):
    def __init__(self) -> None:
        self.turns = self.faulty = self.unreadable = 0
        self.faults: Counter[str] = Counter()
        self.interventions: Counter[str] = Counter()

    def add(self, path: str, saved: Saved, turn: Turn) -> None:
        self._show(path, saved, turn)
        self.turns += 1
        self.faulty += bool(turn.faults)
        self.faults.update(fault.kind for fault in turn.faults)
        self.interventions.update(kind for kind, _ in saved.interventions)

    def add_error(self, message: str) -> None:
        self.unreadable += 1
        print(f"harmony-guard check: {printable(message)}", file=sys.stderr)

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _show(self, path: str, saved: Saved, turn: Turn) -> None: ...


class TextReport(CheckReport):
    def close(self) -> None:
        if not self.turns:
            return
        unreadable = f", {self.unreadable} unreadable" if self.unreadable else ""
        turns = "1 turn" if self.turns == 1 else f"{self.turns} turns"
        print(f"{turns} checked, {self.faulty} with faults{unreadable}")
        for kind, count in self.faults.most_common():
            print(f"{count:>7}  {kind}")
        for kind, count in self.interventions.most_common():
            print(f"{count:>7}  intervention: {printable(kind)}")

    def _show(self, path: str, saved: Saved, turn: Turn) -> None:
        events: list[tuple[str, int, str]]
        events = [(fault.kind, fault.position, fault.explain()) for fault in turn.faults]
        events += [
            (f"intervention ({kind})", position, _explain_intervention(kind))
            for kind, position in saved.interventions
        ]
        if not events:
            return
        lines = [f"{display_name(path)}:{saved.line}"]
        if saved.prompt_tokens:
            lines[0] += f" (after {saved.prompt_tokens} tokens of prompt)"
        if saved.request_id is not None:
            lines[0] += f" (request {_brief(saved.request_id)})"
        for event in events[:_MAX_FAULTS_SHOWN]:
            lines += _describe(*event, saved.tokens)
        if len(events) > _MAX_FAULTS_SHOWN:
            lines.append(f"  and {len(events) - _MAX_FAULTS_SHOWN} more; --json lists them all")
        lines += ["  read as:", *_reading(turn), ""]
        print("\n".join(lines))


class JsonReport(CheckReport):
    def __init__(self) -> None:
        super().__init__()
        print('{"turns": [', end="")

    def close(self) -> None:
        totals = {
            "turns": self.turns,
            "with_faults": self.faulty,
            "unreadable": self.unreadable,
            "faults": dict(self.faults.most_common()),
        }
        if self.interventions:
            totals["interventions"] = dict(self.interventions.most_common())
        print(f'\n], "totals": {json.dumps(totals)}}}')

    def _show(self, path: str, saved: Saved, turn: Turn) -> None:
        record = {
            "file": path,
            "line": saved.line,
            "prompt_tokens": saved.prompt_tokens,
            "faults": [
                {
                    "kind": fault.kind,
                    "class": fault.kind.fault_class,
                    "position": fault.position,
                    "text": fault.text,
                    "explanation": fault.explain(),
                }
                for fault in turn.faults
            ],
            "reasoning": turn.reasoning,
            "content": turn.content,
            "tool_calls": [
                {"name": call.name, "arguments": call.arguments, "complete": call.complete}
                for call in turn.tool_calls
            ],
            "repaired": spell(turn.render()),
        }
        if saved.request_id is not None:
            record["request_id"] = saved.request_id
            record["interventions"] = [
                {"kind": kind, "position": position} for kind, position in saved.interventions
            ]
        print(",\n" if self.turns else "\n", json.dumps(record), sep="", end="")


def _explain_intervention(kind: str) -> str:
    if kind == BUDGET:
        return "The reasoning had used up its budget, so the guard closed or skipped it."
    if kind in list(FaultKind):
        return f"The guard stepped in here, and prevented this: {FaultKind(kind).problem}"
    return "The guard stepped in here."


def _describe(label: str, position: int, explanation: str, tokens: list[int]) -> list[str]:
    before = printable(spell(tokens[max(position - _CONTEXT, 0) : position]))
    after = printable(spell(tokens[position : position + _CONTEXT]))
    before = before if len(before) <= _CONTEXT else "..." + before[-_CONTEXT:]
    after = after if len(after) <= 2 * _CONTEXT else after[: 2 * _CONTEXT] + "..."
    return [
        f"  {printable(label)} at token {position}",
        f"    {before}{after}",
        f"    {' ' * cell_len(before)}^",
        f"    {printable(explanation)}",
    ]


def _reading(turn: Turn) -> list[str]:
    fields = [("reasoning", turn.reasoning), ("content", turn.content)]
    fields += [
        ("call" if call.complete else "cut call", f"{call.name} {call.arguments}")
        for call in turn.tool_calls[:_MAX_FAULTS_SHOWN]
    ]
    return [f"    {label:<11}{_brief(text)}" for label, text in fields if text] or ["    nothing"]


def _brief(text: str) -> str:
    return printable(
        text if len(text) < 3 * _CONTEXT else f"{text[:_CONTEXT]} ... {text[-_CONTEXT:]}"
    )
