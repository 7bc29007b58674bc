"""A run's folder: `run.json` says what is sent, and `outcomes.jsonl` grows as replies come.

They hold the prompts, which may be those of a capture, so only their owner may read any file.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from harmony_guard.ab.bodies import to_chat
from harmony_guard.ab.outcome import Outcome
from harmony_guard.ab.plan import BUILT_IN, Arm, Run
from harmony_guard.ab.workload import Case
from harmony_guard.errors import CommandError
from harmony_guard.files import display_name

FORMAT = 1

Outcomes = dict[tuple[Arm, int], Outcome]
"""By arm and trial number."""

_DAMAGE = (ValueError, TypeError, KeyError, AttributeError)
_RUN, _OUTCOME = TypeAdapter(Run), TypeAdapter(Outcome)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._run, self._outcomes = folder / "run.json", folder / "outcomes.jsonl"

    @contextmanager
    def locked(self) -> Iterator[Self]:
        """Make the folder, and keep other runs out of it."""
        name = display_name(self.folder)
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock", blocking=False):
                yield self
        except Timeout:
            raise CommandError(f"another run is writing to {name}") from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CommandError(f"cannot use {name}: {error.strerror or error}") from None

    def exists(self) -> bool:
        return self._run.exists()

    def load_run(self) -> Run:
        try:
            return _RUN.validate_python(_unversioned(json.loads(self._run.read_bytes()), self._run))
        except _DAMAGE as error:
            cause = repr(error)
            if isinstance(error, ValidationError):
                first = error.errors()[0]
                cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise CommandError(
                f"{display_name(self._run)} is damaged, or is not from `ab`: {cause}"
            ) from None

    def resumed(self, run: Run) -> Run:
        """The run, with the requests as they are stored, since another release may make others.

        Raises CommandError if the folder holds a run whose results would not mix with these.
        """
        if not self.exists():
            return run
        stored = self.load_run()
        was, now = asdict(stored.settings), asdict(run.settings)
        changes = [f"{key} was {was[key]!r}" for key in now if was[key] != now[key]]
        if not stored.workload == run.workload == BUILT_IN:
            changes += [] if _same_cases(stored.cases, run.cases) else ["the workload differs"]
        if changes:
            raise CommandError(
                f"{display_name(self.folder)} holds another run ({'; '.join(changes)}). "
                "Repeat its settings to resume it, or choose another --out"
            )
        return replace(run, cases=stored.cases)

    def begin(self, run: Run) -> None:
        """Start a run, or go on with the stored one."""
        if not self.exists() and self._outcomes.exists():
            raise CommandError(f"{display_name(self._run)} is missing; choose another --out")
        self.write(self._run.name, json.dumps({"format": FORMAT, **asdict(run)}) + "\n")
        with suppress(FileNotFoundError):
            os.close(_private(str(self._outcomes), os.O_RDONLY))
        if (log := self._log()) and not log.endswith(b"\n"):
            self._append("")  # A crash cut the last line short, so end it.

    def clear(self) -> None:
        self._outcomes.unlink(missing_ok=True)
        self._run.unlink(missing_ok=True)

    def add(self, arm: Arm, number: int, outcome: Outcome) -> None:
        record = {"format": FORMAT, "arm": arm, "trial": number, **asdict(outcome)}
        self._append(json.dumps(record, separators=(",", ":")))

    def load_outcomes(self) -> Outcomes:
        """The last outcome of each trial. One on a damaged line counts as not yet sent."""
        outcomes: Outcomes = {}
        for line in self._log().splitlines():
            with suppress(*_DAMAGE):
                fields = _unversioned(json.loads(line), self._outcomes)
                key = Arm(fields.pop("arm")), fields.pop("trial")
                outcome = _OUTCOME.validate_python(fields)
                if earlier := outcomes.get(key):
                    outcome.retries += earlier.retries + 1
                outcomes[key] = outcome
        return outcomes

    def write(self, name: str, text: str) -> Path:
        """Replace a file in one step."""
        draft = self.folder / f".{name}.partial"
        with open(draft, "w", encoding="utf-8", errors="backslashreplace", opener=_private) as file:
            file.write(text)
        return draft.replace(self.folder / name)

    def _log(self) -> bytes:
        return self._outcomes.read_bytes() if self._outcomes.exists() else b""

    def _append(self, line: str) -> None:
        with open(self._outcomes, "a", encoding="ascii", opener=_private) as file:
            file.write(line + "\n")


def _private(path: str, flags: int) -> int:
    descriptor = os.open(path, flags, 0o600)
    with suppress(PermissionError):  # Some file systems have no modes.
        os.fchmod(descriptor, 0o600)  # It may have been there before.
    return descriptor


def _same_cases(stored: list[Case], given: list[Case]) -> bool:
    with suppress(ValueError):
        return list(map(_as_sent, given)) == list(map(_as_sent, stored))
    return False


def _as_sent(case: Case) -> object:
    """As text, since the order of a schema's keys shapes the prompt."""
    request = to_chat(case.request)  # Some releases stored another API's request as it came.
    return case.group, case.expect, {name: json.dumps(value) for name, value in request.items()}


def _unversioned(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    if (version := fields.pop("format")) > FORMAT:
        raise CommandError(
            f"{display_name(path)} has format {version}, and this release reads up to {FORMAT}; "
            "upgrade harmony-guard"
        )
    return fields
