import re
from typing import NamedTuple

import pytest

from harmony_guard.cli import main


class Outcome(NamedTuple):
    status: int
    text: str

    def having(self, status):
        """The checks that came out so."""
        return re.findall(rf"^{status} +([^:]+):", self.text, re.MULTILINE)


@pytest.fixture
def doctor(capsys, monkeypatch):
    for variable in ("OPENAI_API_KEY", "VLLM_PLUGINS", "VLLM_USE_RUST_FRONTEND"):
        monkeypatch.delenv(variable, raising=False)

    def run(*arguments):
        capsys.readouterr()
        status = main(["doctor", *map(str, arguments)])
        outcome = Outcome(status, "".join(capsys.readouterr()))
        assert outcome.text.count(" fix: ") == len(outcome.having("(?:PROBLEM|warning|unknown)"))
        return outcome

    return run
