"""These functions call a function or its reference, and read all that it computes."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.compare.on_device import surely_agree
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.runtime.determinism import generators_kept
from pytest_numgold.runtime.float64 import Float64, widening_of_test
from pytest_numgold.runtime.jax64 import JaxFloat64
from pytest_numgold.values.dtypes import FloatFormat, float_format
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.gpu import GpuTensor
from pytest_numgold.values.leaf import Leaf, Leaves
from pytest_numgold.values.libraries import is_instance, is_tensor
from pytest_numgold.values.walk import flatten

__tracebackhide__ = True

RESULT = "the result"
GRADIENT = "the gradient of "
PARAMETER = "the parameter "
AFTERWARDS = " after the call"

# The inputs of each run are scaled by up to so many steps of their dtype, so that every rounding
# falls anew, also that of a mean. In 32 bits that takes a larger step than eps.
_MOST_STEPS = 3.5
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # whose multiples spread evenly
_LEAST_STEP = 2.0**-14
_LARGEST_STEP = 2.0**-7


class Outputs(NamedTuple):
    """This is what one call computed."""

    leaves: Leaves  # by their labels, as in "the result[0]" or "the gradient of input 1"
    is_partial: bool = False  # a run in float64 met code that it can't widen


class Call:
    """This holds copies of the inputs, and of a module's state, from before any call."""

    def __init__(self, reference: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        self._reference = reference
        self._inputs = mapped(inputs, _copied)
        self.state: dict[str, Any] = {}
        if is_instance(reference, "torch.nn", "Module"):
            module: Any = reference
            state = dict(module.named_parameters()) | dict(module.named_buffers())
            self.state = {name: _copied(tensor) for name, tensor in state.items()}
        arrays = [x for _, x in labelled((self._inputs, self.state))]
        self.formats = [limits for limits in map(format_of, arrays) if limits]
        self.lengths = [max(x.shape, default=1) for x in arrays]
        self.sizes = [int(np.prod(x.shape)) for x in arrays]
        self._has_jax = any(is_instance(x, "jax", "Array") for x in arrays)
        self._has_torch = any(map(is_tensor, arrays)) or not self.formats
        self._is_fixed = [_is_mask(x) for x in arrays]

    def before(self) -> Leaves:
        return inputs_of(self._inputs)

    def run(self, number: int | None = None, *, is_wide: bool = False) -> Outputs:
        """Call the reference on the inputs or, with a number, on slightly other ones."""
        places = iter(range(len(self._is_fixed)))

        def prepared(value: Any) -> Any:
            if not is_array(value):
                return _copied(value)
            place = next(places)
            if number is None or self._is_fixed[place]:
                return _copied(value)
            turn = (number + 1) * (2 * place + 1) * _GOLDEN_RATIO
            return _copied(value, _MOST_STEPS * (2 * (turn % 1) - 1))

        inputs, state = mapped((self._inputs, self.state), prepared)
        with ExitStack() as stack:
            stack.enter_context(generators_kept())
            widening = stack.enter_context(widening_of_test())
            if is_wide and self._has_jax:
                stack.enter_context(JaxFloat64())
            if is_wide:
                inputs, state = mapped((inputs, state), _widened)
            if is_wide and self._has_torch and "torch" in sys.modules:
                stack.enter_context(Float64(restores=True))
            if state:
                result = sys.modules["torch"].func.functional_call(self._reference, state, inputs)
            else:
                result = self._reference(*inputs)
            gradients = gradients_of(result, inputs, state)
        return Outputs(read(result, inputs, gradients), widening.is_partial)


def run_function(
    function: Callable[..., Any], inputs: tuple[Any, ...], reference_state: dict[str, Any]
) -> tuple[Leaves, set[str]]:
    """Call the function as it is. Also return the labels of the inputs that it has returned."""
    state = _parameters_named_like(function, reference_state)
    with generators_kept():
        result = function(*inputs)
        gradients = gradients_of(result, inputs, state)
    returned = [x for _, x in labelled(result)]
    labels = {
        _input_label(x) + AFTERWARDS for x, y in labelled(inputs) if any(y is z for z in returned)
    }
    return {path: _kept(leaf) for path, leaf in read(result, inputs, gradients).items()}, labels


def _parameters_named_like(function: Any, reference_state: dict[str, Any]) -> dict[str, Any]:
    """Return a module's parameters. One with another name takes that of its like in the reference.

    Among several with the same numbers, the order decides.
    """
    parameters = function.named_parameters() if hasattr(function, "named_parameters") else ()
    own = {_plain_name(name): parameter for name, parameter in parameters}
    theirs = {_plain_name(x): y for x, y in reference_state.items() if y.requires_grad}
    unpaired = {name: tensor for name, tensor in theirs.items() if name not in own}
    named = {}
    for name, parameter in own.items():
        alike = (x for x, y in unpaired.items() if y.equal(parameter.to(y.device, y.dtype)))
        partner = name if name in theirs else next(alike, name)
        unpaired.pop(partner, None)
        named[partner] = parameter
    return named


def _plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")  # which torch.compile adds


def _kept(leaf: Leaf) -> Leaf:
    """Copy an array on its own device, since the reference may write to the same memory."""
    if isinstance(leaf.data, GpuTensor):
        return dataclasses.replace(leaf, data=GpuTensor(leaf.data.tensor.clone()))
    return leaf.copy()


def read(result: Any, inputs: tuple[Any, ...], gradients: dict[str, Any]) -> Leaves:
    values = {} if result is None else {RESULT: result}
    values |= {GRADIENT + label: gradient for label, gradient in gradients.items()}
    leaves = {x + path: leaf for x, y in values.items() for path, leaf in flatten(y).items()}
    return leaves | inputs_of(inputs)


def inputs_of(inputs: tuple[Any, ...]) -> Leaves:
    arrays = ((_input_label(path), array) for path, array in labelled(inputs))
    return {x + path + AFTERWARDS: leaf for x, y in arrays for path, leaf in flatten(y).items()}


def unchanged_inputs(before: Leaves, *runs: Leaves) -> set[str]:
    return {x for x, y in before.items() if all(x in z and _are_same(z[x], y) for z in runs)}


def _are_same(first: Leaf, second: Leaf) -> bool:
    is_sure = surely_agree(first, second, {}, Defaults(), bitwise=True)
    return is_sure or identity(first) == identity(second)


def gradients_of(result: Any, inputs: tuple[Any, ...], state: dict[str, Any]) -> dict[str, Any]:
    """Return the gradients of a weighted sum of the result, if an input requires one."""
    wanted = {_input_label(x): y for x, y in labelled(inputs) if getattr(y, "requires_grad", False)}
    if not wanted or not (torch := sys.modules["torch"]).is_grad_enabled():
        return {}
    for name, tensor in state.items():
        if tensor.requires_grad:
            wanted[PARAMETER + _plain_name(name)] = tensor
    outputs = [x for _, x in labelled(result) if is_tensor(x) and format_of(x)]
    generator = np.random.default_rng(0)
    # Every float type holds these exactly, so that all runs get the same.
    weights = [generator.integers(-8, 9, x.shape, np.int8) for x in outputs]
    pairs = [
        (x, torch.as_tensor(np.where(y, y, 1)).to(x.device, x.dtype) / 8)
        for x, y in zip(outputs, weights, strict=True)
        if x.requires_grad
    ]
    found = [None] * len(wanted)
    if pairs:
        outputs, weights = map(list, zip(*pairs, strict=True))
        found = torch.autograd.grad(outputs, list(wanted.values()), weights, allow_unused=True)
    gradients = zip(wanted.items(), found, strict=True)
    return {label: torch.zeros_like(x) if y is None else y for (label, x), y in gradients}


def is_array(value: object) -> bool:
    return (
        is_tensor(value)
        or isinstance(value, np.ndarray | np.floating)
        or is_instance(value, "jax", "Array")
    )


def format_of(array: Any) -> FloatFormat | None:
    return float_format(str(array.dtype).removeprefix("torch."))


def mapped(nest: Any, function: Callable[[Any], Any], path: str | None = None) -> Any:
    """Return a nest with each of its leaves replaced. With a `path`, they come with their own."""

    def below(item: Any, step: str) -> Any:
        return mapped(item, function, None if path is None else path + step)

    if isinstance(nest, dict):
        other = copy.copy(nest)
        for key, item in nest.items():
            other[key] = below(item, f"[{key!r}]")
        return other
    if isinstance(nest, list | tuple):
        items = [below(item, f"[{place}]") for place, item in enumerate(nest)]
        return getattr(type(nest), "_make", type(nest))(items)
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        record = copy.copy(nest)
        for field in dataclasses.fields(nest):
            object.__setattr__(
                record, field.name, below(getattr(nest, field.name), f".{field.name}")
            )
        return record
    return function(nest if path is None else (path, nest))


def labelled(nest: Any) -> Iterator[tuple[str, Any]]:
    """Yield the arrays of a nest with their paths."""
    found: list[tuple[str, Any]] = []

    def note(leaf: tuple[str, Any]) -> Any:
        found.append(leaf)
        return leaf[1]

    mapped(nest, note, "")
    return (leaf for leaf in found if is_array(leaf[1]))


def _input_label(path: str) -> str:
    position, _, rest = path[1:].partition("]")
    return f"input {position}{rest}"


def _is_mask(array: Any) -> bool:
    """Tell an array that must keep its numbers: of integers, or of zeros and ones."""
    if not (limits := format_of(array)):
        return True
    sizes = abs(array.float() if is_tensor(array) and limits.eps > _LARGEST_STEP else array)
    return bool(((sizes == 0) | (sizes == 1) | (sizes >= limits.largest)).all())


def _copied(value: Any, step: float = 0) -> Any:
    """Return a copy of an array or of a generator. With a step, it is scaled by so many."""
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return copy.deepcopy(value)
    if is_instance(value, "torch", "Generator"):
        return type(value)(value.device).set_state(value.get_state())
    if not is_array(value):
        return value
    limits = format_of(value)
    factor = 1 + step * min(max(limits.eps, _LEAST_STEP), _LARGEST_STEP) if limits else 1
    if is_tensor(value):
        other = value.detach().clone()
        if step and limits and limits.eps <= _LARGEST_STEP:
            other.mul_(factor)
        return _like(other, value)
    if not step:
        return value.copy(order="K") if isinstance(value, np.ndarray) else value.copy()
    return (
        value.astype(
            np.promote_types(value.dtype, np.float32) if value.dtype.kind in "fc" else np.float32
        )
        * factor
    ).astype(value.dtype)


def _like(tensor: Any, original: Any) -> Any:
    """Let a tensor require a gradient as its original does, and be changed in place as that can."""
    tensor.requires_grad_(original.requires_grad)
    return tensor if original.is_leaf else tensor.clone()


def _widened(value: Any) -> Any:
    if not (is_array(value) and format_of(value)):
        return value
    if is_tensor(value):
        data = value.detach()
        return _like(data.cdouble() if data.is_complex() else data.double(), value)
    return value.astype(np.complex128 if value.dtype.kind == "c" else np.float64)
