"""The plan and the guard that alike requests share in the engine."""

from collections.abc import Hashable, Sequence
from threading import Lock

from harmony_guard.decoding.guard import Guard, fork
from harmony_guard.engines.vllm.channels import Ticket
from harmony_guard.protocol import forms
from harmony_guard.protocol.errors import PromptError, SpecError
from harmony_guard.protocol.prompt import opens_turn
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.serving import log
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.review import is_quick


def sharing_key(ticket: Ticket, prompt: Sequence[int], room: int) -> Hashable | None:
    """The same for the choices of one request, and for new turns that were planned alike."""
    if ticket.spec and opens_turn(prompt):
        return ticket.settings, ticket.spec, ticket.earlier_messages, room
    return ticket.parent


class Turns:
    """Reads the prompt and the tools once, and gives each request a copy of the guard."""

    def __init__(self, plan: Plan, prompt: Sequence[int]) -> None:
        self.plan, self._prompt = plan, prompt
        self.is_slow = not (is_quick(plan) and plan.lead.is_fresh)
        self._lock = Lock()
        self._first: tuple[Guard | None, str | None] | None = None

    def new_guard(self) -> tuple[Guard | None, str | None]:
        """A request's guard, and why it does not cover the whole turn. Raises SpecError."""
        try:
            with self._lock:
                guard, failure = self._first = self._first or self._compile()
        except SpecError:
            raise
        except Exception as error:  # It is not kept, so the next request tries again.
            log.warn_of_error("compile", error)
            return None, "compile"
        return guard and fork(guard), failure

    def _compile(self) -> tuple[Guard | None, str | None]:
        spec = self.plan.guarded_spec
        assert spec is not None
        try:
            return Guard(spec, prompt=self._prompt, open_recipient=self.plan.opens_recipient), None
        except PromptError as error:
            log.warn("bad_prefill", f"a request runs unmasked: {error}")
        if spec.answer_constraint is None:
            return None, "bad_prefill"
        # The client's own constraint must still hold: on the new text, as in stock vLLM.
        answer = TurnSpec(response_format=spec.answer_constraint.to_response_format())
        answer._is_lenient = spec._is_lenient
        return Guard(answer, prompt=forms.write_header(forms.Channel.FINAL)), "bad_prefill"
