"""Well-formed turns for the corpus, in the header forms that gpt-oss uses.

Some hold tokens that a mask might force on the model. Those are left out of the loss, so that
it learns how to go on from them without learning to write them.
"""

import json
import re
import string

from harmony_guard.protocol.forms import FUNCTIONS
from harmony_guard.standin.dice import UNKNOWN, Dice, encode
from harmony_guard.standin.topics import FUNCTION_QUESTIONS, PLAIN_QUESTIONS, TOOLS, Question

OPENING = "<|start|>assistant"
FUNCTION_TOOLS = {tool["function"]["name"]: tool["function"] for tool in TOOLS}

# The weights for built-ins follow recorded turns; those for functions are estimates.
_FUNCTION_HEADERS = {
    "<|channel|>commentary to={} <|constrain|>json": 80,
    "<|channel|>commentary to={} json": 6,
    "<|channel|>commentary to={}<|constrain|>json": 3,
    "<|channel|>commentary to={}": 3,
    "<|channel|>analysis to={} code": 4,
    " to={}<|channel|>commentary json": 4,
}
_BUILTIN_HEADERS = {"<|channel|>analysis to={} code": 98, " to={}<|channel|>analysis code": 2}
_JSON_HEADERS = {"<|channel|>final": 50, "<|channel|>final <|constrain|>json": 50}

_PREAMBLE = "One moment while I check."
_VALUES = ("red", "blue", "small", "done")
_PIECES = re.compile(r"\w+|.")


def address(question: Question) -> str:
    return f"{FUNCTIONS}.{question.tool}" if question.tool in FUNCTION_TOOLS else str(question.tool)


class TaughtTurn:
    """A turn that is written one message at a time."""

    def __init__(self, dice: Dice) -> None:
        self._dice = dice
        self.tokens: list[int] = []
        self.taught: list[bool] = []

    def think(self, thought: str) -> None:
        if self._dice.chance(0.95):
            self._teach("<|channel|>analysis<|message|>")
            self._say(thought)
            self._teach(f"<|end|>{OPENING}")

    def answer(self, answer: str) -> None:
        if self._dice.chance(0.12):  # as under `tool_choice="required"`
            self.forced_call()
            return
        is_json = answer.startswith("{")
        self._teach(self._dice.weighted(_JSON_HEADERS) if is_json else "<|channel|>final")
        self._teach("<|message|>")
        if self._dice.chance(0.15):  # as under a response format
            self._forced_object()
        elif is_json:
            self._teach(answer)
        else:
            self._say(answer)
        self._teach("<|return|>")

    def call(self, question: Question) -> None:
        is_function = question.tool in FUNCTION_TOOLS
        if is_function and self._dice.chance(0.1):
            self._teach(f"<|channel|>commentary<|message|>{_PREAMBLE}<|end|>{OPENING}")
        header = self._dice.weighted(_FUNCTION_HEADERS if is_function else _BUILTIN_HEADERS)
        body = question.arguments
        if not isinstance(body, str):
            body = json.dumps(body, separators=(",", ":"))
        self._teach(f"{header.format(address(question))}<|message|>{body}<|call|>")

    def forced_call(self) -> None:
        self._teach("<|channel|>")
        self._add(encode("commentary")[:1], taught=self._dice.chance(0.02))
        self._add(encode("commentary to=functions")[1:], taught=True)
        self._add(encode(".") + self._dice.name(), taught=False)
        self._teach(" <|constrain|>json<|message|>")
        self._forced_object()
        self._teach("<|call|>")

    def _forced_object(self) -> None:
        """A JSON object with random keys, in the tokens that a schema's mask leaves open."""
        self._add(encode('{"'), taught=False)
        for remaining in reversed(range(self._dice.choice((1, 1, 2, 3)))):
            self._add(self._dice.name(), taught=False)
            closer = ',"' if remaining else "}"
            word, digit = self._dice.choice(_VALUES), self._dice.choice(string.digits)
            value = self._dice.choices(
                (f'"{word}"', digit, "true", "null", f'["{word}"]', f"[{digit}]", "{}"),
                (10, 4, 2, 1, 4, 1, 1),
            )[0]
            text = f'":{value}{closer}'
            if word in value and self._dice.chance(0.5):
                opening, text = text.split(word)
                self._teach(opening)
                self._add(self._stray_string(), taught=False)
            for piece in _PIECES.findall(text) if self._dice.chance(0.2) else [text]:
                self._teach(piece)

    def _stray_string(self) -> list[int]:
        """What lands in a JSON string when the mask will not let the model end its message."""
        question = self._dice.choice(self._dice.choice((FUNCTION_QUESTIONS, PLAIN_QUESTIONS)))
        sentence = encode(self._dice.choice((question.answer, question.thought)))
        brackets = encode(self._dice.choice(("}", "}}", "]", ":", ",")))
        return self._dice.choice((self._dice.name(), sentence, sentence[-3:], brackets))

    def _say(self, text: str) -> None:
        """A sentence, which now and then strays as it does at a high temperature."""
        words = encode(text)
        if self._dice.chance(0.15):
            place = self._dice.randrange(len(words))
            self._add(words[:place], taught=True)
            self._add(self._dice.words(3), taught=False)
            words = words[self._dice.randrange(place, len(words)) :]
        self._add(words, taught=True)

    def _teach(self, text: str) -> None:
        self._add(encode(text), taught=True)

    def _add(self, tokens: list[int], *, taught: bool) -> None:
        self.tokens += tokens
        self.taught += [taught and token != UNKNOWN for token in tokens]
