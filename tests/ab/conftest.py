import pytest

from harmony_guard.ab import client
from harmony_guard.connection import KEY_VARIABLE


@pytest.fixture(autouse=True)
def no_waiting_and_no_key(monkeypatch):
    monkeypatch.setattr(client, "BACKOFF_SECONDS", (0, 0, 0))
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
