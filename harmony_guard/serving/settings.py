"""The server's settings, and what a request may change of them."""

import os
import reprlib
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from harmony_guard.decoding.sampling import SamplingPolicy
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.policy import Unoffered

NAME = "harmony_guard"
"""The name of the backend, of the flag in `vllm_xargs` and of the report."""
SPEC_KEY = "harmony_guard_spec"
"""In `vllm_xargs`: the arguments of a `TurnSpec`, as JSON text."""

_STOCK_BACKENDS = ("auto", "guidance", "lm-format-enforcer", "outlines", "xgrammar")


class Mode(StrEnum):
    GUARD = "guard"
    REPAIR = "repair"
    OFF = "off"


class MaskPolicy(StrEnum):
    ON_DEMAND = "on-demand"
    ALWAYS = "always"


class PromptPolicy(StrEnum):
    """What becomes of the faults that stock vLLM's prompt would have."""

    FIX = "fix"
    REPORT = "report"


class Unenforceable(StrEnum):
    """What becomes of a request with a part that no mask can enforce."""

    REPORT = "report"
    REJECT = "reject"


def _mode(value: Any) -> Mode:
    # vLLM turns true and false in `vllm_xargs` into 1 and 0.
    spelled = str(value).lower() if isinstance(value, str | int) else ""
    flags = {"true": Mode.GUARD, "1": Mode.GUARD, "false": Mode.OFF, "0": Mode.OFF}
    return flags.get(spelled) or Mode(spelled)


def _reserve(value: Any) -> int | None:
    if value in ("auto", "off"):
        return None if value == "auto" else 0
    if not str(value).isdecimal():
        raise ValueError
    return int(value)


# setting: (its key in `vllm_xargs`, its reader, the values that the reader takes)
_SETTINGS: dict[str, tuple[str, Callable[[Any], Any], str]] = {
    "mode": (NAME, _mode, '"guard", "repair", "off", true or false'),
    "sampling": (f"{NAME}_sampling", SamplingPolicy, '"clamp", "pin" or "off"'),
    "reserve": (f"{NAME}_reserve", _reserve, '"auto", "off" or a number of tokens'),
    "mask": (f"{NAME}_mask", MaskPolicy, '"on-demand" or "always"'),
    "unoffered": (f"{NAME}_unoffered", Unoffered, '"retry", "deliver" or "steer"'),
    "unenforceable": (f"{NAME}_unenforceable", Unenforceable, '"report" or "reject"'),
    "prompt": (f"{NAME}_prompt", PromptPolicy, '"fix" or "report"'),
}
XARGS = {key: setting for setting, (key, _, _) in _SETTINGS.items()}


def _read(setting: str, value: Any, source: str) -> Any:
    _, reader, good_values = _SETTINGS[setting]
    try:
        return reader(value)
    except ValueError:
        raise SpecError(f"{source} is {reprlib.repr(value)}; use {good_values}") from None


class GuardSettings(NamedTuple):
    mode: Mode = Mode.OFF
    sampling: SamplingPolicy = SamplingPolicy.CLAMP
    reserve: int | None = None
    """`TurnSpec`'s `answer_reserve`."""
    mask: MaskPolicy = MaskPolicy.ON_DEMAND
    unoffered: Unoffered = Unoffered.RETRY
    unenforceable: Unenforceable = Unenforceable.REPORT
    prompt: PromptPolicy | None = None
    """None goes by the mode."""
    overrides: frozenset[str] = frozenset(_SETTINGS)
    """Which of the above a request may change."""

    @classmethod
    def from_environment(cls, default_mode: Mode) -> "GuardSettings":
        """Raises SpecError for a bad value, which should stop the server."""
        values: dict[str, Any] = {"mode": default_mode}
        for setting in _SETTINGS:
            variable = f"HARMONY_GUARD_{setting.upper()}"
            if value := os.environ.get(variable):
                values[setting] = _read(setting, value, variable)
        if listed := os.environ.get("HARMONY_GUARD_OVERRIDES"):
            values["overrides"] = frozenset(map(str.strip, listed.split(","))) - {"none"}
            if not values["overrides"] <= _SETTINGS.keys():
                raise SpecError(
                    f'HARMONY_GUARD_OVERRIDES is {listed!r}; use "none", or any of '
                    f"{','.join(_SETTINGS)} with commas between them"
                )
        return cls(**values)

    @property
    def fixes_prompt(self) -> bool:
        return self._in_effect("prompt") is PromptPolicy.FIX

    def _in_effect(self, setting: str) -> Any:
        if setting == "prompt" and self.prompt is None:
            return PromptPolicy.FIX if self.mode is Mode.GUARD else PromptPolicy.REPORT
        return getattr(self, setting)

    def with_values(self, **values: Any) -> "GuardSettings":
        """None keeps a setting as it is. Raises SpecError for a bad value."""
        given = {name: _read(name, v, name) for name, v in values.items() if v is not None}
        return self._replace(**given)

    def describe(self) -> str:
        """For the log."""
        values = {setting: self._in_effect(setting) for setting in _SETTINGS if setting != "mode"}
        return ", ".join(f"{key}={'auto' if v is None else v}" for key, v in values.items())

    def for_request(self, xargs: Mapping[str, Any] | None) -> "GuardSettings":
        """Raises SpecError for a bad value, or for a change that the operator has forbidden."""
        settings = self
        for key, given in (xargs or {}).items():
            if given is None or (setting := XARGS.get(key)) is None:
                continue
            value = _read(setting, given, f"vllm_xargs.{key}")
            if value != self._in_effect(setting) and setting not in self.overrides:
                raise SpecError(
                    f"this server does not let a request change harmony-guard's {setting}; "
                    "see HARMONY_GUARD_OVERRIDES"
                )
            settings = settings._replace(**{setting: value})
        return settings


def with_mode_flag(xargs: Mapping[str, Any] | None, fields: Mapping[str, Any]) -> dict[str, Any]:
    """`xargs`, with the mode that a request's `guided_decoding` fields ask for, if they do."""
    flags = {f"vllm_xargs.{NAME}": (xargs or {}).get(NAME)}
    backends = {"guided_decoding_backend": fields.get("guided_decoding_backend")}
    if isinstance(guided := fields.get("guided_decoding"), Mapping):
        backends["guided_decoding.backend"] = guided.get("backend")
    else:
        flags["guided_decoding"] = guided

    modes = {_read("mode", flag, source) for source, flag in flags.items() if flag is not None}
    for source, backend in backends.items():
        if backend == NAME:
            modes.add(Mode.GUARD)
        # Old clients still name vLLM's own backends here, and stock vLLM ignores them.
        elif backend is not None and str(backend).partition(":")[0] not in _STOCK_BACKENDS:
            raise SpecError(f'{source} is {reprlib.repr(backend)}; use "{NAME}"')
    if len(modes) > 1:
        raise SpecError(f"the request asks for the modes {' and '.join(sorted(modes))}; choose one")
    return {**(xargs or {}), **({NAME: modes.pop().value} if modes else {})}
