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
        "A past answer is raw Harmony or opens with `<think>`, or a call's name holds a marker",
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
    SWAPPED_RESULTS = (
        "swapped_results",
        "Results are not in the order of their calls, and Harmony has no ids",
        "They are put in that order",
    )
    STALE_INSTRUCTIONS = (
        "stale_instructions",
        "A follow-up keeps the instructions, effort or tools of an earlier request",
        "It gets its own",
    )
    MISSING_ITEM = (
        "missing_item",
        "An item is a reference that cannot be looked up, or only its own server can read it",
        "None: the client must send it, as the AI SDK does with `store: false`",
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
        "The effort is one that gpt-oss lacks, or is given where vLLM does not look",
        "The nearest of low, medium and high is used",
    )
    IGNORED_IDENTITY = (
        "ignored_identity",
        "The `model_identity` in `chat_template_kwargs` is not shown",
        "It opens the system message",
    )

    def __new__(cls, value: str, problem: str, fix: str) -> Self:
        kind = str.__new__(cls, value)
        kind._value_, kind.problem, kind.fix = value, problem, fix
        return kind
