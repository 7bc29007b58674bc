"""A batch of conversations through vLLM's offline `LLM`, each back as a parsed turn."""

import argparse

from harmony_guard import standin


def get_weather(city: str):
    """Get the current weather in a city.

    Args:
        city: The name of the city.
    """


def main(model):
    from vllm import LLM  # After `activate`, which chooses vLLM's platform for the stand-in.

    from harmony_guard.engines.vllm import chat

    questions = ["What is the capital of France?", "What is the weather in Paris?"]
    conversations = [[{"role": "user", "content": question}] for question in questions]

    for reply in chat(LLM(model), conversations, [get_weather], max_tokens=500, seed=0):
        for call in reply.turn.tool_calls:
            print(f"call: {call.name}({call.arguments})")
        if reply.turn.content:
            print(f"answer: {reply.turn.content!r}")


if __name__ == "__main__":  # vLLM may start its engine by importing this file again.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="such as openai/gpt-oss-20b (default: the stand-in)")
    main(parser.parse_args().model or str(standin.activate()))
