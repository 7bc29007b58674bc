"""The manual's links lead somewhere, its Python runs, and it says what the code does."""

import re
import typing
from pathlib import Path

import pytest

import harmony_guard
from harmony_guard import parsing
from harmony_guard.engines import transformers
from harmony_guard.gateway.startup import LLAMA_SERVER
from harmony_guard.protocol.prompt_faults import PromptFault

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", *ROOT.glob("[a-z]*/*.md")])


def manual(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_python_runs():
    blocks = re.findall(r"```python\n(.*?)```", manual("api"), re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {})


def test_the_reference_has_every_kind_of_fault():
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", manual("reference"), re.MULTILINE))
    assert rows.keys() >= set(PromptFault)
    for kind in harmony_guard.FaultKind:
        assert re.sub(r"[`\\]", "", rows[kind]) == f"{kind.problem} {kind.repair}"


def test_the_laptop_recipe_is_the_one_that_the_gateway_prints():
    assert LLAMA_SERVER in manual("gateway")


def exposed(hint, found):
    """Adds our classes in a type hint, and those in their public fields and properties."""
    for argument in typing.get_args(hint):
        exposed(argument, found)
    if isinstance(hint, type) and hint.__module__.startswith("harmony_guard") and hint not in found:
        found.add(hint)
        public = {name: each for name, each in vars(hint).items() if not name.startswith("_")}
        hints = typing.get_type_hints(hint) | {
            name: typing.get_type_hints(each.fget).get("return")
            for name, each in public.items()
            if isinstance(each, property)
        }
        for name in hints.keys() - {name for name in hints if name.startswith("_")}:
            exposed(hints[name], found)


def test_the_api_page_lists_every_public_name_and_every_type_of_a_result():
    modules, types = (harmony_guard, parsing, transformers), set()
    for result in (parsing.Attempts, parsing.Event, transformers.Reply, transformers.Estimate):
        exposed(result, types)
    names = {name for module in modules for name in module.__all__ if getattr(module, name)}
    listed = set(
        re.findall(r"`(\w+)", prose(ROOT / "docs/api.md") + prose(ROOT / "docs/offline.md"))
    )
    assert {"Channel", "Change"} <= {each.__name__ for each in types} <= listed >= names
