"""The format's tables as xgrammar's EBNF: the pieces that the guard compiles."""

import json
from collections.abc import Iterable

from harmony_guard.constraints.limits import MAX_WHITESPACE
from harmony_guard.protocol import forms
from harmony_guard.protocol.spec import Recipients
from harmony_guard.protocol.vocabulary import Marker

MARKER_RULES = "\n".join(f"{marker.name} ::= Token({marker.value})" for marker in Marker)

JSON_RULES = rf"""json_body ::= ws object ws
object ::= "{{" ws ("}}" | member ("," ws member)* "}}")
member ::= string ws ":" ws value ws
array ::= "[" ws ("]" | value ws ("," ws value ws)* "]")
value ::= object | array | string | number | "true" | "false" | "null"
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [+-]? [0-9]+)?
string ::= "\"" string_rest
string_rest ::= "\"" | [^"\\\x00-\x1f] string_rest | "\\" escape string_rest
escape ::= ["\\/bfnrt] | "u" [0-9a-fA-F] [0-9a-fA-F] [0-9a-fA-F] [0-9a-fA-F]
ws ::= [ \t\n\r]{{0,{MAX_WHITESPACE}}}"""


def header_grammar(may_answer: bool, recipients: Recipients) -> str:
    """Every header that the turn may write, from `<|start|>` to `<|message|>`."""
    allowed = forms.allowed_forms(may_answer, bool(recipients), recipients.takes_slips)
    headers = choice(map(slots, allowed))
    rules = [f"root ::= {sequence(forms.OPENING)} ({headers}) MESSAGE", slot_rules(), MARKER_RULES]
    if recipients:
        rules.append(f"{forms.RECIPIENT.name} ::= {recipient_choice(recipients)}")
    return "\n".join(rules)


def slot_rules() -> str:
    """A rule for each slot whose options are the same in every turn."""
    fixed = {slot for form in forms.FORMS for slot in form.slots if isinstance(slot, forms.Slot)}
    return "\n".join(
        f"{slot.name} ::= {choice(map(sequence, slot.options))}"
        for slot in sorted(fixed - {forms.RECIPIENT})
    )


def slots(form: forms.Form, recipient: str = forms.RECIPIENT.name) -> str:
    """A form as a sequence, with `recipient` in the recipient's place."""

    def part(slot: str | forms.Slot) -> str:
        if isinstance(slot, str):
            return sequence(slot)
        return recipient if slot is forms.RECIPIENT else slot.name

    return " ".join(map(part, form.slots))


def recipient_choice(recipients: Recipients) -> str:
    members = (
        f"{sequence(name + '.')} {forms.MEMBER_CHARACTERS}+" for name in recipients.namespaces
    )
    any_name = [f"{forms.NAME_CHARACTERS}+"] if recipients.is_open else []
    return choice([*map(sequence, recipients.names), *members, *any_name])


def sequence(text: str) -> str:
    """A header string: its markers by name, and its text in quotes."""
    pieces = forms.split_markers(text) or [""]
    return " ".join(
        piece.name if isinstance(piece, Marker) else json.dumps(piece, ensure_ascii=False)
        for piece in pieces
    )


def choice(options: Iterable[str]) -> str:
    return " | ".join(options)
