"""Repair the output of a server that has no guard, from its token ids."""

from connect import connect

from harmony_guard import TurnSpec, parse_with_retry

client, model = connect(__doc__)


def generate(temperature=1.5, top_p=1.0):  # Too hot, so that there is something to repair.
    choice = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        temperature=temperature,
        top_p=top_p,
        max_tokens=500,
        extra_body={"return_token_ids": True},
    ).choices[0]
    return choice.token_ids, choice.finish_reason


for _ in range(5):
    turn, discarded = parse_with_retry(generate, TurnSpec())
    print(f"answer: {turn.content!r}" + (" (second try)" if discarded else ""))
    for fault in turn.faults:
        print(f"  {fault.kind}: {fault.explain()}")
