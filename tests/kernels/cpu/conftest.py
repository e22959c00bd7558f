import sys
from unittest import mock

import pytest

from kapitsad.kernels.backend import is_on_gpu
from kapitsad.kernels.fused.checks import Verdict, Verdicts
from kapitsad.kernels.targets import load

if sys.platform != "linux" or is_on_gpu():
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def pool():
    """More threads than most machines that run tests have cores, so that some are always late."""
    from kapitsad.kernels.cpu.pool import shared_pool

    return shared_pool(3)


@pytest.fixture
def toys_take_kernels(monkeypatch):
    monkeypatch.setattr(load, "MIN_CPU_KERNEL_BYTES", 0)


@pytest.fixture
def every_kernel(toys_take_kernels):
    """Unchecked, so that a wrong kernel fails the test instead of giving way to its reference."""
    with mock.patch.object(Verdicts, "get", lambda *_: Verdict(True, "forced")):
        yield
