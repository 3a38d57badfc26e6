"""A trace as a value: named points in execution order."""

from pytest_numgold.values.leaf import Leaves


class Points:
    """Named leaves whose order means something, unlike a mapping's."""

    def __init__(self) -> None:
        self.points: dict[str, Leaves] = {}
