"""Whether this engine serves a Harmony model, and with what settings."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from harmony_guard.decoding.guard import warm_up
from harmony_guard.decoding.sampling import RECOMMENDED
from harmony_guard.engines.vllm.channels import EnginePlan
from harmony_guard.engines.vllm.compat.engine import SamplingParams, VllmConfig
from harmony_guard.protocol.vocabulary import TOKENIZER_SIZE, find_mismatch
from harmony_guard.serving import log
from harmony_guard.serving.settings import NAME, GuardSettings, Mode

if TYPE_CHECKING:  # It brings counters, which only a front end keeps.
    from harmony_guard.serving.capture_writer import Capture


class Host(NamedTuple):
    settings: GuardSettings
    max_model_len: int
    is_kv_producer: bool = False
    chosen_sampling: Mapping[str, float] = {}
    """What the operator gave with `--override-generation-config`."""
    capture: "Capture | None" = None
    """Only a front end has one."""

    def settings_for(self, params: SamplingParams, sent: EnginePlan | None) -> GuardSettings:
        return sent.settings if sent else self.settings.for_request(params.extra_args)

    def room(self, prompt: Sequence[int], max_tokens: int | None) -> int:
        left = max(1, self.max_model_len - len(prompt))
        return min(max_tokens or left, left)

    def is_prefill_only(self, max_tokens: int | None, transfer: object) -> bool:
        """Whether a request is the first half of a disaggregated one."""
        hands_over = isinstance(transfer, Mapping) and bool(transfer.get("do_remote_decode"))
        return max_tokens == 1 and (hands_over or self.is_kv_producer)


def inspect_host(config: VllmConfig, tokenizer: Any) -> Host | None:
    """None if the guard cannot work with this model.

    Raises:
        RuntimeError: it cannot, and the operator asked for it.
    """
    is_backend = str(config.structured_outputs_config.backend) == NAME
    settings = GuardSettings.from_environment(Mode.GUARD if is_backend else Mode.OFF)
    problem = _problem(config, tokenizer)
    if problem is None:
        if settings.mode is Mode.GUARD:
            warm_up()
        given = config.model_config.override_generation_config
        chosen = {name: given[name] for name in RECOMMENDED if name in given}
        _log_settings(settings, chosen)
        transfer = config.kv_transfer_config
        is_producer = (
            transfer is not None and transfer.is_kv_producer and not transfer.is_kv_consumer
        )
        return Host(settings, config.model_config.max_model_len, is_producer, chosen)
    if settings.mode is Mode.OFF:
        return None
    raise RuntimeError(
        f"harmony-guard cannot guard {config.model_config.model}: {problem}. To serve it "
        "unguarded, drop --structured-outputs-config.backend and HARMONY_GUARD_MODE"
    )


def _log_settings(settings: GuardSettings, chosen: Mapping[str, float]) -> None:
    start = "harmony-guard: in this process, the default mode is"
    log.logger.info("%s %s (%s)", start, settings.mode, settings.describe())
    changes = settings.sampling.changes(chosen)
    for name, value in chosen.items():
        fate = f"becomes {changes[name].now}" if name in changes else "is kept"
        text = "harmony-guard: under the sampling policy %s, the operator's %s of %s %s"
        log.logger.info(text, settings.sampling, name, value, fate)


def _problem(config: VllmConfig, tokenizer: Any) -> str | None:
    if (model_type := config.model_config.hf_config.model_type) != "gpt_oss":
        return f"its model type is {model_type}, and only gpt_oss writes Harmony"
    if tokenizer is None:
        return "structured output does not work with --skip-tokenizer-init"
    if (width := config.model_config.get_vocab_size()) < TOKENIZER_SIZE:
        return f"it has {width} logits, and Harmony has {TOKENIZER_SIZE} tokens"
    mismatch = find_mismatch(lambda text: tokenizer.encode(text, add_special_tokens=False))
    return mismatch and f"its vocabulary is not Harmony's: {mismatch}"
