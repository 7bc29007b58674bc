"""What `check` prints, for people or for scripts. Each turn is printed as soon as it is read."""

import json
import sys
from abc import ABC, abstractmethod
from collections import Counter
from typing import NamedTuple

from rich.cells import cell_len

from harmony_guard.files import display_name, printable
from harmony_guard.parsing import Turn
from harmony_guard.parsing.tokens import spell
from harmony_guard.protocol.faults import Fault, FaultKind

_MAX_FAULTS_SHOWN = 10
_CONTEXT = 40
"""Characters shown on each side of a fault, and at each end of a long text."""


class Checked(NamedTuple):
    path: str
    line: int
    prompt_tokens: int
    tokens: list[int]
    turn: Turn


class Totals(ABC):
    """Keeps the totals."""

    def __init__(self) -> None:
        self.turns = self.faulty = self.unreadable = 0
        self.faults: Counter[FaultKind] = Counter()

    def add(self, checked: Checked) -> None:
        self._show(checked)
        self.turns += 1
        self.faulty += bool(checked.turn.faults)
        self.faults.update(fault.kind for fault in checked.turn.faults)

    def add_error(self, message: str) -> None:
        self.unreadable += 1
        print(f"harmony-guard check: {message}", file=sys.stderr)

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _show(self, checked: Checked) -> None: ...


class TextReport(Totals):
    def close(self) -> None:
        if not self.turns:
            return
        unreadable = f", {self.unreadable} unreadable" if self.unreadable else ""
        turns = "1 turn" if self.turns == 1 else f"{self.turns} turns"
        print(f"{turns} checked, {self.faulty} with faults{unreadable}")
        for kind, count in self.faults.most_common():
            print(f"{count:>7}  {kind}")

    def _show(self, checked: Checked) -> None:
        faults = checked.turn.faults
        if not faults:
            return
        lines = [f"{display_name(checked.path)}:{checked.line}"]
        if checked.prompt_tokens:
            lines[0] += f" (after {checked.prompt_tokens} tokens of prompt)"
        for fault in faults[:_MAX_FAULTS_SHOWN]:
            lines += _describe(fault, checked.tokens)
        if len(faults) > _MAX_FAULTS_SHOWN:
            lines.append(f"  and {len(faults) - _MAX_FAULTS_SHOWN} more; --json lists them all")
        lines += ["  read as:", *_reading(checked.turn), ""]
        print("\n".join(lines))


class JsonReport(Totals):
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
        print(f'\n], "totals": {json.dumps(totals)}}}')

    def _show(self, checked: Checked) -> None:
        turn = checked.turn
        record = {
            "file": checked.path,
            "line": checked.line,
            "prompt_tokens": checked.prompt_tokens,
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
        print(",\n" if self.turns else "\n", json.dumps(record), sep="", end="")


def _describe(fault: Fault, tokens: list[int]) -> list[str]:
    before = printable(spell(tokens[max(fault.position - _CONTEXT, 0) : fault.position]))
    after = printable(spell(tokens[fault.position : fault.position + _CONTEXT]))
    before = before if len(before) <= _CONTEXT else "..." + before[-_CONTEXT:]
    after = after if len(after) <= 2 * _CONTEXT else after[: 2 * _CONTEXT] + "..."
    return [
        f"  {fault.kind} at token {fault.position}",
        f"    {before}{after}",
        f"    {' ' * cell_len(before)}^",
        f"    {printable(fault.explain())}",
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
