"""A streaming agent: call tools until the model answers."""

import json

from connect import connect

client, model = connect(__doc__)

GET_WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


def get_weather(city):
    print(f"[get_weather({city!r})]")
    return {"sky": "sunny", "celsius": 21}


messages = [{"role": "user", "content": "What is the weather in Paris?"}]
for step in range(8):
    with client.chat.completions.stream(
        model=model,
        messages=messages,
        tools=[{"type": "function", "function": GET_WEATHER}],
        tool_choice="required" if step == 0 else "auto",
        seed=step,
        extra_body={"guided_decoding": "guard"},
    ) as stream:
        for event in stream:
            if event.type == "content.delta":
                print(event.delta, end="", flush=True)
        # With strict tools this raises if max_tokens cut the turn, so half a call is never run.
        message = stream.get_final_completion().choices[0].message
    if not message.tool_calls:
        print()
        break
    messages.append(message.model_dump(include={"role", "content", "reasoning", "tool_calls"}))
    for call in message.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
