"""The error for a request that is at fault. Bad model output is a fault, not this."""


class SpecError(ValueError):
    """A turn cannot be guarded as it was specified. The message names the cause."""


class PromptError(SpecError):
    """A prompt ends where the grammar cannot go on."""


class LimitError(SpecError):
    """A request is past one of the stated limits on size."""
