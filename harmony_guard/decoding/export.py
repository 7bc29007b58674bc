"""The whole turn as one grammar, for other engines: as EBNF, or as a structural tag.

An export has no budget, and promises a little less than the guard. grammars/README.md has what.
"""

import json
import re
from typing import Any, NamedTuple

import xgrammar as xgr

from harmony_guard.constraints import export_schema
from harmony_guard.constraints.limits import MAX_WHITESPACE
from harmony_guard.decoding import ebnf
from harmony_guard.decoding.bodies import validate
from harmony_guard.protocol import forms
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from harmony_guard.protocol.forms import Kind
from harmony_guard.protocol.spec import Recipients, TurnSpec
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, TOKENIZER_SIZE, Marker

_TEXT = f"ExcludeToken({', '.join(map(str, range(FIRST_SPECIAL, TOKENIZER_SIZE)))})"
_ANY_OBJECT = {"type": "object"}


class _Message(NamedTuple):
    """Messages of one kind that take the same body."""

    name: str
    kind: Kind
    schema: dict[str, Any] | None = None
    """None for free text."""
    recipients: Recipients = Recipients()

    @property
    def forms(self) -> list[forms.Form]:
        return [form for form in forms.FORMS if form.kind is self.kind]


_ASIDE = _Message("aside", Kind.ASIDE)


class Export:
    def __init__(self, spec: TurnSpec) -> None:
        validate(spec)
        self.unenforced: list[str] = []
        """The tools, or the response format, whose constraint xgrammar cannot hold soundly."""
        self._endings = [*self._answer(spec), *self._calls(spec)]

    def ebnf(self) -> str:
        messages = [_ASIDE, *self._endings]
        endings = ebnf.choice(message.name for message in self._endings)
        sections = {
            "One assistant turn, after a prompt that ends in <|start|>assistant.": (
                f"root ::= (aside {ebnf.sequence(forms.OPENING)}){{0,{forms.MAX_ASIDES}}}"
                f" ({endings})"
            ),
            "A message is a header, a body and a closer.": "\n".join(map(_ebnf_rules, messages)),
            "The choices in a header.": ebnf.slot_rules(),
            "Markers are token ids. The same characters in ordinary tokens are only text.": (
                ebnf.MARKER_RULES
            ),
            "Text is any ordinary token.": f"TEXT ::= {_TEXT}",
            "Any JSON object. Whitespace is bounded, so that it cannot loop.": ebnf.JSON_RULES,
        }
        for message in messages:
            if message.schema not in (None, _ANY_OBJECT):
                sections[f"The schema of {message.name}."] = _schema_rules(message)
        return "\n".join(f"# {comment}\n{rules}\n" for comment, rules in sections.items())

    def structural_tag(self) -> str:
        message = _sequence([_tag_message(_ASIDE), _tag_text(forms.OPENING)])
        earlier = {"type": "repeat", "min": 0, "max": forms.MAX_ASIDES, "content": message}
        turn = _sequence([earlier, _either([_tag_message(m) for m in self._endings])])
        return _layout({"type": "structural_tag", "format": turn}) + "\n"

    def _answer(self, spec: TurnSpec) -> list[_Message]:
        if not spec.may_answer:
            return []
        constraint = spec.answer_constraint
        schema = self._schema(constraint, "response_format") if constraint else None
        return [_Message("answer", Kind.ANSWER, schema)]

    def _calls(self, spec: TurnSpec) -> list[_Message]:
        calls: list[_Message] = []
        loose = []
        for index, name in enumerate(spec.may_call.names):
            function, alone = spec.function_at(name), Recipients((name,))
            if name == forms.PYTHON:
                calls.append(_Message("python_call", Kind.CALL, None, alone))
            elif function and function.takes_text:
                calls.append(_Message(f"text_call_{index}", Kind.CALL, None, alone))
                self.unenforced += [f"tool {function.name!r}"] if function.constraint else []
            elif (
                function
                and function.constraint
                and (schema := self._schema(function.constraint, f"tool {function.name!r}"))
            ):
                calls.append(_Message(f"strict_call_{index}", Kind.CALL, schema, alone))
            else:
                loose.append(name)
        if recipients := Recipients(tuple(loose), spec.may_call.namespaces):
            calls.insert(0, _Message("json_call", Kind.CALL, _ANY_OBJECT, recipients))
        return calls

    def _schema(self, constraint: Constraint, owner: str) -> dict[str, Any] | None:
        if constraint.kind is ConstraintKind.JSON_OBJECT:
            return _ANY_OBJECT
        schema = export_schema(constraint)
        if schema is None:
            self.unenforced.append(owner)
        return schema


def _text_count(message: _Message) -> str:
    return "+" if message.kind is Kind.ANSWER else "*"


def _ebnf_rules(message: _Message) -> str:
    name, closer = message.name, forms.CLOSERS[message.kind].name
    if message.schema is None:
        body = "TEXT" + _text_count(message)
    else:
        body = "json_body" if message.schema == _ANY_OBJECT else f"ws {name}_root ws"
    header = ebnf.choice(ebnf.slots(form, f"{name}_to") for form in message.forms)
    if not message.recipients:
        return f"{name} ::= {header} MESSAGE {body} {closer}"
    return (
        f"{name} ::= {name}_header MESSAGE {body} {closer}\n"
        f"{name}_header ::= {header}\n"
        f"{name}_to ::= {ebnf.recipient_choice(message.recipients)}"
    )


def _schema_rules(message: _Message) -> str:
    """xgrammar's rules for a schema, renamed so that several schemas fit in one grammar."""
    grammar = xgr.Grammar.from_json_schema(
        json.dumps(message.schema), max_whitespace_cnt=MAX_WHITESPACE
    )
    rules = str(grammar).strip()
    names = set(re.findall(r"^([\w.-]+)[^\n]*? ::=", rules, re.MULTILINE))
    return re.sub(
        r'"(?:[^"\\]|\\.)*"|\[(?:[^\]\\]|\\.)*\]|[\w.-]+',
        lambda word: f"{message.name}_{word[0]}" if word[0] in names else word[0],
        rules,
    )


def _tag_message(message: _Message) -> dict[str, Any]:
    names, namespaces, *_ = message.recipients
    members = [
        _sequence([_tag_text(name + "."), _regex(forms.MEMBER_CHARACTERS + "+")])
        for name in namespaces
    ]

    def slot(slot: str | forms.Slot) -> dict[str, Any]:
        if isinstance(slot, str):
            return _tag_text(slot)
        if slot is forms.RECIPIENT:
            return _either([*map(_tag_text, names), *members])
        options = _either([_tag_text(option) for option in slot.options if option])
        return {"type": "optional", "content": options} if "" in slot.options else options

    header = _either([_sequence([*map(slot, form.slots)]) for form in message.forms])
    closer = forms.CLOSERS[message.kind]
    return _sequence([header, _token(Marker.MESSAGE), *_tag_body(message), _token(closer)])


def _tag_body(message: _Message) -> list[dict[str, Any]]:
    if message.schema is None:
        # Not the tag's own `exclude_token`, whose list xgrammar 0.2.9 drops inside a repeat.
        return [{"type": "grammar", "grammar": f"root ::= {_TEXT}{_text_count(message)}"}]
    whitespace = _regex(rf"[ \t\n\r]{{0,{MAX_WHITESPACE}}}")
    value = {
        "type": "json_schema",
        "json_schema": message.schema,
        "max_whitespace_cnt": MAX_WHITESPACE,
        # On a stock vocabulary a special token is also its spelling, which a string would take.
        "excludes": ["<|"],
    }
    return [whitespace, value, whitespace]


def _tag_text(text: str) -> dict[str, Any]:
    return _sequence(
        [
            _token(piece) if isinstance(piece, Marker) else {"type": "const_string", "value": piece}
            for piece in forms.split_markers(text)
        ]
    )


def _token(marker: Marker) -> dict[str, Any]:
    return {"type": "token", "token": marker.value}


def _regex(pattern: str) -> dict[str, Any]:
    return {"type": "regex", "pattern": pattern}


def _sequence(elements: list[dict[str, Any]]) -> dict[str, Any]:
    flat = [part for e in elements for part in (e["elements"] if e["type"] == "sequence" else [e])]
    return flat[0] if len(flat) == 1 else {"type": "sequence", "elements": flat}


def _either(elements: list[dict[str, Any]]) -> dict[str, Any]:
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": elements}


def _layout(value: Any, indent: str = "") -> str:
    """JSON with each small value on one line, which reads better than `indent=2`."""
    line = json.dumps(value, ensure_ascii=False)
    if len(line) <= 130 or not isinstance(value, dict | list):
        return line
    inner = indent + "  "
    if isinstance(value, list):
        items, brackets = [_layout(item, inner) for item in value], "[]"
    else:
        items, brackets = [f"{json.dumps(k)}: {_layout(v, inner)}" for k, v in value.items()], "{}"
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{brackets[1]}"
