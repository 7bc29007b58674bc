"""Turn the guard on for one request, and read its report."""

from connect import connect

client, model = connect(__doc__)

for mode in ("off", "guard"):
    completion = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        extra_body={"guided_decoding": mode},
    )
    print(f"{mode}: {completion.choices[0].message.content!r}")
    print("  report:", getattr(completion, "harmony_guard", None))
