"""A test module calls this function with the operands of each comparison in an `assert`."""


def operands(*values: object) -> None:
    """Do nothing. The watcher hears of the call, and a compiler that traces it finds no work."""
