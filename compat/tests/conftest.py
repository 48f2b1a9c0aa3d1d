"""These tests need ``compat/`` installed. tests/test_clients.py runs them in a process that has it.

They use the GPU if there is one.
"""

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
