"""Many hot requests at once, each judged on its token ids."""

from concurrent.futures import ThreadPoolExecutor

from harmony_guard.standin.topics import FUNCTION_QUESTIONS, PLAIN_QUESTIONS, TOOLS
from tests import judge
from tests.engines.vllm.turns import FUNCTIONS

_QUESTIONS = FUNCTION_QUESTIONS[:8] + PLAIN_QUESTIONS


def hot_turns(server, count, n=1, workers=32, max_tokens=120, **xargs):
    """The choices of `count` seeded requests at a temperature that often breaks the format."""

    def send(index):
        reply = server.chat(
            _QUESTIONS[index % len(_QUESTIONS)].text,
            tools=TOOLS,
            n=n,
            seed=index * n,
            temperature=1.6,
            max_tokens=max_tokens,
            vllm_xargs={"harmony_guard_sampling": "off", **xargs},
        )
        return [choice | {"report": reply.get("harmony_guard")} for choice in reply["choices"]]

    with ThreadPoolExecutor(workers) as pool:
        return [choice for choices in pool.map(send, range(count)) for choice in choices]


def malformed(choices):
    """The verdicts on the finished turns that are malformed. Most turns must have finished."""
    finished = [choice for choice in choices if choice["finish_reason"] != "length"]
    assert len(finished) > len(choices) / 2
    verdicts = (
        judge.served_verdict(c["token_ids"], c["report"] or {}, FUNCTIONS, choice=c["index"])
        for c in finished
    )
    return [verdict for verdict in verdicts if verdict]


def token_ids(choices):
    return [choice["token_ids"] for choice in choices]
