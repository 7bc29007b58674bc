"""What the package exposes, what it imports, and what it ships."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

import harmony_guard
from harmony_guard.engines import transformers

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("module", [harmony_guard, transformers])
def test_the_public_names_exist_and_are_listed_in_the_manual(module):
    manual = (ROOT / "docs" / "api.md").read_text()
    for name in module.__all__:
        assert getattr(module, name) and f"`{name}" in manual, name


def test_parsing_and_help_import_nothing_heavy():
    program = """
import contextlib, sys
from harmony_guard import TurnSpec, parse
from harmony_guard.cli import main
assert parse("<|channel|>final<|message|>Hi<|return|>", TurnSpec()).content == "Hi"
with contextlib.suppress(SystemExit):
    main(["--help"])
sys.exit(str({"torch", "vllm", "xgrammar", "transformers"} & sys.modules.keys() or "") or 0)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("command", ["demo", "standin"])
def test_a_command_that_needs_vllm_says_how_to_install_it(command):
    program = (
        "import sys; sys.modules['vllm'] = None\n"
        f"from harmony_guard.cli import main; sys.exit(main(['{command}']))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 2 and "uv pip install '.[vllm]'" in result.stderr


def test_the_wheel_holds_every_file_of_the_package_and_the_grammars(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = [*(ROOT / "harmony_guard").rglob("*"), *(ROOT / "grammars").iterdir()]
    expected = {
        "harmony_guard/" + path.relative_to(ROOT).as_posix().removeprefix("harmony_guard/")
        for path in files
        if path.is_file() and path.suffix != ".pyc"
    }
    assert "harmony_guard/py.typed" in expected <= set(zipfile.ZipFile(wheel).namelist())
