import shutil
import sys
from unittest import mock

import mlx.core as mx
import pytest

from kapitsad.kernels.backend import is_on_gpu
from kapitsad.kernels.fused import kernel
from tests.kernels.fused import emulator, metal_syntax

BUILD_FOR_DEVICE = kernel.build


@pytest.fixture(autouse=True)
def kernels_run_here(monkeypatch):
    """On the GPU if there is one, and otherwise under emulation."""
    if not is_on_gpu():
        if sys.platform != "linux" or not shutil.which("g++"):
            pytest.skip("emulating a GPU needs Linux and g++")
        monkeypatch.setattr(kernel, "build", emulated_and_checked if metal_syntax.has_clang() else emulator.build)


def emulated_and_checked(*arguments, **options):
    """A kernel that the emulator runs. What a Mac would be given for the same launch goes to clang."""
    emulate = emulator.build(*arguments, **options)
    with mock.patch("mlx.core.metal.is_available", lambda: True), mock.patch.object(mx.fast, "metal_kernel", checker):
        check = BUILD_FOR_DEVICE(*arguments, **options)

    def launch(**launched):
        results = emulate(**launched)
        check(**launched)
        return results

    return launch


def checker(name, input_names, output_names, source, header="", **options):
    """Stands in for `mx.fast.metal_kernel`."""

    def check(inputs, output_dtypes, template=None, **launched):
        described = {name: (array.dtype, array.shape) for name, array in zip(input_names, inputs, strict=True)}
        outputs = dict(zip(output_names, output_dtypes, strict=True))
        if faults := metal_syntax.find_faults(described, outputs, source, header, template or ()):
            # Not an ordinary exception, which the start-up check would take as a reason to use the reference.
            pytest.fail("\n".join([f"Metal would refuse {name}:", *faults]))

    return check
