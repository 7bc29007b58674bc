"""Whether this engine serves a Harmony model, and with what settings."""

from typing import Any, NamedTuple

from vllm.config import VllmConfig

from harmony_guard.decoding.guard import warm_up
from harmony_guard.engines.vllm.options import NAME, Mode, Options
from harmony_guard.protocol.vocabulary import find_mismatch


class Host(NamedTuple):
    options: Options
    max_model_len: int


def inspect_host(config: VllmConfig, tokenizer: Any) -> Host | None:
    """None if the guard cannot work with this model.

    Raises:
        RuntimeError: it cannot, and the operator asked for it.
    """
    is_backend = str(config.structured_outputs_config.backend) == NAME
    options = Options.from_environment(Mode.GUARD if is_backend else Mode.OFF)
    problem = _problem(config, tokenizer)
    if problem is None:
        if options.mode is Mode.GUARD:
            warm_up()
        return Host(options, config.model_config.max_model_len)
    if options.mode is Mode.OFF:
        return None
    raise RuntimeError(
        f"harmony-guard cannot guard {config.model_config.model}: {problem}. To serve it "
        "unguarded, drop --structured-outputs-config.backend and HARMONY_GUARD_MODE"
    )


def _problem(config: VllmConfig, tokenizer: Any) -> str | None:
    if (model_type := config.model_config.hf_config.model_type) != "gpt_oss":
        return f"its model type is {model_type}, and only gpt_oss writes Harmony"
    if tokenizer is None:
        return "structured output does not work with --skip-tokenizer-init"
    mismatch = find_mismatch(lambda text: tokenizer.encode(text, add_special_tokens=False))
    return mismatch and f"its vocabulary is not Harmony's: {mismatch}"
