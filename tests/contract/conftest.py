import pytest

from tests.gateway import hosting


@pytest.fixture(scope="session")
def gateway_to_vllm(plain_server):
    with hosting.gateway(plain_server.url) as gateway:
        yield gateway


@pytest.fixture(params=["plugin", "gateway"])
def host(request, server, gateway_to_vllm):
    return server if request.param == "plugin" else gateway_to_vllm
