"""What the package exposes, what it imports, and what it ships."""

import ast
import os
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parent.parent


def test_rendering_parsing_and_help_import_nothing_heavy():
    program = """
import contextlib, sys
from harmony_guard import parse, render
from harmony_guard.cli import main
spec = render({"input": "Hello"}).spec
assert parse("<|channel|>final<|message|>Hi<|return|>", spec).content == "Hi"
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


def test_importing_the_guard_leaves_cuda_alone_so_that_a_process_can_fork():
    program = """
import torch
def initialise():
    raise SystemExit("CUDA was initialised")
torch._C._cuda_getDeviceCount = initialise
from harmony_guard import Guard
Guard()
"""
    env = {k: v for k, v in os.environ.items() if k != "PYTORCH_NVML_BASED_CUDA_CHECK"}
    # Without a driver NVML cannot count, and torch would fall back on the call in question.
    program = program.replace("from harm", "torch.cuda._device_count_nvml = lambda: 0\nfrom harm")
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=env
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_no_class_name_means_two_things():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "harmony_guard").rglob("*.py"))
    classes = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    counts = Counter(node.name for node in classes if not node.name.startswith("_"))
    assert [name for name, count in counts.items() if count > 1] == ["HarmonyLogitsProcessor"]


def test_a_name_with_an_underscore_is_used_in_its_own_module_only():
    def private_names(path):
        defined, used = set(), set()
        for node in ast.walk(ast.parse(path.read_text())):
            name = getattr(node, "attr", None) or getattr(node, "id", getattr(node, "name", None))
            if isinstance(node, ast.ImportFrom) and not node.module.startswith("harmony_guard"):
                defined.update(each.name for each in node.names)
            is_use = isinstance(node, ast.alias) or type(getattr(node, "ctx", None)) is ast.Load
            if name and name.startswith("_") and not name.endswith("_"):
                (used if is_use else defined).add(name)
        return defined, used - defined

    found = {path: private_names(path) for path in (ROOT / "harmony_guard").rglob("*.py")}
    ours = set().union(*(defined for defined, _ in found.values()))
    assert "_stages" in ours
    assert {path.name: names & ours for path, (_, names) in found.items() if names & ours} == {}
