"""This module tells when a library is turning code into a graph.

A tensor then holds no numbers, and each operation on it would become a part of that graph.
"""

import sys
from typing import Any


def is_building_graph() -> bool:
    """Tell whether JAX or torch is tracing, compiling or capturing the code that runs now."""
    is_outside_jax = getattr(sys.modules.get("jax._src.core"), "trace_state_clean", None)
    if is_outside_jax and not is_outside_jax():
        return True
    torch = _torch()
    return torch is not None and (is_compiling() or _is_torch_tracing(torch))


def is_compiling() -> bool:
    """Tell whether torch.compile is active, which would compile the frames that read a value."""
    if (torch := _torch()) is None:
        return False
    eval_frame = torch._C._dynamo.eval_frame
    callback = eval_frame.set_eval_frame(None)
    eval_frame.set_eval_frame(callback)
    return callback is not None


def _torch() -> Any:
    # This module is among the last that torch imports, so torch is complete once it is there.
    return sys.modules.get("torch") if "torch.func" in sys.modules else None


def _is_torch_tracing(torch: Any) -> bool:
    native = torch._C
    keys = native._TorchDispatchModeKey
    return bool(
        native._is_tracing()
        or native._functorch.peek_interpreter_stack()
        or any(native._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY))
        or getattr(sys.modules.get("torch.fx._symbolic_trace"), "_is_fx_tracing_flag", False)
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
