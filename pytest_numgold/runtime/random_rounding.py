"""This probe computes each torch operator in a wider type, and rounds its result at random.

Unlike a rounding mode, that reaches GPUs and 16-bit types.
"""

import math
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from pytest_numgold.runtime.operators import (
    CASTS,
    MOVING,
    Call,
    gives_numbers,
    in_wider_type,
    intercepted,
    is_inexact,
    is_plain,
    is_repeatable,
)

# These parts of a name mark the operators that round. Others, such as `abs`, are exact.
_ROUNDING = re.compile(
    r"add|sub|mul|div|mm|mv|dot|sum|prod|mean|var|std|norm|conv|softmax|attention|exp(?!and)|log"
    r"|sin|cos|tan|pow|sqrt|erf|gelu|silu|sigmoid|linalg|solve|fft"
)
# The temporaries of so many elements fit a level-2 cache.
_PIECE_SIZE = 1 << 15
# These are the multipliers of Fibonacci hashing, by the width of the integers.
_MULTIPLIERS = {64: -0x61C8864680B583EB, 32: -0x61C88647, 16: -0x61C9}


class RandomRounding:
    """This context manager rounds the result of each torch operator up or down at random.

    The choice is a hash of each number and the seed, so that equal numbers stay equal, and no
    generator is touched.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def __enter__(self) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(intercepted(self._run))

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _run(self, call: Call) -> Any:
        inputs = call.inputs
        floats = [x for x in inputs if is_inexact(x)]
        if not (floats and _computes(call) and all(map(is_plain, inputs))):
            return call.run()
        # A scalar doesn't decide the type of a result.
        bits = max(map(_float_bits, [x for x in floats if x.dim()] or floats))
        precise = in_wider_type(call, max(32, 2 * bits)) if bits < 64 else None
        returned = call.run()
        results, written = call.results(returned), call.written
        # Other pivots or indices would not fit the numbers of the wider run.
        if precise and not all(map(_fits, results, precise)):
            return returned
        for result, wide in zip(results, precise or [None] * len(results), strict=True):
            is_input = any(result is x for x in inputs) and not any(result is x for x in written)
            if is_inexact(result) and result.numel() and not is_input:
                self._replace(call, result, wide)
        return returned

    def _replace(self, call: Call, result: Any, wide: Any) -> None:
        import torch

        if result.is_complex():
            if result.is_conj():
                return
            result = torch.view_as_real(result)
            wide = wide if wide is None else torch.view_as_real(wide.resolve_conj())
        if wide is not None and wide.element_size() > result.element_size():
            source = wide.resolve_neg()
            move: Any = partial(self._rounded, dtype=result.dtype)
        elif result.element_size() > 1 and _ROUNDING.search(call.name):
            source = result.resolve_neg()
            move = self._nudged
        else:
            return
        with suppress(RuntimeError):  # a result whose elements share memory
            for target, numbers in _pieces(result, source):
                moved = move(numbers)
                # One sum is far faster than testing each element, and is nearly always finite.
                if not math.isfinite((moved - target).sum()):
                    moved = torch.where(moved.isfinite() & target.isfinite(), moved, target)
                target.copy_(moved)

    def _rounded(self, wide: Any, dtype: Any) -> Any:
        """Round to either neighbour, the nearer the likelier. An exact result stays as it is."""
        import torch

        dropped = round(math.log2(torch.finfo(dtype).eps / torch.finfo(wide.dtype).eps))
        bits, mask = _bits(wide), (1 << dropped) - 1
        rounded = self._hash(bits).bitwise_and_(mask).add_(bits).bitwise_and_(~mask)
        return rounded.view(wide.dtype).to(dtype)

    def _nudged(self, result: Any) -> Any:
        """Move numbers that have no wider type by one step at most. Round ones may be exact."""
        bits = _bits(result)
        step = (self._hash(bits) & 1) - (self._hash(~bits) & 1)
        low_bits = (1 << 2 * result.element_size()) - 1
        return (bits + step * ((bits & low_bits) != 0)).view(result.dtype)

    def _hash(self, bits: Any) -> Any:
        width = 8 * bits.element_size()
        mixed = bits + self.seed
        for _ in range(2):
            mixed *= _MULTIPLIERS[width]
            mixed ^= mixed >> width // 2
        return mixed


def _pieces(result: Any, source: Any) -> Iterable[tuple[Any, Any]]:
    """Cut two tensors of one shape alike, into pieces whose temporaries fit a CPU's cache."""
    if not result.is_cpu or result.numel() <= _PIECE_SIZE:
        return [(result, source)]
    axis = max((x for x in range(result.dim()) if result.shape[x] > 1), key=result.stride)
    step = _PIECE_SIZE * result.shape[axis] // result.numel() or 1
    pairs = zip(result.split(step, axis), source.split(step, axis), strict=True)
    return pairs if step > 1 else (piece for pair in pairs for piece in _pieces(*pair))


def _computes(call: Call) -> bool:
    if not gives_numbers(call.operator) or call.operator.namespace != "aten":
        return False
    return call.name not in MOVING | CASTS and is_repeatable(call)


def _float_bits(tensor: Any) -> int:
    return int(tensor.element_size()) * (4 if tensor.is_complex() else 8)


def _bits(tensor: Any) -> Any:
    import torch

    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def _fits(result: Any, wide: Any) -> bool:
    return result.shape == wide.shape and (is_inexact(result) or bool(result.equal(wide)))
