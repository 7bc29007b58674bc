"""The guards for the turns of one request in the engine."""

from collections.abc import Sequence
from threading import Lock

from harmony_guard.decoding.guard import Guard, fork
from harmony_guard.protocol import forms
from harmony_guard.protocol.errors import PromptError, SpecError
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.serving import log
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.review import is_quick


class Turns:
    """The engine gets each choice as a request of its own. They share this, so that the prompt
    and the tools are read once.
    """

    def __init__(self, plan: Plan, prompt: Sequence[int], is_shared: bool) -> None:
        self.plan, self._prompt, self._is_shared = plan, prompt, is_shared
        self.is_slow = not (is_quick(plan) and plan.lead.is_fresh)
        self._lock = Lock()
        self._first: tuple[Guard | None, str | None] | None = None

    def new_guard(self) -> tuple[Guard | None, str | None]:
        """A choice's guard, and why it does not cover the whole turn. Raises SpecError."""
        with self._lock:
            guard, failure = self._first = self._first or self._compile()
        return fork(guard) if guard and self._is_shared else guard, failure

    def _compile(self) -> tuple[Guard | None, str | None]:
        spec = self.plan.guarded_spec
        assert spec is not None
        try:
            return Guard(spec, prompt=self._prompt, open_recipient=self.plan.opens_recipient), None
        except PromptError as error:
            log.warn("bad_prefill", f"a request runs unmasked: {error}")
        except SpecError:
            raise
        except Exception as error:
            log.warn_of_error("compile", error)
            return None, "compile"
        if spec.answer_constraint is None:
            return None, "bad_prefill"
        # The client's own constraint must still hold: on the new text, as in stock vLLM.
        answer = TurnSpec(response_format=spec.answer_constraint.to_response_format())
        answer._is_lenient = spec._is_lenient
        return Guard(answer, prompt=forms.write_header(forms.Channel.FINAL)), "bad_prefill"
