"""A mypy plugin: the plugin may use only those attributes of vLLM's classes that `compat` lists."""

import ast
import re
from functools import cache, partial
from pathlib import Path

from mypy.plugin import Plugin
from mypy.types import Instance, TypeType, get_proper_type

COMPAT = Path(__file__).parents[3] / "harmony_guard/engines/vllm/compat"


@cache
def listed():
    """By class name. Read from the source, since importing vLLM would double mypy's time."""
    found = {}
    for path in sorted(COMPAT.glob("*.py")):
        values = {
            ast.unparse(node.targets[0]): node.value
            for node in ast.parse(path.read_text()).body
            if isinstance(node, ast.Assign)
        }
        if table := values.get("USED"):
            for owner, entries in zip(table.keys, table.values, strict=True):
                nodes = (values.get(getattr(n, "id", None), n) for n in ast.walk(entries))
                text = " ".join(str(n.value) for n in nodes if isinstance(n, ast.Constant))
                found[owner.id] = sorted(re.sub(r"\(.*?\)", "", text).split())
    return found


def _check(name, default, context):
    owner = get_proper_type(context.type)
    owner = owner.item if isinstance(owner, TypeType) else owner
    if "engines/vllm" in context.api.path and isinstance(owner, Instance):
        classes = [base for base in owner.type.mro if base.fullname.startswith("vllm.")]
        declared = any(name in base.names for base in classes)
        if declared and not any(name in listed().get(base.name, ()) for base in classes):
            context.api.fail(f"list {classes[0].name}.{name} in compat", context.context)
    return getattr(context, default)


def _hook(fullname, default):
    if fullname.startswith("vllm.") and not fullname.endswith("__getitem__"):
        return partial(_check, fullname.rpartition(".")[2], default)
    return None


class ListedNames(Plugin):
    def get_attribute_hook(self, fullname):
        return _hook(fullname, "default_attr_type")

    def get_method_hook(self, fullname):
        return _hook(fullname, "default_return_type")

    def report_config_data(self, context):
        return listed() if context.id.startswith("harmony_guard") else None


def plugin(version):
    return ListedNames
