"""From a spec and a policy to the guard of each turn that runs under them."""

from collections.abc import Sequence
from threading import Lock

from harmony_guard.decoding.guard import Guard, fork
from harmony_guard.protocol import forms
from harmony_guard.protocol.errors import PromptError, SpecError
from harmony_guard.protocol.policy import Policy
from harmony_guard.protocol.prompt import opens_turn
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.serving import log
from harmony_guard.serving.review import is_quick


class GuardFactory:
    """Reads the prompt and the tools once, and gives each turn a copy of the guard."""

    def __init__(self, spec: TurnSpec, policy: Policy, prompt: Sequence[int]) -> None:
        self._spec, self._policy, self._prompt = spec, policy, prompt
        self.is_slow = not (is_quick(spec) and opens_turn(prompt))
        self.is_constrained = spec.is_constrained or not spec.may_answer
        """Whether stock vLLM would mask it too."""
        self._lock = Lock()
        self._first: tuple[Guard | None, str | None] | None = None

    def new_guard(self) -> tuple[Guard | None, str | None]:
        """A guard, and why it does not cover the whole turn. Raises SpecError."""
        try:
            with self._lock:
                guard, failure = self._first = self._first or self._compile()
        except SpecError:
            raise
        except Exception as error:  # It is not kept, so the next turn tries again.
            log.warn_of_error("compile", error)
            return None, "compile"
        return guard and fork(guard), failure

    def _compile(self) -> tuple[Guard | None, str | None]:
        try:
            return Guard(self._spec, prompt=self._prompt, _policy=self._policy), None
        except PromptError as error:
            log.warn("bad_prefill", f"a request runs unmasked: {error}")
        if (answer := self._spec.answer_constraint) is None:
            return None, "bad_prefill"
        # We took the client's constraint from the engine, which would hold the new text to it.
        spec = TurnSpec(response_format=answer.to_response_format())
        header = forms.write_header(forms.Channel.FINAL)
        return Guard(spec, prompt=header, _policy=self._policy), "bad_prefill"
