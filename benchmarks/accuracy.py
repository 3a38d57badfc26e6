"""The false alarms, misses and cost of `assert_accurate`, beside other rules.

    python benchmarks/accuracy.py [rules] [sizes] [compiled] [cost]

`compiled` needs a C++ compiler for Inductor, and runs Triton's interpreter if that is installed.
"""

import importlib.util
import os
import sys
import time
from collections import Counter
from functools import partial

import torch
import torch.nn.functional as F

from pytest_numgold import assert_accurate, assert_agrees

DTYPES = torch.float32, torch.float16, torch.bfloat16
SEEDS = 20


def softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def log_softmax(x):
    shifted = x - x.amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def group_norm(x, correction=0, eps=1e-5):
    groups = x.unflatten(1, (2, -1)).flatten(2)
    centred = groups - groups.mean(-1, keepdim=True)
    variance = centred.square().sum(-1, keepdim=True) / (groups.shape[-1] - correction)
    return (centred / (variance + eps).sqrt()).reshape(x.shape)


def rms_norm(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def attention(q, k, v, scale=1.0):
    return softmax(q @ k.mT * (scale / q.shape[-1] ** 0.5)) @ v


def swiglu(x, gate):
    return x / (1 + (-x).exp()) * gate


def pooled(x):
    return x.unfold(-1, 4, 4).sum(-1) / 4


def mlp(x, first, second):
    return (x @ first.T / 8).clamp(min=0) @ second.T


def distances(a, b):
    return (a[:, None] - b).square().sum(-1).sqrt()


def in_float32(function):
    """Return a function as a fused kernel computes it, with one rounding at its end."""
    return lambda *inputs: function(*(x.float() for x in inputs)).to(inputs[0].dtype)


def with_last_row(function, change):
    def changed(*inputs):
        result = function(*inputs)
        return torch.cat([result[..., :-1, :], change(result[..., -1:, :])], -2)

    return changed


# Each has a plain reference, torch's own kernel, the shapes of its inputs, and bugs.
KERNELS = {
    "softmax": (
        softmax,
        partial(torch.softmax, dim=-1),
        [(32, 300)],
        [lambda x: softmax(F.pad(x, (0, 20)))[:, :300], lambda x: softmax(x * 0.99)],
    ),
    "log_softmax": (
        log_softmax,
        partial(torch.log_softmax, dim=-1),
        [(32, 300)],
        [lambda x: x - x[:, :288].logsumexp(-1, True), lambda x: (softmax(x) + 1e-5).log()],
    ),
    "group_norm": (
        group_norm,
        partial(F.group_norm, num_groups=2),
        [(16, 4, 40)],
        [partial(group_norm, correction=1), partial(group_norm, eps=1e-2)],
    ),
    "attention": (
        attention,
        F.scaled_dot_product_attention,
        [(1, 2, 70, 32)] * 3,
        [
            partial(attention, scale=0.98),
            lambda q, k, v: attention(q, k[:, :, :-1], v[:, :, :-1]),
            with_last_row(attention, lambda row: row * 0.9),
        ],
    ),
    "swiglu": (
        swiglu,
        lambda x, gate: F.silu(x) * gate,
        [(32, 200)] * 2,
        [lambda x, gate: F.hardswish(x) * gate, lambda x, gate: swiglu(x.clamp(min=-3), gate)],
    ),
    "pooling": (
        pooled,
        partial(F.avg_pool1d, kernel_size=4),
        [(16, 256)],
        [with_last_row(pooled, lambda row: row.roll(1, -1)), lambda x: pooled(x) * 0.995],
    ),
    "mlp": (
        mlp,
        lambda x, first, second: F.linear(F.linear(x / 8, first).relu(), second),
        [(24, 64), (96, 64), (40, 96)],
        [
            lambda x, first, second: mlp(x[:, :-1], first[:, :-1], second),
            lambda x, first, second: F.leaky_relu(x @ first.T / 8) @ second.T,
        ],
    ),
    "distances": (
        distances,
        in_float32(partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist")),
        [(24, 48), (30, 48)],
        [lambda a, b: distances(a[:, 1:], b[:, 1:]), lambda a, b: distances(a, b) + 0.05],
    ),
}


def draw(shapes, dtype, seed, gradients=False):
    generator = torch.Generator().manual_seed(seed)
    tensors = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    return [tensor.requires_grad_(gradients) for tensor in tensors]


def exact(reference, inputs):
    return reference(*(x.double() for x in inputs))


def twice_the_largest_error(function, reference, *inputs):
    errors = ((f(*inputs) - exact(reference, inputs)).abs().max() for f in (function, reference))
    assert next(errors) <= 2 * next(errors)


RULES = {
    "assert_accurate": assert_accurate,
    "assert_close against the reference": lambda f, g, *x: torch.testing.assert_close(f(*x), g(*x)),
    "atol=1e-2, rtol=1e-2": lambda f, g, *x: torch.testing.assert_close(
        f(*x), g(*x), atol=1e-2, rtol=1e-2
    ),
    "twice the reference's largest error": twice_the_largest_error,
    "assert_agrees against float64": lambda f, g, *x: assert_agrees(f(*x), exact(g, x)),
}


def fails(rule, *arguments):
    try:
        rule(*arguments)
    except AssertionError as error:
        return " ".join(str(error).split("\n")[1:2]) or "fails"
    return None


def count_false_alarms(title, cases):
    total = alarms = 0
    for label, function, reference, inputs in cases:
        total += 1
        if message := fails(assert_accurate, function, reference, *inputs):
            alarms += 1
            print(f"  false alarm: {label}:{message}", flush=True)
    print(f"{title}: {alarms} false alarms in {total}", flush=True)


def rules():
    wrong, totals = Counter(), Counter()
    for name, (reference, kernel, shapes, bugs) in KERNELS.items():
        right = [(False, kernel, SEEDS), (False, in_float32(reference), SEEDS)]
        for is_bug, function, seeds in right + [(True, in_float32(bug), 3) for bug in bugs]:
            for dtype, seed in ((dtype, seed) for dtype in DTYPES for seed in range(seeds)):
                totals[is_bug] += 1
                for label, rule in RULES.items():
                    message = fails(rule, function, reference, *draw(shapes, dtype, seed))
                    wrong[label, is_bug] += bool(message) != is_bug
                    if rule is assert_accurate and bool(message) != is_bug:
                        print(f"  {name} {dtype} seed {seed}: {message or 'missed'}", flush=True)
    print(f"false alarms in {totals[False]} right cases, and misses of {totals[True]} bugs:")
    for label in RULES:
        print(f"{wrong[label, False]:6} {wrong[label, True]:4}  {label}")
    cases = (
        (f"{name} {dtype} seed {seed}", kernel, reference, draw(shapes, dtype, seed, True))
        for name, (reference, kernel, shapes, _) in KERNELS.items()
        for dtype in DTYPES
        for seed in range(SEEDS // 2)
    )
    count_false_alarms("with gradients", cases)


def sizes():
    pairs = {
        "softmax": (partial(torch.softmax, dim=-1), softmax),
        "rms_norm": (lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6), rms_norm),
        "silu": (F.silu, lambda x: swiglu(x, 1)),
        "mean square": (in_float32(lambda x: x.norm() ** 2 / x.numel()), lambda x: (x * x).mean()),
    }
    shapes = dict.fromkeys([(1,), (2,), (3, 5), (1, 100), (100, 2)], SEEDS) | {(300, 1000): 1}
    cases = [
        (f"{name} {shape} {dtype} seed {seed}", *pair, draw([shape], dtype, seed))
        for name, pair in pairs.items()
        for shape, seeds in shapes.items()
        for dtype in DTYPES
        for seed in range(seeds)
    ]
    large = ("rms_norm", torch.bfloat16), ("softmax", torch.float32)
    cases += [(x, *pairs[x], draw([(10_000, 1000)], dtype, 0)) for x, dtype in large]
    count_false_alarms("from one element to ten million", cases)


def compiled():
    cases = (
        (f"{name} {dtype} seed {seed}", kernel, reference, draw(shapes, dtype, seed))
        for name in ("softmax", "group_norm", "swiglu")
        for reference, _, shapes, _ in [KERNELS[name]]
        for kernel in [torch.compile(reference)]
        for dtype in DTYPES
        for seed in range(SEEDS)
    )
    count_false_alarms("Inductor", cases)
    if importlib.util.find_spec("triton"):
        from triton_kernels import PAIRS

        cases = (
            (f"{name} {dtype} seed {seed}", *pair, draw([(8, 256)], dtype, seed))
            for name, pair in PAIRS.items()
            for dtype in DTYPES[:2]  # the interpreter truncates to bfloat16
            for seed in range(SEEDS)
        )
        count_false_alarms("Triton's own functions", cases)


def cost():
    larger = {
        "attention": [(1, 4, 512, 64)] * 3,
        "mlp": [(512, 512), (2048, 512), (512, 2048)],
        "distances": [(256, 256)] * 2,
        "softmax": [(512, 2048)],
    }
    for name, shapes in [*((x, y[2]) for x, y in KERNELS.items()), *larger.items()]:
        reference, kernel = KERNELS[name][:2]
        for dtype in (torch.float32, torch.bfloat16):
            inputs = draw(shapes, dtype, 0)
            plain = min(seconds(reference, *inputs) for _ in range(5))
            whole = min(seconds(assert_accurate, kernel, reference, *inputs) for _ in range(2))
            print(f"{name} {shapes[0]} {dtype}: {whole:.3f} s, {whole / plain:.0f} plain calls")


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"  # before Inductor imports it
    for part in (rules, sizes, compiled, cost):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
