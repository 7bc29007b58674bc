"""The error that stops a comparison."""


class RunError(Exception):
    """The message names the cause and the way out. Results that are stored stay stored."""
