"""The ways in which stock vLLM's prompt fails to show the model a request."""

from enum import StrEnum
from typing import Self


class PromptFault(StrEnum):
    problem: str
    fix: str

    HIDDEN_SCHEMA = (
        "hidden_schema",
        "A key, type, description or listed value of a tool is not shown, or a strict tool's bound",
        "The parameters are written out in full",
    )
    HIDDEN_FORMAT = (
        "hidden_format",
        "The JSON Schema of the response format is not in the prompt",
        "It is added to the developer message",
    )
    MISPLACED_PREAMBLE = (
        "misplaced_preamble",
        "A preamble stands before its reasoning, or passes for an answer and so drops it",
        "It goes on `commentary`, after its reasoning",
    )
    MARKERS_IN_HISTORY = (
        "markers_in_history",
        "A past answer is a raw Harmony turn, or a past call's name has a marker stuck to it",
        "The turn is parsed, and the marker removed",
    )
    GARBLED_TEXT = (
        "garbled_text",
        "Text is dropped, glued to the next part or escaped, or an image vanishes",
        "Parts are kept, with a line break between them, and a note stands for an image",
    )
    BROKEN_MESSAGE = (
        "broken_message",
        "An assistant's message is empty, or a result is not under the name of its tool",
        "The message is left out, and the result named",
    )
    MISSING_REASONING = (
        "missing_reasoning",
        "The calls of a tool loop have come back without their reasoning",
        "None: the client must send it",
    )
    IGNORED_PREFILL = (
        "ignored_prefill",
        "The request asks to continue its last message, and the prompt begins another",
        "The prompt ends inside that answer",
    )
    IGNORED_EFFORT = (
        "ignored_effort",
        "The effort is one that gpt-oss lacks, or stands in `chat_template_kwargs`",
        "The nearest of low, medium and high is used",
    )

    def __new__(cls, value: str, problem: str, fix: str) -> Self:
        kind = str.__new__(cls, value)
        kind._value_, kind.problem, kind.fix = value, problem, fix
        return kind
