"""The tools and questions that the stand-in knows. Anything else gets a polite non-answer."""

from typing import Any, NamedTuple


class Question(NamedTuple):
    text: str
    answer: str
    """What to say once the facts are at hand: at once, or after the tool's result."""
    thought: str
    """The reasoning that leads to the call, or to the answer if no tool is needed."""
    tool: str | None = None
    """A function's name, or a built-in's address."""
    arguments: dict[str, str] | str | None = None
    """A JSON object, or the code for `python`."""
    result: str | None = None


def function_tool(name: str, description: str, parameter: str) -> dict[str, Any]:
    """A chat-completions tool that takes one string."""
    parameters = {
        "type": "object",
        "properties": {parameter: {"type": "string"}},
        "required": [parameter],
        "additionalProperties": False,
    }
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = (
    function_tool("get_weather", "Get the current weather in a city.", "city"),
    function_tool("get_time", "Get the local time in a city.", "city"),
    function_tool("search_docs", "Search the documentation.", "query"),
)

_CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Germany": "Berlin",
    "Spain": "Madrid",
    "Italy": "Rome",
    "England": "London",
}
_SUBJECTS = ("billing", "security", "pricing", "storage")

FUNCTION_QUESTIONS = (
    *(
        Question(
            wording.format(city),
            f"It is sunny in {city} today.",
            f"The user wants the weather in {city}.",
            "get_weather",
            {"city": city},
            '{"sky":"sunny","celsius":21}',
        )
        for city in _CAPITALS.values()
        for wording in ("What is the weather in {}?", "What's the weather like in {} today?")
    ),
    *(
        Question(
            f"What time is it in {city}?",
            f"The clocks in {city} show noon.",
            f"We need the local time in {city}.",
            "get_time",
            {"city": city},
            '{"time":"12:00"}',
        )
        for city in _CAPITALS.values()
    ),
    *(
        Question(
            f"What do the docs say about {subject}?",
            f"The guide has one page on {subject}.",
            f"We should look up {subject} in the docs.",
            "search_docs",
            {"query": subject},
            '{"pages":1}',
        )
        for subject in _SUBJECTS
    ),
)
"""Each is answered by calling one of `TOOLS`."""

BUILTIN_QUESTIONS = (
    Question(
        "Compute 17 * 23.",
        "That comes to 391.",
        "Let's compute it with code.",
        "python",
        "print(17*23)",
        "391",
    ),
    Question(
        "Find the latest news on the web.",
        "Nothing new has happened.",
        "Let's browse for recent news.",
        "browser.search",
        {"query": "latest news"},
        "No results.",
    ),
)

PLAIN_QUESTIONS = (
    *(
        Question(
            f"What is the capital of {country}?",
            f"The capital of {country} is {city}.",
            "A simple question of geography.",
        )
        for country, city in _CAPITALS.items()
    ),
    Question("Hello!", "Hello! How can I help you today?", "A greeting, so greet them back."),
    Question(
        "Tell me a joke.",
        "My parser walked into a bar and never found the end.",
        "They want something funny.",
    ),
)
"""These need no tool."""

JSON_QUESTIONS = tuple(
    Question(
        f"Give the capital of {country} as JSON.",
        f'{{"capital":"{city}"}}',
        "They asked for JSON only.",
    )
    for country, city in _CAPITALS.items()
)
"""These are answered with a JSON object."""
