"""Guard vLLM's offline `LLM`. It returns raw turns, which `parse` reads."""

import argparse

from harmony_guard import parse, standin


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="such as openai/gpt-oss-20b (default: the stand-in)")
    model = parser.parse_args().model or str(standin.activate())

    from vllm import LLM, SamplingParams  # After `activate`, which chooses vLLM's platform.

    llm = LLM(model, enforce_eager=True)
    params = SamplingParams(max_tokens=500, seed=0, extra_args={"harmony_guard": "guard"})
    (result,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}], params)
    turn = parse(result.outputs[0].token_ids)
    print(f"answer: {turn.content!r}, faults: {[str(fault.kind) for fault in turn.faults]}")


if __name__ == "__main__":  # vLLM may start its engine by importing this file again.
    main()
