"""The file behind `--tools`: a JSON list of tools, or a saved request."""

from typing import Any

from harmony_guard.ab.bodies import spec_of, unwrap
from harmony_guard.errors import CommandError
from harmony_guard.files import display_name, read_lines
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.streams import Unreadable, json_values

_REQUEST_FIELDS = (
    *("tools", "builtin_tools", "functions", "tool_choice", "response_format"),
    *("messages", "input", "prompt"),
)


def read_spec(path: str) -> TurnSpec:
    """What the file offers the model. `-` is standard input. Raises CommandError."""
    name, text = display_name(path), "".join(line for _, line in read_lines(path))
    match [value for _, value in json_values(text)]:
        case [*_, Unreadable(cause=cause)]:
            raise CommandError(f"{name}: {cause}")
        case [document]:
            try:
                return _spec(unwrap(document))
            except ValueError as error:
                raise CommandError(f"{name}: {error}") from None
        case documents:
            raise CommandError(
                f"{name} holds {len(documents)} JSON values; give one list of tools, or one request"
            )


def _spec(document: Any) -> TurnSpec:
    match document:
        case list():
            return spec_of({"tools": document})
        case {"result": dict(reply)}:  # from an MCP server
            return _spec(reply)
        case dict() if any(field in document for field in _REQUEST_FIELDS):
            return spec_of(document)
        case {"type": str()} | {"name": str()}:
            return spec_of({"tools": [document]})
    raise ValueError("expected a list of tools, or a request with a `tools` field")
