"""Finding the model's turn in one saved record: among its fields, and after its prompt."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from harmony_guard.parsing import parse
from harmony_guard.parsing.stripped import find_messages, prompt_length
from harmony_guard.parsing.tokens import spell, tokenize
from harmony_guard.protocol.faults import FaultKind
from harmony_guard.protocol.forms import OPENING, ROLE, to_tokens
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import END_OF_TEXT, LOGITS_WIDTH, Marker, encode_text
from harmony_guard.serving.captured import Captured, as_captured
from harmony_guard.streams import Unreadable

# In each list, names that say "output" come before those that may also hold the prompt.
_ID_FIELDS = ("output_token_ids", "completion_token_ids", "output_ids", "token_ids", "tokens")
_OUTPUT_FIELDS = ("completion", "generated_text", "output", "response")
_WRAPPER_FIELDS = ("choices", "outputs", "response", "body", "output", "completion")
FIELDS = (*_ID_FIELDS, *_OUTPUT_FIELDS, "text", *_WRAPPER_FIELDS)
_INPUT_FIELDS = ("prompt", "input", "instruction", "question")

_ONLY_PROMPT = "this is only a prompt, with no output after it"


class Served(NamedTuple):
    """What a capture record adds to a turn."""

    request_id: str
    spec: TurnSpec | None
    interventions: list[tuple[str, int]]
    """The kind and the position of each."""


class Saved(NamedTuple):
    """One generation."""

    line: int
    tokens: list[int]
    finish_reason: str | None = None
    prompt_tokens: int = 0
    """How many tokens of prompt were skipped."""
    served: Served | None = None


Found = Saved | Unreadable


def is_turn(text: str) -> bool:
    """Whether text is raw output, with its markers or with the words of its headers."""
    return "<|" in text or bool(find_messages(text, None) or prompt_length(text))


def from_text(line: int, text: str, finish_reason: str | None = None) -> Found:
    if "<|" not in text and is_turn(text):
        finish_reason = finish_reason or "stop"  # The stop token went with the other markers.
    if not (start := prompt_length(text)):
        return _after_prompt(line, tokenize(text), finish_reason)
    if start == len(text):
        return Unreadable(line, _ONLY_PROMPT)
    return Saved(line, tokenize(text[start:]), finish_reason, len(tokenize(text[:start])))


def from_ids(line: int, ids: list[Any], finish_reason: str | None = None) -> Found:
    if bad := _bad_id(line, ids):
        return bad
    tokens = list(map(int, ids))
    if prompt_length(text := spell(tokens)):  # With no markers, only its words show where it ends.
        return from_text(line, text, finish_reason)
    return _after_prompt(line, tokens, finish_reason)


def from_json(line: int, value: Any) -> Iterator[Found]:
    try:
        if captured := as_captured(value):
            yield _from_capture(line, captured)
            return
    except ValueError as error:
        value = Unreadable(line, str(error))
    pending = [value]
    while pending:
        match value := pending.pop():
            case Unreadable():
                yield value
            case str() if not value.isdigit():
                yield from_text(line, value)
            case list() if _are_ids(value):
                yield from_ids(line, value)
            case [_, *_]:
                pending += reversed(value)
            case dict() if inner := _wrapped(value):
                pending.append(inner)
            case dict() if len(turns := _keyed_turns(line, value)) > 1:
                yield from turns
            case dict():
                yield _from_record(line, value)
            case _:
                yield Unreadable(line, "expected Harmony text, a list of token ids or an object")


def _are_ids(items: list[Any]) -> bool:
    first = items[0] if items else None
    return isinstance(first, int | float) or (isinstance(first, str) and first.isdigit())


def _wrapped(record: dict[str, Any]) -> Any:
    if record.get("object") == "response":
        return None
    has_own_ids = any(_values(record, _ID_FIELDS, list))
    names = _WRAPPER_FIELDS[:4] if has_own_ids else _WRAPPER_FIELDS
    inner = _values(record, names, dict | list)
    return next((each for each in inner if isinstance(each, dict) or not _are_ids(each)), None)


def _keyed_turns(line: int, record: dict[str, Any]) -> list[Found]:
    """Turns under keys of the user's own, as in a column that pandas has saved."""
    if any(name in record for name in FIELDS):
        return []
    names = [name for name in record if name not in _INPUT_FIELDS]
    texts = [text for text in _values(record, names, str) if is_turn(text)]
    if len(texts) < 2:
        return []
    ending = {name: record.get(name) for name in ("finish_reason", "stop_reason")}
    found = (_from_record(line, ending | {"text": text}) for text in texts)
    return [each for each in found if each != Unreadable(line, _ONLY_PROMPT)]


def _from_record(line: int, record: dict[str, Any]) -> Found:
    finish_reason = record.get("finish_reason")
    if not isinstance(finish_reason, str):
        finish_reason = None
    elif isinstance(record.get("stop_reason"), str):
        finish_reason = "stop_string"  # It cuts the turn, though it is reported as "stop".
    found = None
    for output in _outputs(record):
        is_text = isinstance(output, str)
        found = (from_text if is_text else from_ids)(line, output, finish_reason)
        if found != Unreadable(line, _ONLY_PROMPT):
            return found
    if found:
        return found
    if record.get("error"):
        return Unreadable(line, "this is an error from the server, not model output")
    if "index" in record or record.get("object") == "response":
        return Unreadable(
            line,
            "the server has removed the Harmony markers from this response; repeat the request "
            'on /v1/chat/completions or /v1/completions with "return_token_ids": true',
        )
    return Unreadable(line, "expected model output in a `token_ids`, `completion` or `text` field")


def _outputs(record: dict[str, Any]) -> Iterator[Any]:
    """What may be the model's output, the likeliest first."""
    yield from filter(_are_ids, _values(record, _OUTPUT_FIELDS, list))
    yield from _values(record, _ID_FIELDS, list)
    others = [name for name in record if name not in (*FIELDS, *_INPUT_FIELDS)]
    yield from filter(is_turn, _values(record, (*_OUTPUT_FIELDS, "text", *others), str))
    if "index" not in record:  # A server's own text has been through its parser.
        names = [name for name in _OUTPUT_FIELDS if name in record] or ["text"]
        yield from (record[name] for name in names if isinstance(record.get(name), str))


def _values(record: dict[str, Any], names: Iterable[str], kind: Any) -> Iterator[Any]:
    return (record[name] for name in names if record.get(name) and isinstance(record[name], kind))


def _bad_id(line: int, ids: list[Any]) -> Unreadable | None:
    for index, token in enumerate(ids):
        if type(token) not in (int, float) or not 0 <= token < LOGITS_WIDTH or token % 1:
            return Unreadable(
                line,
                f"item {index} is not a token id: a whole number below {LOGITS_WIDTH}, unquoted",
            )
    return None


def _unpadded(tokens: list[int]) -> list[int]:
    """A batch is padded with `<|endoftext|>`, before its prompts and after its stop tokens."""
    if not (kept := [at for at, token in enumerate(tokens) if token != END_OF_TEXT]):
        return tokens
    start = kept[0] if tokens[kept[0]] == Marker.START else 0
    end = kept[-1] + 1 if tokens[kept[-1]] in (Marker.RETURN, Marker.CALL) else len(tokens)
    return tokens[start:end]


def _after_prompt(line: int, tokens: list[int], finish_reason: str | None) -> Found:
    """Skip the prompt, which is there if the tokens start with `<|start|>`.

    An earlier turn of the assistant counts as prompt unless it has a fault, so no fault is hidden.
    """
    tokens = _unpadded(tokens)
    if tokens[:1] != [Marker.START]:
        return Saved(line, tokens, finish_reason)
    role = encode_text(ROLE)
    start, in_turn = len(tokens), False
    for index in (index for index, token in enumerate(tokens) if token == Marker.START):
        if tokens[index + 1 : index + 2] == role:
            start, in_turn = start if in_turn else index + 2, True
        elif in_turn and parse(tokens[start:index]).faults:
            break
        else:
            in_turn = False
    if start < len(tokens):
        return Saved(line, tokens[start:], finish_reason, start)
    if tokens[-2:] == to_tokens(OPENING) or tokens[-1] == Marker.END:
        return Unreadable(line, _ONLY_PROMPT)
    return Saved(line, tokens, finish_reason)


def _from_capture(line: int, captured: Captured) -> Found:
    """Raises SpecError if the record's spec is damaged."""
    from harmony_guard.serving.lead import Lead  # It loads the vocabulary, which `--help` need not.

    written, report = captured.open_message_ids, captured.report
    if bad := _bad_id(line, captured.token_ids) or _bad_id(line, written or []):
        return bad
    lead = [] if written is None else Lead(list(map(int, written))).tokens
    served = Served(
        captured.request_id,
        None if captured.spec is None else TurnSpec(**captured.spec),
        [(each["kind"], len(lead) + each["position"]) for each in report.get("interventions", ())],
    )
    finish_reason = "length" if FaultKind.TRUNCATED in report["faults"] else "stop"
    return Saved(line, [*lead, *map(int, captured.token_ids)], finish_reason, 0, served)
