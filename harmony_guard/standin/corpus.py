"""The conversations that the stand-in learns from.

Their prompts hold random words and tools, to make it robust to input that it has never seen.
"""

from functools import cache
from typing import NamedTuple

from openai_harmony import Message, Role, SystemContent

from harmony_guard.protocol.forms import FUNCTIONS, PYTHON
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, encoding
from harmony_guard.standin import topics
from harmony_guard.standin.dice import UNKNOWN, Dice, encode
from harmony_guard.standin.topics import Question
from harmony_guard.standin.turns import FUNCTION_TOOLS, OPENING, TaughtTurn, address

_UNFAMILIAR = Question(
    "", "Sorry, I only know a few things.", "This is new to me, so keep it short."
)
_NO_TOOL = "I have no way to check that from here."
_AFTER_RESULT = "Now we can answer."
_UNFAMILIAR_RESULT = "Done, and here is what came back."
_QUESTIONS: tuple[tuple[Question, ...], ...] = (
    topics.FUNCTION_QUESTIONS,
    topics.BUILTIN_QUESTIONS,
    topics.PLAIN_QUESTIONS,
    topics.JSON_QUESTIONS,
    (_UNFAMILIAR,),
)
_QUESTION_WEIGHTS = (46, 8, 18, 6, 22)


class Example(NamedTuple):
    prompt: list[int]
    turn: list[int]
    taught: list[bool]
    """For each token of the turn, whether the model learns to write it."""


class Corpus:
    """An endless, seeded supply of examples."""

    def __init__(self, seed: int) -> None:
        manual = _system(("browser", PYTHON), True)
        self._dice = Dice(seed, rare_words=[token for token in manual if token < FIRST_SPECIAL])

    def example(self) -> Example:
        question = self._question()
        builtins = tuple(
            name
            for name in ("browser", PYTHON)
            if self._dice.chance(0.7 if (question.tool or "").startswith(name) else 0.04)
        )
        functions = self._functions(question)
        offered = question.tool and question.tool.split(".")[0] in (*functions, *builtins)

        prompt = self._developer(functions)
        if builtins or self._dice.chance(0.75):
            prompt = _system(builtins, bool(functions)) + prompt
        if self._dice.chance(0.15):
            earlier = self._question()
            prompt += self._user(earlier)
            prompt += encode(f"{OPENING}<|channel|>final<|message|>{earlier.answer}<|end|>")
        prompt += self._user(question)

        turn = TaughtTurn(self._dice)
        if (offered or (functions and question is _UNFAMILIAR)) and self._dice.chance(0.35):
            for _ in range(self._dice.choice((1, 1, 1, 2, 4, 8))):
                prompt += self._exchange(question)
            turn.think(_AFTER_RESULT)
            turn.answer(question.answer if offered else _UNFAMILIAR_RESULT)
        elif offered:
            turn.think(question.thought)
            turn.call(question)
        else:
            turn.think(_UNFAMILIAR.thought if question.tool else question.thought)
            turn.answer(_NO_TOOL if question.tool else question.answer)
        return Example(prompt + encode(OPENING), turn.tokens, turn.taught)

    def _question(self) -> Question:
        return self._dice.choice(self._dice.choices(_QUESTIONS, _QUESTION_WEIGHTS)[0])

    def _functions(self, question: Question) -> list[str | None]:
        """The names of the functions on offer, with None for a random one."""
        if self._dice.chance(0.25 if question in topics.FUNCTION_QUESTIONS else 0.5):
            return []
        names: list[str | None] = [
            name
            for name in FUNCTION_TOOLS
            if self._dice.chance(0.95 if name == question.tool else 0.4)
        ]
        if not names or self._dice.chance(0.15):
            return [None] * self._dice.choice((1, 2, 8))
        names += [None] * self._dice.choice((0, 0, 0, 1, 2, 3))
        self._dice.shuffle(names)
        return names

    def _developer(self, functions: list[str | None]) -> list[int]:
        body = []
        if self._dice.chance(0.3):
            body += encode("# Instructions\n\n") + self._dice.words(40)
        if functions:
            body += encode("# Tools\n\n## functions\n\nnamespace functions {\n\n")
            for name in functions:
                body += self._declaration(name)
            body += encode("} // namespace functions")
        return _message("developer", body) if body else []

    def _declaration(self, name: str | None) -> list[int]:
        """A familiar function is known by its name, since people describe it in their own words."""
        tokens = []
        if name and self._dice.chance(0.4):
            tokens += encode(f"// {FUNCTION_TOOLS[name]['description']}\n")
        elif self._dice.chance(0.8):
            tokens += encode("//") + self._dice.words(10) + encode(self._dice.choice(("\n", ".\n")))
        tokens += encode(f"type {name}") if name else encode("type") + self._dice.name()
        tokens += encode(" = (_: {\n")
        fields = [encode(f) for f in FUNCTION_TOOLS[name]["parameters"]["required"]] if name else []
        fields += [self._dice.name() for _ in range(self._dice.choice((0, 0, 1, 2)))]
        for field in fields:
            tokens += field + encode(self._dice.choice((": string,\n", "?: string,\n")))
        return tokens + encode("}) => any;\n\n")

    def _user(self, question: Question) -> list[int]:
        if question is _UNFAMILIAR:
            return _message("user", self._dice.words(self._dice.choice((3, 12, 30, 400))))
        words = encode(question.text)
        if self._dice.chance(0.3):
            words = [UNKNOWN if self._dice.chance(0.1) else word for word in words]
            words = self._dice.words(6)[1:] + words + self._dice.words(6)[1:]
        return _message("user", words)

    def _exchange(self, question: Question) -> list[int]:
        """An earlier call and its result."""
        call = TaughtTurn(self._dice)
        if self._dice.chance(0.4):
            call.think(question.thought)
        if question is _UNFAMILIAR:
            call.forced_call()
            author = encode(FUNCTIONS) + self._dice.name()
        else:
            call.call(question)
            author = encode(address(question))
        known = question.result and self._dice.chance(0.5)
        body = encode(question.result) if known else self._dice.words(self._dice.choice((8, 60)))
        channel, recipient = "<|channel|>commentary", " to=assistant"
        header = self._dice.choice((channel + recipient, recipient + channel, recipient))
        return [
            *encode(OPENING),
            *call.tokens,
            *encode("<|start|>"),
            *author,
            *encode(f"{header}<|message|>"),
            *body,
            *encode("<|end|>"),
        ]


def _message(role: str, body: list[int]) -> list[int]:
    return [*encode(f"<|start|>{role}<|message|>"), *body, *encode("<|end|>")]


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
        tokens[-2:-1] = encode("." + note)
    return tokens
