"""Kernels around the softmax, sum and scan of Triton's own library, with their references."""

import torch
import triton
import triton.language as tl


@triton.jit
def _by_rows(source, target, N: tl.constexpr, KIND: tl.constexpr):
    places = tl.program_id(0) * N + tl.arange(0, N)
    row = tl.load(source + places).to(tl.float32)
    if KIND == "softmax":
        row = tl.softmax(row)
    elif KIND == "cumsum":
        row = tl.cumsum(row, 0)
    else:
        row = row * tl.rsqrt(tl.sum(row * row) / N)
    tl.store(target + places, row)


def kernel(kind):
    def run(x):
        result = torch.empty_like(x)
        _by_rows[(len(x),)](x, result, x.shape[1], kind)
        return result

    return run


PAIRS = {
    "softmax": (kernel("softmax"), lambda x: x.softmax(-1)),
    "cumsum": (kernel("cumsum"), lambda x: x.cumsum(-1)),
    "norm": (kernel("norm"), lambda x: x / x.square().mean(-1, keepdim=True).sqrt()),
}
