import shutil
import sys

import pytest

from kapitsad.kernels.backend import is_on_gpu
from kapitsad.kernels.fused import kernel
from tests.kernels.fused import emulator


@pytest.fixture(autouse=True)
def kernels_run_here(monkeypatch):
    """On the GPU if there is one, and otherwise under emulation."""
    if not is_on_gpu():
        if sys.platform != "linux" or not shutil.which("g++"):
            pytest.skip("emulating a GPU needs Linux and g++")
        monkeypatch.setattr(kernel, "build", emulator.build)
