"""A `Value` is what a test computed in one run: a golden, a watched call or a side of a check."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pytest_numgold.compare.values import Comparison
from pytest_numgold.environment.fields import Environment
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.dtypes import Array, dtype_name
from pytest_numgold.values.encoding import digest
from pytest_numgold.values.leaf import Leaf, gather

# By the path of an array, these mark the elements that are left out of it.
Masks = Mapping[str, Array]


class ValueId(NamedTuple):
    """This names one value in every version."""

    test: int  # the place of its test and width among those of the session
    name: str


class Asserted(NamedTuple):
    """This is what an assertion adds to its value: its rules, and its arrays in a stored form."""

    capture: StagedCapture
    staged: Golden
    comparison: Comparison


@dataclass(frozen=True)
class Value:
    """A value is compared by the digests of its parts. Their arrays are read only for a verdict."""

    digests: Mapping[str, str]  # by each part's path
    load: Callable[[str], Array] | None = None  # by a digest, for a watched call that kept arrays
    asserted: Asserted | None = None
    environment: Environment | None = None
    is_shared: bool = False  # it was computed in a fixture that tests share

    @classmethod
    def of_assertion(cls, asserted: Asserted) -> "Value":
        capture = asserted.capture
        digests = capture.digests or {x.path: x.digest for x in capture.entry.arrays}
        return cls(digests, asserted=asserted, environment=capture.environment)

    @property
    def may_vary(self) -> bool:
        """Tell whether its assertion or its golden says that its bits aren't expected to repeat."""
        return self.asserted is not None and not self.asserted.capture.digests

    def without(self, left_out: Container[str], masks: Masks | None = None) -> "Value":
        """Return the value without some of its parts, and with zeros for some elements."""
        digests = {path: x for path, x in self.digests.items() if path not in left_out}
        if not (masks and (load := self.load)):
            return replace(self, digests=digests)
        masked = {}
        for path in masks.keys() & digests.keys():
            array = load(digests[path])
            if array.shape == masks[path].shape and array.dtype.kind != "O":
                array = np.where(masks[path], np.zeros((), array.dtype), array)
                digests[path] = digest(Leaf(array, dtype_name(array.dtype)))
                masked[digests[path]] = array
        return replace(self, digests=digests, load=lambda x: masked[x] if x in masked else load(x))

    def differing_parts(self, other: "Value") -> set[str]:
        """Return the paths with other bits."""
        if self.digests == other.digests:
            return set()
        paths = self.digests.keys() | other.digests.keys()
        return {x for x in paths if self.digests.get(x) != other.digests.get(x)}

    def array(self, path: str, like: "Value") -> Array | None:
        """Read one of its arrays as `arrays` does, or return None if it has no such array."""
        if path not in self.digests or not (self.load or self.asserted):
            return None
        return replace(self, digests={path: self.digests[path]}).arrays(like)[path]

    def arrays(self, like: "Value") -> dict[str, Array]:
        """Read its arrays, aligned to those of `like` where its assertion has a rule for that."""
        if self.load:
            return {path: self.load(x) for path, x in self.digests.items()}
        assert self.asserted and like.asserted
        comparison = self.asserted.comparison
        sources, references = self.asserted.staged.sources, like.asserted.staged.references
        arrays = {}
        for path in self.digests:
            source = sources[path]
            if path in references and references[path].source.shape == source.shape:
                source, _ = comparison.aligned(sources, references, path)
            arrays[path] = gather(source)
        return arrays
