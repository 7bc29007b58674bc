"""The loop of both `chat` functions: generate for every turn, and again for those that go on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from harmony_guard.decoding.effect import Effect
from harmony_guard.decoding.sampling import Change
from harmony_guard.engines.conversations import Conversations, Start
from harmony_guard.parsing import Turn
from harmony_guard.serving.checker import Intervention, MaskStatus
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.stops import Stops


class Sampled(NamedTuple):
    """One generation, exactly as the model read and wrote it. Its fields are as in `Reply`."""

    prompt_token_ids: Sequence[int]
    token_ids: list[int]
    masked: list[bool]
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    turn: Turn
    token_ids: list[int]
    """As they were sampled, with the stop token, less any withheld call."""
    finish_reason: str
    """`stop`, `tool_calls` or `length`, or the engine's `abort` or `error`."""
    sampling_changes: Mapping[str, Change]
    reasoning_cut: bool
    """Whether the budget closed or skipped the reasoning."""
    effect: Effect | None
    """None unless the turn was guarded and measured. It covers the turn up to any retry."""
    interventions: Sequence[Intervention] = ()
    """A mask on every step shows only withheld calls, and where reasoning was closed."""
    withheld_tokens: int = 0
    """Those of withheld calls: sampled, but not in `token_ids`."""
    prompt_faults: Sequence[Mapping[str, Any]] = ()
    """Each with its `kind`, and whether it was `fixed`."""
    stood_down: str | None = None
    """Why the turn ran without the mask, or lost it."""
    prompt_token_ids: Sequence[int] = ()
    masked: Sequence[bool] = ()
    """For each of `token_ids`: whether it was drawn under the mask."""
    logprobs: list[float] | None = None
    """Of each of `token_ids`, if asked for. That of a masked one is among the legal tokens."""
    top_logprobs: list[dict[int, float]] | None = None
    generations: Sequence[Sampled] = ()
    """Several after a retry, whose prompt holds the withheld call and the error for it."""


class Rollout:
    """One turn. An engine runs `next` and passes the result to `take`, until there is a `reply`."""

    def __init__(
        self, start: Start, choice: int, context: int, changes: Mapping[str, Change], stops: Stops
    ) -> None:
        self.start, self.choice, self.next = start, choice, start.generation
        self.reader = TurnReader(self.next.plan, self.next.prompt, stops)
        self.effect: Effect | None = None
        self.reply: Reply | None = None
        self._context, self._changes = context, changes
        self._generations: list[Sampled] = []
        self._starts: list[int] = []
        """The position in the turn at which each of those begins."""

    def take(self, sampled: Sampled, status: MaskStatus, finish_reason: str) -> None:
        reader = self.reader
        self._generations.append(sampled)
        self._starts.append(len(reader.tokens))
        reader.feed(sampled.token_ids)
        following = reader.end_generation(status, self._context)
        if following and finish_reason in ("stop", "length"):
            self.next = following
            return
        reader.finish(ended=bool(reader.stops.matched))
        if finish_reason in ("stop", "length"):
            finish_reason = reader.finish_reason(finish_reason == "stop").value
        if stop := reader.stops.dropped:
            last = reader.turn.messages[-1]
            reader.turn.messages[-1] = replace(last, text=last.text.removesuffix(stop))
        self.reply = Reply(
            turn=reader.turn,
            token_ids=reader.tokens,
            finish_reason=finish_reason,
            sampling_changes=self._changes,
            reasoning_cut=reader.reasoning_cut,
            effect=self.effect,
            interventions=reader.interventions,
            withheld_tokens=reader.sampled - len(reader.tokens),
            prompt_faults=self.start.faults,
            stood_down=reader.plan.stood_down or reader.failure,
            prompt_token_ids=self.start.generation.prompt,
            masked=self._join("masked", lambda _: True),
            logprobs=self._join("logprobs", lambda _: 0.0),
            top_logprobs=self._join("top_logprobs", lambda token: {token: 0.0}),
            generations=self._generations,
        )

    def _join(self, column: str, if_forced: Callable[[int], Any]) -> Any:
        """The turn has the start of each generation. The gate may have replaced some tokens."""
        tokens, joined = self.reader.tokens, []
        for sampled, (start, end) in zip(
            self._generations, pairwise([*self._starts, len(tokens)]), strict=True
        ):
            if (values := getattr(sampled, column)) is None:
                return None
            kept = self.reader.kept(zip(sampled.token_ids, values, strict=True), start)
            for token, (drawn, value) in zip(tokens[start:end], kept, strict=False):
                joined.append(value if token == drawn else if_forced(token))
        return joined


def roll_out(
    conversations: Conversations,
    choices: int,
    changes: Mapping[str, Change],
    generate: Callable[[Sequence[Rollout], bool], None],
    stops: Stops | None = None,
) -> list[Reply]:
    """`generate` runs the next generation of each rollout. It is told whether they are retries."""
    running = rollouts = [
        Rollout(start, choice, conversations.context, changes, stops or Stops())
        for start in conversations.starts
        for choice in range(choices)
    ]
    while running:
        generate(running, running is not rollouts)
        running = [each for each in running if each.reply is None]
    return [each.reply for each in rollouts if each.reply]
