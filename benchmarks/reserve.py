"""The trade behind the default answer reserve, on the recorded turns that finished."""

from benchmarks.common import BUILTINS, recorded_turns, table
from harmony_guard import Guard, TurnSpec
from harmony_guard.decoding.budget import default_reserve
from tests.judge import MESSAGE

LIMITS = (128, 256, 512, 1024, 2048, 4096)
RULES = {
    "The default": default_reserve,
    "1/4": lambda limit: limit // 4,
    "1/2": lambda limit: limit // 2,
}


def passes(tokens, limit, reserve):
    spec = TurnSpec(builtin_tools=BUILTINS, max_tokens=limit, answer_reserve=reserve)
    return all(map(Guard(spec).accept, tokens))


if __name__ == "__main__":
    turns = [turn.tokens for turn in recorded_turns() if turn.well_formed and not turn.cut]
    bodies = [tokens[::-1].index(MESSAGE) for tokens in turns]
    results = []
    for limit in LIMITS:
        fitting = [tokens for tokens in turns if len(tokens) <= limit]
        results.append([limit, f"{len(fitting)} of {len(turns)}"])
        for rule in RULES.values():
            touched = sum(not passes(tokens, limit, rule(limit)) for tokens in fitting)
            covered = sum(body <= rule(limit) for body in bodies)
            results[-1].append(f"{touched / len(fitting):.1%} / {covered / len(turns):.0%}")
    title = "Reserve: turns that fit and are touched / answers and calls that fit in the reserve"
    table(title, ["max_tokens", "Turns that fit", *RULES], results)
