"""These records tie moved values to the places in the code that moved them."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_numgold.capture.value import ValueId
from pytest_numgold.compare.differences import Difference
from pytest_numgold.edits.source import Edit
from pytest_numgold.moved import Judgement, Place
from pytest_numgold.rerun.protocol import Status


class Blame(NamedTuple):
    """These places were judged together, and move these values."""

    places: tuple[Place, ...]
    judgements: dict[ValueId, Judgement]
    edits: frozenset[Edit] = frozenset()  # at those places, unless the base is another Python
    difference: Difference | None = None  # of its worst move, for a page


@dataclass
class Findings:
    """This is what a search for causes has found so far."""

    blames: list[Blame] = field(default_factory=list)
    unexplained: set[ValueId] = field(default_factory=set)  # no place accounts for all their move
    troubles: dict[Status, str] = field(default_factory=dict)  # why some mixes didn't run
    libraries: list[str] = field(default_factory=list)  # that differ in another Python

    def keep_only(self, values: Container[ValueId]) -> None:
        blames = []
        for blame in self.blames:
            if own := {value: x for value, x in blame.judgements.items() if value in values}:
                blames.append(blame._replace(judgements=own))
        self.blames = blames
        self.unexplained = {value for value in self.unexplained if value in values}
