"""The mask on demand, for any host that can drop a token and draw it again.

    sample freely -> check -> legal: pass it on
                           -> illegal: drop it, `redraw` under the mask, `commit`

This is rejection sampling. docs/guard.md has where it differs from a mask on every step.
"""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

from harmony_guard.decoding.fail_open import FailOpenGuard
from harmony_guard.decoding.strays import Stray
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import STOP_TOKENS

MAX_REDRAWS, WITHIN_TOKENS = 8, 64
"""A redraw costs its turn a step or two. After 8 redraws in 64 tokens, the mask stays on."""


class Intervention(NamedTuple):
    kind: str
    position: int
    """The index, among the generated tokens, of the one that was drawn under the mask."""


class MaskStatus(NamedTuple):
    """What only the sampling side knows of a turn."""

    failure: str | None = None
    """Why the turn has lost its mask."""
    interventions: Sequence[tuple[str, int]] = ()
    mask_reason: str | None = None
    """Why the mask stays on, although it was to come on demand."""
    switches: Sequence[int] = ()
    """The positions from which tokens were drawn under the mask, and without it, by turns."""

    def masked(self, length: int) -> list[bool]:
        """For each of so many tokens."""
        return [bisect(self.switches, at) % 2 == 1 for at in range(length)]


class TurnChecker:
    """Decides when one turn needs its mask, and records each time that it did.

    Args:
        always: keep the mask on from the first token.
        mask_reason: do so although the settings ask for it on demand, for this reason.
        min_tokens: no stop token is forced before this many tokens.
        may_stay_on: the host can mask every step, and does so after that many redraws.
    """

    def __init__(
        self,
        guard: FailOpenGuard,
        always: bool,
        mask_reason: str | None = None,
        min_tokens: int = 0,
        may_stay_on: bool = True,
    ) -> None:
        self.guard = guard
        self.always = self.wants_mask = always or mask_reason is not None
        self._mask_reason = mask_reason
        self.interventions: list[Intervention] = []
        self._switches: list[int] = []
        self._min_tokens, self._may_stay_on = min_tokens, may_stay_on
        self._stray: Stray | None = None
        self._position = -1
        """That of the token that is being drawn again."""

    def check(self, tokens: Sequence[int]) -> int:
        """Take tokens that were sampled with no mask. Returns how many of them may stand."""
        count = self.guard.advance(tokens)
        if count < len(tokens) and not self.guard.is_over:
            self._stray = self.guard.diagnose(tokens[count])
            self._position = self.guard.length
            self.guard.note_mended()
        return count if self._stray else len(tokens)

    @property
    def has_strayed(self) -> bool:
        return self._stray is not None

    def redraw(self) -> None:
        """The host will draw the dropped token again."""
        self.wants_mask = True
        recent = (
            self._position - at < WITHIN_TOKENS for _, at in self.interventions[-MAX_REDRAWS:]
        )
        if self._may_stay_on and 1 + sum(recent) >= MAX_REDRAWS:
            self.always, self._mask_reason = True, "redraw_limit"

    def stand_down(self, reason: str) -> None:
        """Let every token pass from here on."""
        self.guard = FailOpenGuard(failure=reason)
        self.always, self.wants_mask, self._stray = False, False, None

    def status(self) -> MaskStatus:
        found, switches = tuple(self.interventions), tuple(self._switches)
        return MaskStatus(self.guard.failure, found, self._mask_reason, switches)

    def mask(self) -> rows.Bitmask | None:
        meant = self._stray and self.guard.length == self._position and self._stray.meant
        if meant and not (meant in STOP_TOKENS and self._position < self._min_tokens):
            return rows.only(meant)
        return self.guard.mask()

    def commit(self, tokens: Sequence[int], masks_header: bool = True) -> None:
        """Take tokens that were sampled under the mask.

        If one is illegal all the same, the parser serves a client better than an error would.
        """
        self._switch(not self.guard.is_over)
        count = self.guard.advance(tokens)
        if self._stray and count:
            self.interventions.append(Intervention(self._stray.kind, self._position))
        self._stray = None
        if count < len(tokens):
            self.guard.abandon()
        if not self.always:
            # One slip in a header tends to bring more, so the mask stays on to its end.
            last = self.interventions[-1].position if self.interventions else -1
            self.wants_mask = masks_header and self.guard.is_in_header_since(last)
            self._switch(self.wants_mask)

    def _switch(self, is_masked: bool) -> None:
        if is_masked != len(self._switches) % 2:
            self._switches.append(self.guard.length)
