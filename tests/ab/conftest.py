import pytest

from harmony_guard.ab import client


@pytest.fixture(autouse=True)
def no_waiting_and_no_key(monkeypatch):
    monkeypatch.setattr(client, "BACKOFF_SECONDS", (0, 0, 0))
    monkeypatch.delenv(client.KEY_VARIABLE, raising=False)
