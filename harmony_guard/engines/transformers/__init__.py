"""The guard in transformers' `generate`: a logits processor, and one call that does it all."""

from harmony_guard.decoding.effect import Effect, Estimate, well_formed_alone
from harmony_guard.decoding.sampling import Change
from harmony_guard.engines.rollouts import Reply
from harmony_guard.engines.transformers.processor import HarmonyLogitsProcessor
from harmony_guard.engines.transformers.replies import chat
from harmony_guard.serving.checker import Intervention

__all__ = [
    "Change",
    "Effect",
    "Estimate",
    "HarmonyLogitsProcessor",
    "Intervention",
    "Reply",
    "chat",
    "well_formed_alone",
]
