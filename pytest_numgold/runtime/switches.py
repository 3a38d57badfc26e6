"""The torch switches that choose kernels or precision."""

from typing import Any

from pytest_numgold.compare.records import Environment

_REDUCED_PRECISION = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_ATTENTION_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")


def torch_switches(torch: Any) -> Environment:
    backends = torch.backends
    cuda, cudnn = backends.cuda, backends.cudnn
    attention = (name for name in _ATTENTION_BACKENDS if getattr(cuda, f"{name}_sdp_enabled")())
    fields: Environment = {
        "torch.deterministic": torch.are_deterministic_algorithms_enabled(),
        "torch.attention": " ".join(attention),
        "mkldnn.enabled": backends.mkldnn.enabled,
        "cudnn.enabled": cudnn.enabled,
        "cudnn.deterministic": cudnn.deterministic,
        "cudnn.benchmark": cudnn.benchmark,
    }
    for name in _REDUCED_PRECISION:
        fields[f"cuda.matmul.{name}"] = bool(getattr(cuda.matmul, name, False))
    for device in ("cpu", "cuda"):
        enabled = torch.is_autocast_enabled(device)
        fields[f"autocast.{device}"] = str(torch.get_autocast_dtype(device)) if enabled else "off"
    return fields | float32_precisions(torch)


def float32_precisions(torch: Any) -> Environment:
    backends = torch.backends
    if hasattr(backends.cudnn, "conv"):
        # The older getters raise once a program has used these.
        precisions = {
            "cuda.matmul": backends.cuda.matmul.fp32_precision,
            "cudnn.conv": backends.cudnn.conv.fp32_precision,
            "cudnn.rnn": backends.cudnn.rnn.fp32_precision,
            "mkldnn.matmul": backends.mkldnn.matmul.fp32_precision,
            "mkldnn.conv": backends.mkldnn.conv.fp32_precision,
            "mkldnn.rnn": backends.mkldnn.rnn.fp32_precision,
        }
    else:
        names = {"highest": "ieee", "high": "tf32", "medium": "bf16"}
        precisions = {
            "cuda.matmul": "tf32" if backends.cuda.matmul.allow_tf32 else "ieee",
            "cudnn.conv": "tf32" if backends.cudnn.allow_tf32 else "ieee",
            "mkldnn.matmul": names[torch.get_float32_matmul_precision()],
        }
    return {
        f"{name}.fp32_precision": "ieee" if precision == "none" else precision
        for name, precision in precisions.items()
    }
