import pytest
import torch

from rlsched.graph.backend import finish_compiling


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    finish_compiling()
