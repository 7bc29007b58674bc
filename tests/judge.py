"""Says whether a finished turn is well-formed. It shares no code with the package.

`openai_harmony`'s strict parser is necessary but not sufficient: it passes stray special tokens,
unknown channels and doubled channels. So the rules of the format are spelled out again here.
"""

import json
import re

from openai_harmony import HarmonyEncodingName, HarmonyError, Role, load_harmony_encoding

ENCODING = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
RETURN, CONSTRAIN, CHANNEL, START = 200002, 200003, 200005, 200006
END, MESSAGE, CALL, END_OF_TEXT = 200007, 200008, 200012, 199999
MARKERS = (RETURN, CONSTRAIN, CHANNEL, START, END, MESSAGE, CALL)
_WITHHELD = ("unknown_function", "unoffered_tool", "tool_choice_ignored")

# A marker is written as 0xFF and a letter. No valid text holds 0xFF.
_LETTERS = dict(zip(MARKERS, (b"R", b"K", b"C", b"S", b"E", b"M", b"L"), strict=True))
_TURN = re.compile(
    rb"""(?:\xffC(?:analysis|commentary)\xffM[^\xff]*\xffE\xffSassistant){0,16}
    (?: \xffCfinal(?:\ \xffK(?:json|JSON))?\xffM(?P<answer>[^\xff]+)\xffR
      | (?: \xffC(?:analysis|commentary)\ to=(?P<after>[^\xff\ ]+)
          | \ to=(?P<before>[^\xff\ ]+)\xffC(?:analysis|commentary) )
        (?:(?:\ |\ ?\xffK)(?:json|JSON|code))?\xffM(?P<body>[^\xff]*)\xffL )""",
    re.VERBOSE,
)


def ids(source):
    return ENCODING.encode(source, allowed_special="all")


def plain(text):
    return ENCODING.encode(text, disallowed_special=())


def raw(tokens):
    return ENCODING.decode(tokens, errors="surrogateescape").encode("utf-8", "surrogateescape")


def verdict(tokens, functions=(), builtins=(), may_answer=True):
    """None if the turn is well-formed, else what is wrong with it. `functions=None` allows any."""
    if any(token >= 199998 and token not in MARKERS for token in tokens):
        return "a special token that is no marker"
    try:
        ENCODING.parse_messages_from_completion_tokens(tokens, Role.ASSISTANT, strict=True)
        raw(tokens).decode()
    except (HarmonyError, UnicodeDecodeError) as error:
        return f"unreadable: {error}"
    spelled = b"".join(b"\xff" + _LETTERS[t] if t in MARKERS else raw([t]) for t in tokens)
    turn = _TURN.fullmatch(spelled)
    if not turn:
        return "not the shape of a turn"
    if turn["answer"]:
        return None if may_answer else "an answer where a call was required"
    return _call_verdict(
        (turn["after"] or turn["before"]).decode(), turn["body"], functions, builtins
    )


def served_verdict(tokens, report, functions=(), may_answer=True, choice=0):
    """A server also lets calls follow an answer or a call, and an answer stand on `commentary`.

    Where its report has a call withheld after an answer, the model goes on as in a new turn.
    """
    found = (each for each in report.get("interventions", ()) if each.get("choice", 0) == choice)
    withheld = [each["position"] for each in found if each["kind"] in _WITHHELD]
    start = 0
    for at in withheld:
        before = tokens[start:at]
        if b"<|channel|>final" in raw(before) and before[-3:-1] == [END, START]:
            if wrong := _verdict_on_one_try([*before[:-3], RETURN], functions, True):
                return wrong
            start = at
    return _verdict_on_one_try(tokens[start:], functions, may_answer)


def _verdict_on_one_try(tokens, functions, may_answer):
    starts = [0, *(at + 1 for at, token in enumerate(tokens) if token == END)]
    messages = [tokens[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
    headers = [raw(m[: m.index(MESSAGE)] if MESSAGE in m else m) for m in messages]
    first = next((n for n, h in enumerate(headers) if b" to=" in h or b"|>final" in h), None)
    if first is None:
        on_final = raw(tokens[starts[-1] :]).replace(b"|>commentary<|", b"|>final<|", 1)
        tokens = tokens[: starts[-1]] + ids(on_final.decode(errors="replace"))
        return verdict(tokens, functions, (), may_answer)
    for number in range(first, len(messages)):
        message, is_call = messages[number], b" to=" in headers[number]
        if number > first and not is_call:
            return "what follows an answer or a call is no call"
        opened = tokens[: starts[first]] + (message[2:] if number > first == 0 else message)
        closed = (
            opened if number == len(messages) - 1 else [*opened[:-1], CALL if is_call else RETURN]
        )
        if found := verdict(closed, functions, (), may_answer):
            return found
    return None


def _call_verdict(recipient, body, functions, builtins):
    if functions is None:
        return None
    namespace, _, member = recipient.partition(".")
    if recipient == "python":
        return None if "python" in builtins else "python was not offered"
    if not (member in functions if namespace == "functions" else member and namespace in builtins):
        return f"{recipient} was not offered"
    try:
        arguments = json.loads(body, parse_constant=int)
    except ValueError:
        return "the arguments are not JSON"
    return None if isinstance(arguments, dict) else "the arguments are not an object"


def recorded_tokens(turn):
    """The ids of a line of recorded_turns.jsonl, with a stop token that was stripped put back."""
    tokens = turn.get("token_ids") or ids(turn["completion"])
    if turn["stop"] != "stripped":
        return tokens
    last_header = turn["completion"].rpartition("<|start|>")[2].partition("<|message|>")[0]
    return [*tokens, RETURN if "final" in last_header else CALL]
