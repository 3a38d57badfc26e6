"""`assert_gradients`: torch's gradcheck, one input or parameter at a time."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pytest_numgold.values.libraries import arrays_in, is_tensor

__tracebackhide__ = True


def assert_gradients(fn: Callable[..., Any], *inputs: Any, **gradcheck_options: Any) -> None:
    """Check analytic against numerical gradients in float64, on copies of `fn` and its inputs.

    It checks a module's trainable parameters, and the inputs that require a gradient, or every
    floating input if none does. Other keywords, such as `atol` or `fast_mode`, go to gradcheck.
    """
    import torch
    from torch.autograd.gradcheck import GradcheckError

    inputs = tuple(torch.as_tensor(x) if isinstance(x, np.ndarray) else x for x in inputs)
    floating = [i for i, value in enumerate(inputs) if _is_inexact(value)]
    chosen = [i for i in floating if inputs[i].requires_grad] or floating
    arguments = [_double(value) if _is_inexact(value) else value for value in inputs]
    module = _double_copy(fn) if isinstance(fn, torch.nn.Module) else None

    def run(slot: int | str, tensor: Any) -> tuple[Any, ...]:
        # Copies, since the function may write to its inputs, and the module to its buffers.
        values = [tensor if i == slot else value for i, value in enumerate(arguments)]
        values = [value.clone() if is_tensor(value) else value for value in values]
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            if module is None:
                output = fn(*values)
            else:
                state = {name: buffer.clone() for name, buffer in module.named_buffers()}
                state |= {slot: tensor} if isinstance(slot, str) else {}
                output = torch.func.functional_call(module, state, tuple(values))
        outputs = tuple(each for _, each in arrays_in(output) if _is_inexact(each))
        if not outputs:
            raise TypeError("the function returns no floating-point tensor to differentiate")
        return outputs

    subjects: dict[str, tuple[int | str, Any]] = {f"input {i}": (i, arguments[i]) for i in chosen}
    for name, parameter in module.named_parameters() if module is not None else ():
        if parameter.requires_grad:
            subjects[f"parameter {name!r}"] = (name, parameter)
    if not subjects:
        raise ValueError("there is no floating-point input or trainable parameter to check")
    wrong = []
    for label, (slot, tensor) in subjects.items():
        leaf = tensor.detach().clone().requires_grad_()
        try:
            with torch.enable_grad():
                torch.autograd.gradcheck(partial(run, slot), (leaf,), **gradcheck_options)
        except GradcheckError as error:
            wrong.append(f"  {label}: {_headline(str(error))}")
    if wrong:
        headline = f"{len(wrong)} of {len(subjects)} gradients differ from finite differences"
        raise AssertionError("\n".join([headline, *wrong]))


def _is_inexact(value: Any) -> bool:
    return is_tensor(value) and (value.is_floating_point() or value.is_complex())


def _double(tensor: Any) -> Any:
    tensor = tensor.detach()
    return tensor.cdouble() if tensor.is_complex() else tensor.double()


def _double_copy(module: Any) -> Any:
    twin = copy.deepcopy(module)
    # Module.double() passes over complex parameters.
    for tensor in (*twin.parameters(), *twin.buffers()):
        if _is_inexact(tensor):
            tensor.grad = None
            tensor.data = _double(tensor)
    return twin


def _headline(message: str) -> str:
    """Without the two Jacobians, and the input's number, which is always 0 here."""
    return message.partition("\n")[0].replace(" with respect to input 0", "").rstrip(",.")
