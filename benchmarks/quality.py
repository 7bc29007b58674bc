"""What each mask lets through, and what each parser recovers."""

import json
import logging
import random
from pathlib import Path

from vllm.parser.harmony import HarmonyParser
from vllm.reasoning.gptoss_reasoning_parser import GptOssReasoningParser
from vllm.tool_parsers.gptoss_tool_parser import GptOssToolParser

from benchmarks.common import BUILTINS, recorded_turns, table
from benchmarks.peers import PEERS
from harmony_guard import TurnSpec, parse
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import STOP_TOKENS
from harmony_guard.standin.topics import TOOLS
from tests import judge
from tests.walks import hostile_token

CASES = Path(judge.__file__).with_name("field_cases.jsonl")


def hostile_turn(matcher, seed):
    """None if it does not finish in 400 tokens."""
    rng, row, tokens = random.Random(seed), rows.blank(), []
    while len(tokens) < 400:
        matcher.fill_mask(row)
        tokens.append(hostile_token(rng, row))
        if tokens[-1] in STOP_TOKENS:
            return tokens
        matcher.accept(tokens[-1])
    return None


def masks():
    turns, results = recorded_turns(), []
    names = [tool["function"]["name"] for tool in TOOLS]
    for name, peer in PEERS.items():
        make = peer([], BUILTINS)
        passed = [(turn.well_formed, all(map(make().accept, turn.tokens))) for turn in turns]
        good = [passes for well_formed, passes in passed if well_formed]
        bad = [passes for well_formed, passes in passed if not well_formed]
        make = peer(TOOLS, [])
        walks = [walk for seed in range(500) if (walk := hostile_turn(make(), seed))]
        broken = [judge.verdict(walk, names) is not None for walk in walks]
        results.append([name, *(f"{sum(of)} of {len(of)}" for of in (good, bad, broken))])
    header = ["Masker", "Well-formed accepted", "Malformed accepted", "Hostile walks malformed"]
    table("Recorded turns, and hostile walks that finish", header, results)


def our_reading(case, tokens):
    turn = parse(
        tokens, TurnSpec([{"name": name} for name in case["tools"]], case["builtin_tools"])
    )
    return turn.reasoning, turn.content, turn.tool_calls


class _StockParser(HarmonyParser):
    reasoning_parser_cls, tool_parser_cls = GptOssReasoningParser, GptOssToolParser


def stock_reading(case, tokens):
    reasoning, content, calls = _StockParser(judge.ENCODING).parse("", None, True, tokens)
    # Its server, not its parser, drops calls where no tool was offered.
    return reasoning, content, (calls or []) if case["tools"] else []


def parsers():
    logging.getLogger("vllm").setLevel(logging.ERROR)
    cases = map(json.loads, CASES.read_text("utf-8").splitlines())
    cases = [case for case in cases if case["expect"] and not case["well_formed"]]
    results = []
    for name, read in {"harmony-guard": our_reading, "vLLM": stock_reading}.items():
        recovered = 0
        for case in cases:
            reasoning, content, calls = read(
                case, case.get("token_ids") or judge.ids(case["completion"])
            )
            expected = case["expect"]
            # vLLM writes the arguments out again, so spaces are not compared.
            recovered += (reasoning, content) == (expected["reasoning"], expected["content"]) and [
                (call.name, call.arguments.replace(" ", "")) for call in calls
            ] == [
                (call["name"], call["arguments"].replace(" ", ""))
                for call in expected["tool_calls"]
            ]
        results.append([name, f"{recovered} of {len(cases)}"])
    table("Malformed field cases that have one right reading", ["Parser", "Recovered"], results)


if __name__ == "__main__":
    masks()
    parsers()
