"""How a command reports that it cannot do its job."""


class CommandError(Exception):
    """Its arguments are lines that name the cause and the way out. They may quote any text."""

    def __str__(self) -> str:
        return "\n".join(self.args)
