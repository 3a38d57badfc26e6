"""A lineage says which tensors each tensor of a run was computed from.

The two values of `assert_agrees` start from inputs that were rounded once for both. A run in
float64 has to round those too, or their error would count as each value's own, and hide it.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from pytest_numgold.runtime.operators import Call, intercepted, is_inexact, is_plain, uncompiled

# These operators give whatever the memory held before.
_ALLOCATIONS = ("empty", "new_empty")


def fingerprint(numbers: Any) -> str:
    """Return a digest of a tensor or an array that depends on neither its dtype nor its shape."""
    if not isinstance(numbers, np.ndarray):
        if not (is_plain(numbers) and is_inexact(numbers)):
            return ""
        wide = numbers.detach().cdouble() if numbers.is_complex() else numbers.detach().double()
        numbers = wide.numpy(force=True)
    dtype = complex if numbers.dtype.kind == "c" else float
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(numbers, dtype).tobytes())


class _Step(NamedTuple):
    """This says how one tensor came about.

    Equal numbers alone don't make two tensors one, since unrelated steps give ones, or equal sums.
    """

    fingerprint: str
    operator: str = ""
    inputs: tuple[int, ...] = ()


class Lineage:
    """This numbers the tensors of a run, so that the same steps give the same number."""

    def __init__(self) -> None:
        self._numbers: dict[_Step, int] = {}
        # These hold the latest tensor with a fingerprint, at an address and anywhere.
        self._by_address: dict[tuple[int, str], int] = {}
        self._by_fingerprint: dict[str, int] = {}

    def run(self, call: Call) -> Any:
        """Run an operator, and note the step."""
        inputs = tuple(map(self._number_of, _floats(call.inputs)))
        returned = call.run()
        for result in _floats(call.results(returned)):
            digest = fingerprint(result)
            step = _Step(digest, call.name, inputs)
            if call.name.startswith(_ALLOCATIONS):
                step = _Step("")
            number = self._numbers.setdefault(step, len(self._numbers))
            self._by_address[result.data_ptr(), digest] = number
            self._by_fingerprint[digest] = number
        return returned

    def _number_of(self, tensor: Any) -> int:
        digest = fingerprint(tensor)
        if (tensor.data_ptr(), digest) in self._by_address:
            return self._by_address[tensor.data_ptr(), digest]
        if digest in self._by_fingerprint:  # it went through NumPy or a file
            return self._by_fingerprint[digest]
        return self._numbers.setdefault(_Step(digest), len(self._numbers))

    def shared_inputs(
        self, first: Iterable[NDArray[Any]], second: Iterable[NDArray[Any]]
    ) -> set[str]:
        """Return the fingerprints of the tensors that two groups of results both descend from."""
        steps = list(self._numbers)
        shared = self._ancestors(first, steps) & self._ancestors(second, steps)
        return {steps[number].fingerprint for number in shared} - {""}

    def _ancestors(self, results: Iterable[NDArray[Any]], steps: list[_Step]) -> set[int]:
        digests = self._by_fingerprint.keys() & map(fingerprint, results)
        pending = [self._by_fingerprint[digest] for digest in digests]
        found = set(pending)
        while pending:
            parents = set(steps[pending.pop()].inputs) - found
            found |= parents
            pending += parents
        return found


def _floats(tensors: Iterable[Any]) -> list[Any]:
    return [tensor for tensor in tensors if is_plain(tensor) and is_inexact(tensor)]


class Tracing:
    """This context manager gives the lineage of the tensors that are computed inside it."""

    def __enter__(self) -> Lineage:
        lineage = Lineage()
        self._stack = ExitStack()
        self._stack.enter_context(uncompiled())
        self._stack.enter_context(intercepted(lineage.run))
        return lineage

    def __exit__(self, *error: object) -> None:
        self._stack.close()
