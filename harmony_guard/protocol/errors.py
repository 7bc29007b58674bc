"""The error for a request that is at fault. Bad model output is a fault, not this."""


class SpecError(ValueError):
    """A turn cannot be guarded as it was specified. The message names the cause."""


class PromptError(SpecError):
    """A prompt ends where the grammar cannot go on."""


class LimitError(SpecError):
    """A request is past one of the stated limits on size."""


class ContextError(LimitError):
    """A prompt leaves no room in the model's context."""

    def __init__(self, length: int, context: int, is_exact: bool = True) -> None:
        super().__init__(  # Clients know an overflow by OpenAI's opening words.
            f"This model's maximum context length is {context} tokens, and the prompt has "
            f"{'' if is_exact else 'at least '}{length}"
        )
        self.lengths = length, context
