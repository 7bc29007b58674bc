import pytest

from tests.gateway import hosting
from tests.gateway.fake import FakeEngine


@pytest.fixture(scope="module")
def _pair():
    engine = FakeEngine()
    with hosting.hosted(engine.app) as engine.url, hosting.gateway(engine.url) as gateway:
        yield engine, gateway


@pytest.fixture
def fake(_pair):
    """The scripted upstream of `gateway`."""
    _pair[0].reset()
    return _pair[0]


@pytest.fixture
def gateway(_pair, fake):
    return _pair[1]


@pytest.fixture
def own_fake():
    """One with no gateway yet."""
    engine = FakeEngine()
    with hosting.hosted(engine.app) as engine.url:
        yield engine
