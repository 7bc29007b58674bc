"""The conversations that the stand-in learns from. Every turn in them is well-formed.

Two kinds of noise make it steady on input that it has never seen. Prompts hold strange words
and tools. And some turns hold tokens that a mask might force on it, which are shown but not
taught, so that it learns how to go on from them without learning to write them.
"""

import json
import random
import re
import string
from functools import cache
from typing import NamedTuple

from openai_harmony import Message, Role, SystemContent

from harmony_guard.protocol.forms import FUNCTIONS, PYTHON
from harmony_guard.protocol.vocabulary import encode, encoding
from harmony_guard.standin import topics
from harmony_guard.standin.topics import Question

UNKNOWN = 199997
"""An ordinary token that stands for all those outside the corpus."""

_OPENING = "<|start|>assistant"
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

_STRANGE = Question("", "Sorry, I only know a few things.", "This is new to me, so keep it short.")
_NO_TOOL = "I have no way to check that from here."
_AFTER_RESULT = "Now we can answer."
_STRANGE_RESULT = "Done, and here is what came back."
_PREAMBLE = "One moment while I check."
_QUESTIONS = (
    (topics.FUNCTION_QUESTIONS, 50),
    (topics.BUILTIN_QUESTIONS, 8),
    (topics.PLAIN_QUESTIONS, 12),
    (topics.JSON_QUESTIONS, 6),
    ((_STRANGE,), 24),
)
_FUNCTIONS = {tool["function"]["name"]: tool["function"] for tool in topics.TOOLS}
_EVERYDAY_TEXT = (
    "Please can you tell me what a thing is, and how to do it for the user? I am here. "
    'It is in 1 of 20 or 3: {"a":"b","c":[4]} with "this" (that).\n'
)
_NAME_CHARACTERS = string.ascii_lowercase + string.digits + "___"
_VALUES = ("red", "blue", "small", "done")
_PIECES = re.compile(r"\w+|.")


class Example(NamedTuple):
    prompt: list[int]
    turn: list[int]
    taught: list[bool]
    """For each token of the turn, whether the model learns to write it."""


class _Turn:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.taught: list[bool] = []

    def teach(self, text: str) -> None:
        self.add(_encode(text), taught=True)

    def add(self, tokens: list[int], *, taught: bool) -> None:
        self.tokens += tokens
        self.taught += [taught and token != UNKNOWN for token in tokens]


class Corpus:
    """An endless, seeded supply of examples."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._words = _encode(_EVERYDAY_TEXT)

    def example(self) -> Example:
        pick = self._random
        kinds, weights = zip(*_QUESTIONS, strict=True)
        question = pick.choice(pick.choices(kinds, weights)[0])
        builtins = tuple(
            name
            for name in ("browser", PYTHON)
            if self._chance(0.7 if (question.tool or "").startswith(name) else 0.04)
        )
        functions = self._functions(question)
        offered = question.tool and question.tool.split(".")[0] in (*functions, *builtins)

        prompt = [*_system(builtins, bool(functions)), *self._developer(functions)]
        if self._chance(0.15):
            earlier = pick.choice(pick.choice(kinds))
            prompt += self._user(earlier)
            prompt += _encode(f"{_OPENING}<|channel|>final<|message|>{earlier.answer}<|end|>")
        prompt += self._user(question)

        turn = _Turn()
        if (offered or (functions and question is _STRANGE)) and self._chance(0.35):
            for _ in range(pick.choice((1, 1, 1, 2, 4, 8))):
                prompt += self._exchange(question)
            self._think(turn, _AFTER_RESULT)
            self._answer(turn, question.answer if offered else _STRANGE_RESULT)
        elif offered:
            self._think(turn, question.thought)
            self._call(turn, question)
        else:
            self._think(turn, _STRANGE.thought if question.tool else question.thought)
            self._answer(turn, _NO_TOOL if question.tool else question.answer)
        return Example(prompt + _encode(_OPENING), turn.tokens, turn.taught)

    def _functions(self, question: Question) -> list[str | None]:
        """The names of the functions on offer, with None for a strange one."""
        if self._chance(0.25 if question in topics.FUNCTION_QUESTIONS else 0.5):
            return []
        names: list[str | None] = [
            name for name in _FUNCTIONS if self._chance(0.95 if name == question.tool else 0.4)
        ]
        if not names or self._chance(0.15):
            return [None] * self._random.choice((1, 2, 8))
        names += [None] * self._random.choice((0, 0, 0, 1, 2, 3))
        self._random.shuffle(names)
        return names

    def _developer(self, functions: list[str | None]) -> list[int]:
        body = []
        if self._chance(0.3):
            body += _encode("# Instructions\n\n") + self._noise(40)
        if functions:
            body += _encode("# Tools\n\n## functions\n\nnamespace functions {\n\n")
            for name in functions:
                body += self._declaration(name)
            body += _encode("} // namespace functions")
        return _message("developer", body) if body else []

    def _declaration(self, name: str | None) -> list[int]:
        """A familiar function is known by its name, since people describe it in their own words."""
        tokens = []
        if name and self._chance(0.4):
            tokens += _encode(f"// {_FUNCTIONS[name]['description']}\n")
        elif self._chance(0.8):
            tokens += _encode("//") + self._noise(10) + _encode(self._random.choice(("\n", ".\n")))
        tokens += _encode(f"type {name}") if name else _encode("type") + self._name()
        tokens += _encode(" = (_: {\n")
        fields = [_encode(f) for f in _FUNCTIONS[name]["parameters"]["required"]] if name else []
        fields += [self._name() for _ in range(self._random.choice((0, 0, 1, 2)))]
        for field in fields:
            tokens += field + _encode(self._random.choice((": string,\n", "?: string,\n")))
        return tokens + _encode("}) => any;\n\n")

    def _user(self, question: Question) -> list[int]:
        if question is _STRANGE:
            return _message("user", self._noise(self._random.choice((3, 12, 30, 300))))
        words = _encode(question.text)
        if self._chance(0.3):
            words = [UNKNOWN if self._chance(0.1) else word for word in words]
            words = self._noise(6)[1:] + words + self._noise(6)[1:]
        return _message("user", words)

    def _exchange(self, question: Question) -> list[int]:
        """An earlier call and its result."""
        call = _Turn()
        if self._chance(0.4):
            self._think(call, question.thought)
        if question is _STRANGE:
            self._forced_call(call)
            author = _encode(FUNCTIONS) + self._name()
        else:
            self._call(call, question)
            author = _encode(_address(question))
        known = question.result and self._chance(0.5)
        body = _encode(question.result) if known else self._noise(self._random.choice((8, 60)))
        channel, recipient = "<|channel|>commentary", " to=assistant"
        header = self._random.choice((channel + recipient, recipient + channel, recipient))
        return [
            *_encode(_OPENING),
            *call.tokens,
            *_encode("<|start|>"),
            *author,
            *_encode(f"{header}<|message|>"),
            *body,
            *_encode("<|end|>"),
        ]

    def _think(self, turn: _Turn, thought: str) -> None:
        if self._chance(0.95):
            turn.teach("<|channel|>analysis<|message|>")
            self._say(turn, thought)
            turn.teach(f"<|end|>{_OPENING}")

    def _answer(self, turn: _Turn, answer: str) -> None:
        if self._chance(0.12):  # as under `tool_choice="required"`
            self._forced_call(turn)
            return
        is_json = answer.startswith("{")
        turn.teach(self._weighted(_JSON_HEADERS) if is_json else "<|channel|>final")
        turn.teach("<|message|>")
        if self._chance(0.12):  # as under a response format
            self._forced_object(turn)
        elif is_json:
            turn.teach(answer)
        else:
            self._say(turn, answer)
        turn.teach("<|return|>")

    def _call(self, turn: _Turn, question: Question) -> None:
        is_function = question.tool in _FUNCTIONS
        if is_function and self._chance(0.1):
            turn.teach(f"<|channel|>commentary<|message|>{_PREAMBLE}<|end|>{_OPENING}")
        header = self._weighted(_FUNCTION_HEADERS if is_function else _BUILTIN_HEADERS)
        body = question.arguments
        if not isinstance(body, str):
            body = json.dumps(body, separators=(",", ":"))
        turn.teach(f"{header.format(_address(question))}<|message|>{body}<|call|>")

    def _forced_call(self, turn: _Turn) -> None:
        turn.teach("<|channel|>")
        turn.add(_encode("commentary")[:1], taught=self._chance(0.02))
        turn.add(_encode("commentary to=functions")[1:], taught=True)
        turn.add(_encode(".") + self._name(), taught=False)
        turn.teach(" <|constrain|>json<|message|>")
        self._forced_object(turn)
        turn.teach("<|call|>")

    def _forced_object(self, turn: _Turn) -> None:
        """A JSON object with strange keys, in the tokens that a schema's mask leaves open."""
        pick = self._random
        turn.add(_encode('{"'), taught=False)
        for remaining in reversed(range(pick.choice((1, 1, 2, 3)))):
            turn.add(self._name(), taught=False)
            closer = ',"' if remaining else "}"
            word, digit = pick.choice(_VALUES), pick.choice(string.digits)
            value = pick.choices(
                (f'"{word}"', digit, "true", "null", f'["{word}"]', f"[{digit}]", "{}"),
                (10, 4, 2, 1, 2, 1, 1),
            )[0]
            text = f'":{value}{closer}'
            if value.startswith('"') and self._chance(0.3):
                turn.teach('":"')
                turn.add(self._name(), taught=False)
                text = f'"{closer}'
            for piece in _PIECES.findall(text) if self._chance(0.2) else [text]:
                turn.teach(piece)

    def _say(self, turn: _Turn, text: str) -> None:
        """A sentence, which now and then strays as it does at a high temperature."""
        words = _encode(text)
        if self._chance(0.15):
            place = self._random.randrange(len(words))
            turn.add(words[:place], taught=True)
            turn.add(self._noise(3), taught=False)
            words = words[self._random.randrange(place, len(words)) :]
        turn.add(words, taught=True)

    def _noise(self, most: int) -> list[int]:
        count = self._random.randint(1, most)
        return [
            UNKNOWN if self._chance(0.6) else word
            for word in self._random.choices(self._words, k=count)
        ]

    def _name(self) -> list[int]:
        letters = self._random.choices(_NAME_CHARACTERS, k=self._random.randint(1, 5))
        return [UNKNOWN if self._chance(0.4) else _encode(letter)[0] for letter in letters]

    def _weighted(self, options: dict[str, int]) -> str:
        return self._random.choices(list(options), list(options.values()))[0]

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability


_encode = cache(encode)


def _address(question: Question) -> str:
    return f"{FUNCTIONS}.{question.tool}" if question.tool in _FUNCTIONS else str(question.tool)


def _message(role: str, body: list[int]) -> list[int]:
    return [*_encode(f"<|start|>{role}<|message|>"), *body, *_encode("<|end|>")]


@cache
def _system(builtins: tuple[str, ...], has_functions: bool) -> list[int]:
    content = SystemContent.new().with_conversation_start_date("2025-08-05")
    if "browser" in builtins:
        content = content.with_browser_tool()
    if PYTHON in builtins:
        content = content.with_python_tool()
    tokens = encoding().render(Message.from_role_and_content(Role.SYSTEM, content))
    if has_functions:
        note = "\nCalls to these tools must go to the commentary channel: 'functions'."
        tokens[-2:-1] = _encode("." + note)
    return tokens
