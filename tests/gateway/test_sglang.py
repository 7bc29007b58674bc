"""SGLang's two routes, on a scripted upstream. `test_engines.py` runs the real one."""

import pytest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from harmony_guard.apis.chat import ChatWriter
from harmony_guard.gateway import sse
from tests.engines.vllm.turns import ANSWER, QUESTION
from tests.gateway import hosting
from tests.gateway.fake import CONTEXT
from tests.judge import ids

CHAT = "/v1/chat/completions"


def as_sglang(fake, **info):
    async def server_info(_):
        return JSONResponse({"max_req_input_len": CONTEXT, **info})

    fake.owner = "sglang"
    fake.app.routes.append(Route("/server_info", server_info))


def test_ids_come_from_the_route_that_sends_each_once(own_fake):
    as_sglang(own_fake)
    with hosting.gateway(own_fake.url) as gateway:
        own_fake.play(ANSWER)
        assert gateway.chat()["choices"][0]["token_ids"] == ids(ANSWER)
    assert own_fake.requests[-1]["top_k"] == -1


@pytest.mark.parametrize("is_incremental", [False, True])
def test_without_them_generate_serves_and_an_abort_keeps_its_cause(own_fake, is_incremental):
    turn, endings = ids(ANSWER), []

    def event(count, reason=None, tokens=turn):
        shown = tokens[count - 1 if is_incremental else 0 : count]
        return {
            "output_ids": shown,
            "meta_info": {"finish_reason": reason, "completion_tokens": count},
        }

    async def generate(request):
        own_fake.requests.append(body := await request.json())
        if not body["stream"]:
            wanted = list(map(int, body["sampling_params"]["logit_bias"]))
            return JSONResponse(event(1, {"type": "length"}, wanted))
        events = [*map(event, range(1, len(turn))), event(len(turn), endings.pop())]
        return Response(ChatWriter.frame(events) + sse.DONE)

    as_sglang(own_fake, incremental_streaming_output=is_incremental)
    own_fake.gives_ids = False
    own_fake.app.routes.append(Route("/generate", generate, methods=["POST"]))
    endings += [{"type": "stop"}] * 2
    with hosting.gateway(own_fake.url) as gateway:
        assert gateway.chat(cache_salt="a")["choices"][0]["token_ids"] == turn
        assert own_fake.requests[-1]["extra_key"] == own_fake.requests[-1]["cache_salt"] == "a"
        endings.append({"type": "abort", "status_code": 503, "message": "The queue is full."})
        response = gateway.post(CHAT, messages=QUESTION)
    assert response.status_code == 503 and "The queue is full." in response.text
