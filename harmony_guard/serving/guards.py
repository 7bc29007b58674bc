"""From a spec and a policy to the guard of one turn, in a server."""

from collections.abc import Sequence
from functools import partial

from harmony_guard.decoding.bodies import constraints_of
from harmony_guard.decoding.fail_open import FailOpenGuard
from harmony_guard.decoding.guard import Guard
from harmony_guard.protocol import forms
from harmony_guard.protocol.errors import PromptError, SpecError
from harmony_guard.protocol.policy import Policy
from harmony_guard.protocol.prompt import opens_turn
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.serving import log


def is_slow(spec: TurnSpec, prompt: Sequence[int]) -> bool:
    """Whether `new_guard` may have something to compile, or a long message to read."""
    return any(constraints_of(spec)) or not opens_turn(prompt)


def new_guard(
    spec: TurnSpec, policy: Policy, prompt: Sequence[int], request_id: str
) -> FailOpenGuard:
    """Raises SpecError. After any other error, the turn runs unmasked."""
    warn = partial(log.warn_of_lost_mask, request_id)
    try:
        return FailOpenGuard(Guard(spec, prompt=prompt, policy=policy), warn)
    except PromptError as error:
        log.warn("bad_prefill", f"a request runs unmasked: {error}")
    except SpecError:
        raise
    except Exception as error:
        log.warn_of_error("compile", error)
        return FailOpenGuard(failure="compile")
    if (answer := spec.answer_constraint) is None:
        return FailOpenGuard(failure="bad_prefill")
    # We took the client's constraint from the engine, which would hold the new text to it.
    spec = TurnSpec(response_format=answer.to_response_format())
    guard = Guard(spec, prompt=forms.write_header(forms.Channel.FINAL), policy=policy)
    return FailOpenGuard(guard, warn, "bad_prefill")
