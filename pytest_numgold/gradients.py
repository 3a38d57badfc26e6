"""`assert_gradients` runs torch's gradcheck on one input or parameter at a time."""

import copy
import sys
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
    jax = sys.modules.get("jax")
    if jax and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(inputs)):
        raise TypeError(
            "assert_gradients works only for torch. For JAX, use jax.test_util.check_grads, or "
            "give jax.grad of the function and of its reference to assert_accurate."
        )
    import torch
    from torch.autograd.gradcheck import GradcheckError

    call = _Float64Call(fn, inputs)
    subjects = call.subjects()
    if not subjects:
        raise ValueError("there is no floating-point input or trainable parameter to check")
    wrong = []
    for label, (slot, tensor) in subjects.items():
        leaf = tensor.detach().clone().requires_grad_()
        # gradcheck's own atol of 1e-5 would pass any gradient of a small enough function.
        # Below 1e-9, the rounding error of its finite differences would fail right ones.
        size = call(slot, leaf).detach().abs().max().item()
        options = {"atol": max(1e-9, 1e-5 * min(1, size)), **gradcheck_options}
        try:
            with torch.enable_grad():
                check = partial(torch.autograd.gradcheck, partial(call, slot), (leaf,))
                check(**options | {"raise_exception": True})
        except GradcheckError as error:
            wrong.append(f"  {label}: {_headline(str(error))}")
    if wrong:
        headline = f"{len(wrong)} of {len(subjects)} gradients differ from finite differences"
        advice = (
            "A detach(), or a cast to a narrower dtype inside the function, has this effect too."
        )
        raise AssertionError("\n".join([headline, *wrong, advice]))


class _Float64Call:
    """This calls the function in float64, with one input or parameter replaced.

    A slot is the position of an input or the name of a parameter. The result is one real vector.
    """

    def __init__(self, fn: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        import torch
        from torch.utils import _pytree as pytree

        self.fn = fn
        self.module = _double_copy(fn) if isinstance(fn, torch.nn.Module) else None
        found, self.structure = pytree.tree_flatten_with_path(inputs)
        self.labels = [f"input {path[0].idx}{pytree.keystr(path[1:])}" for path, _ in found]
        self.given = [torch.as_tensor(x) if isinstance(x, np.ndarray) else x for _, x in found]
        self.values = [_double(x) if _is_inexact(x) else x for x in self.given]

    def subjects(self) -> dict[str, tuple[int | str, Any]]:
        """Return the slot and the tensor of each gradient to check, by its label."""
        floating = [i for i, value in enumerate(self.given) if _is_inexact(value)]
        chosen = [i for i in floating if self.given[i].requires_grad] or floating
        subjects: dict[str, tuple[int | str, Any]] = {
            self.labels[i]: (i, self.values[i]) for i in chosen
        }
        if self.module is None:
            return subjects
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad:
                subjects[f"parameter {name!r}"] = (name, parameter)
        return subjects

    def __call__(self, slot: int | str, tensor: Any) -> Any:
        import torch

        # Copies, since the function may write to its inputs, and the module to its buffers.
        values = [tensor if i == slot else value for i, value in enumerate(self.values)]
        inputs = self.structure.unflatten([x.clone() if is_tensor(x) else x for x in values])
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with torch.random.fork_rng(gpus, device_type="cuda"):  # the same dropout in every call
            if self.module is None:
                output = self.fn(*inputs)
            else:
                state = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
                if isinstance(slot, str):
                    state[slot] = tensor
                output = torch.func.functional_call(self.module, state, inputs)
        outputs = [each.to_dense() for _, each in arrays_in(output) if _is_inexact(each)]
        if not outputs:
            raise TypeError("the function returns no floating-point tensor to differentiate")
        # Joined, because gradcheck passes over an output that has lost its gradient.
        parts = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in outputs)
        return torch.cat([part.flatten() for part in parts])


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
    """Shorten gradcheck's message by its Jacobians and its indices, which are always 0."""
    return message.partition("\n")[0].partition(" for output 0")[0].rstrip(",.")
