"""A lineage says which tensors each tensor of a run was computed from.

The two values of `assert_agrees` start from inputs that were rounded once for both. A run in
float64 has to round those too, or their error would count as each value's own, and hide it.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from pytest_numgold.runtime.operators import Call, intercepted, is_inexact, is_plain, uncompiled

# This gives the fingerprints of the tensors that each was computed from, by its own.
Lineage = dict[str, set[str]]


def fingerprint(numbers: Any) -> str:
    """Return a digest of a tensor or an array that depends on neither its dtype nor its shape."""
    if not isinstance(numbers, np.ndarray):
        if not (is_plain(numbers) and is_inexact(numbers)):
            return ""
        wide = numbers.detach().cdouble() if numbers.is_complex() else numbers.detach().double()
        numbers = wide.numpy(force=True)
    dtype = complex if numbers.dtype.kind == "c" else float
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(numbers, dtype).tobytes())


class Tracing:
    """This context manager gives the lineage of the tensors that are computed inside it."""

    def __enter__(self) -> Lineage:
        self._lineage: Lineage = {}
        self._stack = ExitStack()
        self._stack.enter_context(uncompiled())
        self._stack.enter_context(intercepted(self._run))
        return self._lineage

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _run(self, call: Call) -> Any:
        parents = set(map(fingerprint, call.inputs)) - {""}
        returned = call.run()
        # Many unrelated steps give zeros or ones, so such a tensor must not join their lineages.
        for result in call.results(returned):
            if is_plain(result) and is_inexact(result) and not _is_uniform(result):
                self._lineage.setdefault(fingerprint(result), set()).update(parents)
        return returned


def _is_uniform(tensor: Any) -> bool:
    return tensor.numel() > 1 and bool(tensor.eq(tensor.flatten()[0]).all())


def shared_inputs(
    lineage: Lineage, first: Iterable[NDArray[Any]], second: Iterable[NDArray[Any]]
) -> set[str]:
    """Return the fingerprints of the tensors that two groups of results both descend from."""
    return _ancestors(lineage, first) & _ancestors(lineage, second)


def _ancestors(lineage: Lineage, results: Iterable[NDArray[Any]]) -> set[str]:
    pending = [fingerprint(result) for result in results]
    found = set(pending)
    while pending:
        parents = lineage.get(pending.pop(), set()) - found
        found |= parents
        pending += parents
    return found
