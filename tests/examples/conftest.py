import pytest
import torch


@pytest.fixture
def device():
    """The same goldens check the examples on a GPU, where there is one."""
    return "cuda" if torch.cuda.is_available() else "cpu"
