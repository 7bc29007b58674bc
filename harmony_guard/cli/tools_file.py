"""The file behind `--tools`: a JSON list of tools, or a saved request."""

import json
from typing import Any

from harmony_guard.cli.errors import CommandError
from harmony_guard.files import display_name, printable, read_text
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec

_SPEC_FIELDS = ("tools", "builtin_tools", "tool_choice", "response_format")
_REQUEST_FIELDS = (*_SPEC_FIELDS, "functions", "messages", "input", "prompt")


def read_spec(path: str) -> TurnSpec:
    """What the file offers the model. `-` is standard input.

    Raises:
        UnreadableFileError: the file cannot be read.
        CommandError: it holds no valid tools or request.
    """
    name, text = display_name(path), read_text(path)
    try:
        return _spec(json.loads(text))
    except SpecError as error:
        raise CommandError(f"{name}: {printable(str(error))}") from None
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{name} is not valid JSON: {error}") from None


def _spec(document: Any) -> TurnSpec:
    match document:
        case list():
            return TurnSpec(_tools(document))
        case {"body": dict(request)} | {"result": dict(request)}:  # a batch line; an MCP reply
            return _spec(request)
        case dict() if any(field in document for field in _REQUEST_FIELDS):
            arguments = {field: document.get(field) for field in _SPEC_FIELDS}
            arguments["tools"] = _tools(document.get("tools", document.get("functions")))
            match document:
                case {"text": {"format": response_format}}:
                    arguments["response_format"] = response_format
            return TurnSpec(**arguments)
        case {"type": str()} | {"name": str()}:
            return TurnSpec(_tools([document]))
    raise SpecError("expected a list of tools, or a request with a `tools` field")


def _tools(tools: Any) -> Any:
    return list(map(_with_parameters, tools)) if isinstance(tools, list) else tools


def _with_parameters(tool: Any) -> Any:
    """MCP and the Messages API have their own names for a tool's `parameters`."""
    match tool:
        case {"inputSchema": schema} | {"input_schema": schema}:
            return {"parameters": schema} | tool
    return tool
