"""Running trials on a server, and checking that each arm takes effect."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import httpx

from harmony_guard.ab import wire
from harmony_guard.ab.client import generate, send_once
from harmony_guard.ab.outcome import Outcome, holds
from harmony_guard.ab.plan import Arm, Settings, Trial
from harmony_guard.ab.workload import Case, ask
from harmony_guard.connection import Connection, UnusableServerError
from harmony_guard.errors import CommandError
from harmony_guard.parsing.tokens import spell
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, encode_text

_CHAT = "/v1/chat/completions"
_MESSAGES_MAX_TOKENS = 4096
"""For a request that sets none, since Messages requires it."""
_PROBE_TOOL = {"name": "wave", "description": "Wave.", "parameters": {"type": "object"}}
_PROBE = ask(
    "Hello!", tools=[{"type": "function", "function": _PROBE_TOOL}], max_tokens=16, temperature=0
)
_NO_MASK = {
    Arm.STRICT_TOOLS: "start vLLM with --enable-auto-tool-choice --tool-call-parser openai",
    Arm.STOCK_PROMPT: "run `harmony-guard doctor` on the server",
    Arm.GUARD: "run `harmony-guard doctor` on the server",
}


def find_model(server: Connection, name: str | None) -> tuple[str, str]:
    """The model's served name, and the checkpoint behind it if the server tells."""
    served = server.models()
    name = name or next(iter(served))
    if name not in served:
        names = ", ".join(served)
        raise CommandError(f"choose with --model one of the models that the server has: {names}")
    return name, served[name]


class RemoteModel:
    def __init__(self, server: Connection, settings: Settings) -> None:
        self._server, self._settings = server, settings
        self._upstream = server.engine_behind_gateway()
        # Without a salt, later arms would find each prompt in the prefix cache, and seem faster.
        # But several salts would cost llama.cpp's other clients their cache, also after the run.
        self._salt = None if self._upstream == "llama.cpp" else secrets.token_hex(8)
        self._is_checked = False

    def engine(self) -> str | None:
        if self._upstream:
            return f"{self._upstream} behind the gateway"
        with suppress(UnusableServerError, LookupError):
            return f"vLLM {self._server.json(self._server.send('/version'))['version']}"
        return None

    def check(self, arms: Sequence[Arm]) -> list[str]:
        for arm in arms:
            outcome = self._probe(arm, _PROBE)
            if (error := outcome.error) is not None:
                hint = ". Or pass --sampling-policy" if "guard's sampling" in error else ""
                raise CommandError(f"a test request in arm {arm} failed: {error}{hint}")
            if max(outcome.token_ids or [0]) < FIRST_SPECIAL:
                raise CommandError("this model writes no Harmony markers; is it gpt-oss?")
        self._is_checked = True
        return [
            f"The mask in {arm} could not be confirmed: the test for it needs logit_bias, "
            "which this server refuses, ignores, or overrules even in mode off."
            for arm in arms
            if arm.is_masked and not self._confirm_mask(arm)
        ]

    def run_trials(
        self, arm: Arm, trials: Sequence[Trial], record: Callable[[Trial, Outcome], None]
    ) -> None:
        waiting = iter(trials)

        async def work(http: httpx.AsyncClient) -> None:
            for trial in waiting:
                outcome = await self._send(http, arm, trial.request)
                if outcome.error is None:
                    self._verify(arm, outcome)
                record(trial, outcome)
                if outcome.undelivered and not await self._is_up(http, arm):
                    raise CommandError(
                        f"the server is down ({outcome.error}). No arm is "
                        "blamed for that. Once it is up again, the same command resumes"
                    )

        async def run_workers() -> None:
            async with self._server.open() as http, asyncio.TaskGroup() as workers:
                for _ in range(min(self._settings.concurrency, len(trials))):
                    workers.create_task(work(http))

        try:
            asyncio.run(run_workers())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _confirm_mask(self, arm: Arm) -> bool:
        """No turn opens with a plain word, so a mask must stop one that `logit_bias` forces."""
        word = encode_text("apple")[0]
        forced = _PROBE | {"logit_bias": {str(word): 100}}
        free, masked = (self._probe(each, forced).token_ids for each in (Arm.OFF, arm))
        if masked and masked[0] == word:
            raise CommandError(
                f"arm {arm} has no effect: the server let a turn open with a plain word. "
                f"Leave it out of --arms, or {_NO_MASK[arm]}"
            )
        if not free and not arm.is_stock:  # llama.cpp answers such a turn with a 500.
            free = self._probe(Arm.REPAIR, forced).token_ids
        return bool(masked and free and free[0] == word)

    def _probe(self, arm: Arm, request: dict[str, Any]) -> Outcome:
        outcomes, trial = [], Trial(0, Case(request), request)
        self.run_trials(arm, [trial], lambda _, outcome: outcomes.append(outcome))
        return outcomes[0]

    async def _is_up(self, http: httpx.AsyncClient, arm: Arm) -> bool:
        """Whether the test request, which worked before the run, still does."""
        if not self._is_checked:
            return True
        reply = await send_once(self._server, http, _CHAT, self._body(arm, _PROBE))
        return reply.outcome.error is None

    def _body(self, arm: Arm, request: dict[str, Any]) -> dict[str, Any]:
        body = wire.in_arm(request, arm, self._settings.sampling_policy)
        body = {name: value for name, value in body.items() if name != "cache_salt"}
        salt = {"cache_salt": f"{self._salt}-{arm}"} if self._salt else {}
        return body | {"model": self._settings.model} | salt

    async def _send(self, http: httpx.AsyncClient, arm: Arm, request: dict[str, Any]) -> Outcome:
        async def post(path: str, body: dict[str, Any]) -> wire.Received:
            attempt = partial(send_once, self._server, http, path, body)
            return await generate(attempt, partial(self._is_up, http, arm))

        settings, body = self._settings, self._body(arm, request)
        if settings.api == "messages":
            body.setdefault("max_tokens", _MESSAGES_MAX_TOKENS)
        chat = body | {"return_token_ids": True, "stream": settings.stream}
        if settings.api == "chat":
            usage = {"stream_options": {"include_usage": True}} if settings.stream else {}
            return (await post(_CHAT, chat | usage)).outcome

        try:
            body = wire.translate(body, settings.api) | {"stream": settings.stream}
        except SpecError as error:
            raise CommandError(
                f"a request cannot be sent with --api {settings.api}: {error}"
            ) from None
        first = await post(f"/v1/{settings.api}", body)
        if first.always_cut:
            # Stock vLLM drops the connection when it cannot stream a turn. If the replay gets
            # through, the network is not to blame, and to drop the trial would hide that turn.
            first.outcome.error, first.outcome.status = "the server broke off the stream", 200
        if first.outcome.undelivered:
            return first.outcome
        second = await post(_CHAT, chat | {"stream": False})
        return _with_replayed_ids(first, second)

    def _verify(self, arm: Arm, outcome: Outcome) -> None:
        report = outcome.report or {}
        mode = (
            arm.mode if report.get("stood_down") and arm.mode == Arm.GUARD else report.get("mode")
        )
        if mode is None and not arm.is_stock:
            raise CommandError(
                f"the server ignores the harmony_guard flag: a reply in arm {arm} has no report. "
                "Install harmony-guard beside vLLM and restart it, or use --arms off,strict-tools"
            )
        if mode != (None if arm.is_stock else arm.mode):
            raise CommandError(
                f"the server ignores the harmony_guard flag: arm {arm} ran in mode {mode!r}. "
                "Does a proxy drop `vllm_xargs`?"
            )
        if report.get("sampling") and not self._settings.sampling_policy:
            raise CommandError(
                f"the server changed the sampling in arm {arm}; pass --sampling-policy"
            )
        if outcome.token_ids is None and outcome.replay is None:
            raise CommandError(
                "the server returns no token ids, so turns cannot be graded. "
                "It must be vLLM or the gateway, and a proxy must pass `return_token_ids` on. "
                "With llama.cpp or SGLang behind the gateway, arm off needs --no-stream"
            )


def _with_replayed_ids(first: wire.Received, second: wire.Received) -> Outcome:
    """Only chat has token ids, so they come from the same seeded request, sent as chat.

    A replay that differs is still a fair sample of the arm. To drop it would favour short turns.
    """
    retries = first.outcome.retries + second.outcome.retries
    if second.outcome.undelivered:
        return replace(second.outcome, retries=retries)
    if first.outcome.error is None and second.outcome.error is not None:
        first.outcome.replay_error = f"HTTP {second.outcome.status}: {second.outcome.error}"
    ids = second.outcome.token_ids
    same = (
        ids is not None
        and first.prompt_tokens == second.prompt_tokens
        and first.outcome.output_tokens == second.outcome.output_tokens
        and holds(spell(ids), first.text)
    )
    return replace(
        first.outcome,
        token_ids=ids,
        finish_reason=second.outcome.finish_reason,
        replay="same" if same else "different",
        retries=retries,
    )
