"""`vllm run-batch`, which calls the server's handlers with no HTTP request."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.api_server import admission
from harmony_guard.engines.vllm.api_server.admission import Changes, Source
from harmony_guard.serving.settings import GuardSettings


def attach(line_class: type, settings: GuardSettings) -> None:
    """vLLM reads each line twice: before it has a model, and in the task that serves the line."""

    def read(stock: Callable[..., Any], text: str, **options: Any) -> Any:
        with suppress(ValueError, TypeError, KeyError, RecursionError):  # vLLM will name the line.
            line = json.loads(text)
            route, body, sent = str(line["url"]), line["body"], json.dumps(line["body"]).encode()
            changes = admission.admit(route, body, settings)
            source = Source(route, sent, body, changes or Changes(), is_batch_line=True)
            admission.BATCH_LINE.set(source)
            if changes is not None:
                text, _ = admission.writable_json(line)
        return stock(text, **options)

    compat.wrap(line_class, "model_validate_json", read)
