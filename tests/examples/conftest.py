import pytest
import torch

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    """Under `golden(across="device")`, the CPU gives the reference and the GPU must agree."""
    return request.param


collect_ignore = ["branch"]  # a project of its own
