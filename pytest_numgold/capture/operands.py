"""A review makes each test module call these functions, with values that it would not see."""


def operands(*values: object) -> None:
    """Do nothing. The watcher hears of the call, and a compiler that traces it finds no work."""


def dropped(result: object, function: str) -> None:
    """Do nothing with the result of a call that is a whole statement."""
