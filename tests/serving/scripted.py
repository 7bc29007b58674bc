"""One turn through a plan, a checker and a reader, as every host runs it, with no engine."""

import random

from harmony_guard.decoding.fail_open import FailOpenGuard
from harmony_guard.decoding.guard import Guard
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import STOP_TOKENS
from harmony_guard.serving.checker import TurnChecker
from harmony_guard.serving.planner import TurnRequest, plan
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.retry import Generation
from harmony_guard.serving.settings import GuardSettings, Mode
from tests.engines.vllm.turns import PROMPT
from tests.servers import script
from tests.walks import hostile_token


def serve(*turns, settings=None, prompt=PROMPT, room=2000, always=False, seed=0, **request):
    """Returns the finished reader. There is one script for each generation.

    A model whose token is refused goes on with the next one of its script that is allowed. Past the
    script's end it is hostile.
    """
    request = TurnRequest(settings or GuardSettings(Mode.GUARD), **{"can_retry": True, **request})
    planned = plan(request).for_prompt(script(prompt), room)
    reader, generation = (
        TurnReader(planned, script(prompt)),
        Generation(planned, script(prompt), room),
    )
    scripts, rng = iter(turns), random.Random(seed)
    while generation:
        checker = TurnChecker(FailOpenGuard(_guard(generation), _fail), always)
        wanted, tokens = iter(script(next(scripts, []))), []
        while len(tokens) < generation.room and not set(tokens[-1:]) & set(STOP_TOKENS):
            tokens.append(_sample(checker, wanted, rng))
            reader.feed(tokens[-1:])
        generation = reader.end_generation(checker.status(), 10**5)
    has_stopped = tokens[-1] in STOP_TOKENS
    reader.finish(has_stopped)
    reader.reason = reader.finish_reason(has_stopped)
    return reader


def _guard(generation):
    planned = generation.plan
    spec = planned.guarded_spec
    return spec and Guard(spec, prompt=generation.prompt, policy=planned.policy)


def _sample(checker, wanted, rng):
    if not checker.wants_mask:
        token = next(wanted, None)
        token = hostile_token(rng) if token is None else token
        if checker.check([token]):
            return token
        checker.redraw()
    row = checker.mask()
    token = next((each for each in wanted if rows.allows(row, each)), None)
    token = hostile_token(rng, row) if token is None else token
    checker.commit([token])
    return token


def _fail(reason, error):
    raise AssertionError(reason) from error
