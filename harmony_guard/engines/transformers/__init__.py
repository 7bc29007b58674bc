"""The guard in transformers' `generate`: a logits processor, and one call that does it all."""

from harmony_guard.decoding.effect import Effect, Estimate, well_formed_alone
from harmony_guard.engines.transformers.processor import HarmonyLogitsProcessor
from harmony_guard.engines.transformers.replies import Reply, chat

__all__ = ["Effect", "Estimate", "HarmonyLogitsProcessor", "Reply", "chat", "well_formed_alone"]
