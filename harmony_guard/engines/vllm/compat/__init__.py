"""Every name that harmony-guard takes from vLLM, and every difference between its versions.

No other module imports vLLM. Each module here imports what one kind of process needs, and lists
in `USED` each attribute that we read, set, call or wrap: `name`, or `name(first,parameters)`.
`check` looks them all up at start-up, and `make lint` fails on a use that is not listed.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from importlib import import_module, metadata
from typing import Any

from packaging.version import Version

OLDEST, NEWEST = (0, 33), (0, 36)
TESTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)


def version() -> tuple[int, ...]:
    return Version(metadata.version("vllm")).release[:2]


def check(*parts: str) -> None:
    """Raises RuntimeError with the name of the first thing in these modules that has changed."""
    if version() < OLDEST:
        raise RuntimeError(f"vLLM is at {metadata.version('vllm')}")
    for part in parts:
        try:
            used = import_module(f"{__name__}.{part}").USED
        except ImportError as error:
            raise RuntimeError(str(error)) from error
        for owner, entries in used.items():
            for entry in entries.split():
                _check_entry(owner, entry)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method by `wrapper`, which gets the original as its first argument."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    is_class_method = isinstance(owner, type) and inspect.ismethod(stock)
    setattr(owner, name, staticmethod(wrapped) if is_class_method else wrapped)


def _check_entry(owner: type, entry: str) -> None:
    name, _, parameters = entry.removesuffix(")").partition("(")
    if not hasattr(owner, name) and name not in _instance_attributes(owner):
        raise RuntimeError(f"{owner.__name__}.{name} is missing")
    if parameters:
        expected = parameters.split(",")
        found = [
            each for each in inspect.signature(getattr(owner, name)).parameters if each != "self"
        ]
        if found[: len(expected)] != expected:
            raise RuntimeError(f"{owner.__name__}.{name} no longer takes ({parameters})")


def _instance_attributes(owner: type) -> Iterator[str]:
    """Its declared fields, and what its constructors set."""
    for base in owner.__mro__:
        yield from inspect.get_annotations(base)
        if inspect.isfunction(init := inspect.unwrap(base.__init__)):  # type: ignore[misc]
            yield from (op.argval for op in dis.get_instructions(init) if op.opname == "STORE_ATTR")
