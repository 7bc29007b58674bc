"""Mixed hot traffic with ever-new tools, some of it invalid. `make soak` sends 10,000."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema

from harmony_guard.protocol.faults import UNOFFERED
from harmony_guard.standin.topics import FUNCTION_QUESTIONS, PLAIN_QUESTIONS, TOOLS
from tests import judge
from tests.engines.vllm.turns import ask

GOOD_OUTCOMES = {"well-formed", "cut by max_tokens", "invalid, and got a 400"}

_XARGS = {"harmony_guard_sampling": "off"}
_REJECT = {"vllm_xargs": {"harmony_guard_unenforceable": "reject"}}
_INVALID = (
    {"tools": [{"type": "function", "function": {"name": "two words"}}], **_REJECT},
    {"structured_outputs": {"json": {"type": "integer", "minimum": 2, "maximum": 1}}, **_REJECT},
    {"structured_outputs": {"regex": "(unclosed"}},
    {"vllm_xargs": {"harmony_guard": "maybe"}},
)


def soak(server, seeds):
    with ThreadPoolExecutor(48) as pool:
        return Counter(pool.map(lambda seed: _outcome(server, seed), seeds))


def _outcome(server, seed):
    rng = random.Random(seed)
    messages = [{"role": "user", "content": rng.choice(FUNCTION_QUESTIONS + PLAIN_QUESTIONS).text}]
    if rng.random() < 0.05:
        response = server.post("/v1/chat/completions", messages=messages, **rng.choice(_INVALID))
        status = response.status_code
        return "invalid, and got a 400" if status == 400 else f"invalid, and got a {status}"

    tools = [_new_tool(rng, f"tool_{seed}_{n}") for n in range(rng.randint(1, 4))]
    tools += rng.sample(TOOLS, rng.randint(0, 2))
    body = {"tools": tools, "max_tokens": rng.choice([12, 40, 160, 160, 160]), "vllm_xargs": _XARGS}
    if rng.random() < 0.3:  # These endpoints return no token ids, so the report is the judge.
        api, stream = rng.choice(["responses", "messages"]), rng.random() < 0.5
        report = ask(
            server, api, stream, temperature=1.5 if api == "responses" else 1.0, **body
        ).report
        if report["mode"] != "guard" or set(report["faults"]) - {"truncated", "schema_mismatch"}:
            return f"malformed: {report}"
        return "cut by max_tokens" if "truncated" in report["faults"] else "well-formed"

    choice = rng.choice(["auto", "auto", "required", "none"])
    body |= {"messages": messages, "tool_choice": choice, "seed": seed, "temperature": 1.5}
    if rng.random() < 0.1:
        body["response_format"] = {"type": "json_object"}
    if rng.random() < 0.5:
        chunks = server.stream("/v1/chat/completions", return_token_ids=True, **body)
    else:
        chunks = [server.chat(**body)]
    *_, last = chunks = list(chunks)
    tokens = [token for chunk in chunks for token in chunk["choices"][0].get("token_ids") or ()]
    if not tokens or tokens[-1] not in (judge.RETURN, judge.CALL):
        kinds = {each["kind"] for each in last["harmony_guard"].get("interventions", ())}
        is_full = len(tokens) == body["max_tokens"] or kinds & UNOFFERED  # Withheld tokens count.
        is_cut = is_full and last["choices"][0]["finish_reason"] == "length"
        return "cut by max_tokens" if is_cut else "stopped early"
    functions = {tool["function"]["name"]: tool["function"] for tool in tools if choice != "none"}
    verdict = judge.served_verdict(tokens, last["harmony_guard"], functions, choice != "required")
    return f"malformed: {verdict}" if verdict else _schema_outcome(tokens, functions)


def _schema_outcome(tokens, functions):
    if tokens[-1] == judge.CALL:
        call = judge.ENCODING.parse_messages_from_completion_tokens(tokens, judge.Role.ASSISTANT)[
            -1
        ]
        function = functions[call.recipient.partition("<|")[0].removeprefix("functions.")]
        validator = jsonschema.Draft202012Validator(function["parameters"])
        if function.get("strict") and not validator.is_valid(json.loads(call.content[0].text)):
            return "strict arguments that miss their schema"
    return "well-formed"


def _new_tool(rng, name):
    choices = {
        "count": {"type": "integer", "minimum": 0, "maximum": rng.randrange(1, 10**6)},
        "unit": {"enum": [f"unit{rng.randrange(10**6)}" for _ in range(3)]},
        "note": {"type": "string", "maxLength": rng.randrange(1, 40)},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    }
    properties = dict(rng.sample(sorted(choices.items()), 2))
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "parameters": schema | {"additionalProperties": False}}
    return {"type": "function", "function": function | {"strict": rng.random() < 0.3}}
