"""The packages and the environment of this Python."""

import os
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from harmony_guard.doctor.findings import Finding, Status
from harmony_guard.engines.vllm import compat
from harmony_guard.protocol.errors import SpecError
from harmony_guard.serving.settings import NAME, GuardSettings, Mode

_SHOWN = ("vllm", "transformers", "torch", "xgrammar", "llguidance")


def check_install() -> Iterator[Finding]:
    yield from _versions()
    yield _harmony_packages()
    yield from _settings()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> list[Finding]:
    findings = []
    for needed in map(Requirement, metadata.requires("harmony-guard") or ()):
        version, wanted = _version(needed.name), f"{needed.name}{needed.specifier}"
        if version is None and needed.marker:  # An extra.
            continue
        if needed.name == "vllm" and compat.version() > compat.NEWEST:
            findings.append(_newer_vllm(f"vllm {version} is newer than the tested {compat.TESTED}"))
        elif version is None or not needed.specifier.contains(version, prereleases=True):
            state = f"is at {version}" if version else "is not installed"
            message = f"{needed.name} {state}, and harmony-guard needs {wanted}"
            findings.append(Finding(Status.PROBLEM, "versions", message, f"pip install '{wanted}'"))
    summary = ", ".join(f"{name} {_version(name) or 'not installed'}" for name in _SHOWN)
    return findings or [Finding(Status.OK, "versions", summary)]


def _newer_vllm(state: str) -> Finding:
    try:
        compat.check("engine", "api", "worker")
    except RuntimeError as error:
        message = f"{state}, and the guard cannot attach: {error}"
        return Finding(Status.PROBLEM, "versions", message, "install a tested version")
    message = f"{state}. Every start-up check passes, so the guard attaches"
    return Finding(Status.WARNING, "versions", message, "run `harmony-guard demo` to try it")


def _harmony_packages() -> Finding:
    if version := _version("openai-harmony"):
        return Finding(
            Status.PROBLEM,
            "Harmony package",
            f"openai-harmony {version} is installed. It has the same files as oss-harmony, which "
            "vLLM and harmony-guard need, so either one overwrites the other",
            "pip uninstall openai-harmony oss-harmony, then pip install oss-harmony",
        )
    return Finding(Status.OK, "Harmony package", "openai-harmony is not there to clash")


def _settings() -> list[Finding]:
    findings = []
    try:
        GuardSettings.from_environment(Mode.OFF)
    except SpecError as error:
        fix = "correct or unset it: vLLM will not start with it"
        findings.append(Finding(Status.PROBLEM, "environment", str(error), fix))
    plugins = os.environ.get("VLLM_PLUGINS")
    if plugins is not None and NAME not in plugins.split(","):
        message = "VLLM_PLUGINS keeps vLLM from loading the backend"
        findings.append(Finding(Status.WARNING, "environment", message, f"add {NAME} to it"))
    if os.environ.get("VLLM_USE_RUST_FRONTEND") in ("1", "auto"):
        message = "vLLM's Rust front end has no tolerant parser, and refuses the backend's name"
        fix = "unset VLLM_USE_RUST_FRONTEND"
        findings.append(Finding(Status.WARNING, "environment", message, fix))
    return findings or [Finding(Status.OK, "environment", "no setting is in the way")]
