"""Replies and streams of the three APIs, with no server, as the official SDKs' types read them."""

import json

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from harmony_guard.apis.body import dump
from harmony_guard.apis.reply import Failure, Finish, Head, Update
from harmony_guard.apis.routes import MESSAGES, RESPONSES, api_at
from harmony_guard.protocol.vocabulary import STOP_TOKENS
from harmony_guard.serving.planner import TurnRequest, plan
from harmony_guard.serving.prompt import Prompt
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.report import Report
from harmony_guard.serving.settings import GuardSettings, Mode
from tests.engines.vllm.turns import APIS, ask
from tests.field_cases import FIELD_CASES

TYPES = {
    "/v1/chat/completions": (ChatCompletion, ChatCompletionChunk),
    "/v1/responses": (Response, ResponseStreamEvent),
    "/v1/messages": (Message, RawMessageStreamEvent),
}
VALIDATORS = {path: [TypeAdapter(each).validate_python for each in TYPES[path]] for path in TYPES}


class NoServer:
    """Answers every request with these tokens, one at a time."""

    def __init__(self, tokens):
        self._tokens = tokens

    def json(self, path, **body):
        writer, steps = self._read(path, body)
        reply = json.loads(dump(writer.reply(steps)))
        VALIDATORS[path][0](reply)
        return reply

    def stream(self, path, **body):
        writer, steps = self._read(path, body)
        events = [event for step in steps for event in writer.write(step)]
        for event in events:
            VALIDATORS[path][1](event)
        return json.loads(json.dumps(events))

    def _read(self, path, body):
        prompt, report = Prompt(api := api_at(path), body, fix=True), Report(Mode.REPAIR)
        planned = plan(TurnRequest(GuardSettings(Mode.REPAIR), prompt.conversation.offer))
        reader = TurnReader(planned.for_prompt(prompt.tokens, 999), prompt.tokens)
        writer = api.writer(Head("m", prompt.tokens, prompt.conversation))
        steps = [Update(0, reader.feed([token]), [token]) for token in self._tokens]
        events = reader.finish(has_stopped := self._tokens[-1] in STOP_TOKENS)
        report.add_turn(0, reader, writer.id)
        ending = Finish(reader.finish_reason(has_stopped), None, len(steps), report.to_json())
        return writer, [*steps, Update(0, events, [], ending)]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", APIS)
def test_every_field_case_reads_as_the_library_reads_it(api, stream):
    assert len(FIELD_CASES) > 100
    for case in FIELD_CASES:
        case.check(api, ask(NoServer(case.tokens), api, stream, case.tools))


def test_each_agent_is_told_of_an_overflow_in_the_words_that_it_knows():
    failure = Failure(400, "Too long.", (9000, 8192))
    assert MESSAGES.writer.error(failure)["error"] == {
        "type": "invalid_request_error",
        "message": "prompt is too long: 9000 tokens > 8192 maximum",
    }
    created, _, failed = RESPONSES.writer(Head("m", ())).fail(failure)
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
