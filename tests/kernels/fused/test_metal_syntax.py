"""The check finds what it is meant to. The conftest applies it to each kernel that the other tests launch."""

import re

import mlx.core as mx
import pytest

from kapitsad.kernels.backend import is_on_gpu
from kapitsad.kernels.fused import kernel, preludes
from tests.kernels.fused.metal_syntax import find_faults, has_clang

pytestmark = pytest.mark.skipif(not has_clang(), reason="there is no clang that reads C++ for OpenCL")

INPUTS = {"x": (mx.bfloat16, (2, 4)), "few": (mx.int32, (7,)), "scale": (mx.float32, ())}
TEMPLATE = [("T", mx.bfloat16), ("N", 4), ("IS_ON", True)]


def faults(source, header=""):
    return "\n".join(find_faults(INPUTS, {"y": mx.float32}, source, preludes.METAL + header, TEMPLATE))


@pytest.mark.parametrize(
    "source",
    [
        "const device T* from = x + x_shape[1]; y[thread_position_in_grid.x] = float(*from) * scale + few[N];",
        "((DEVICE T*)x)[0] = T(1);",
        "*(DEVICE Pack<T, 8>*)x = *(const DEVICE Pack<T, 8>*)(x + 8);",
        "SHARED float tile[N]; IN_SHARED float* row = tile; const constant int* counts = few; BARRIER();",
        "float own[N]; thread float* first = own; auto next = first + IS_ON; int local = 0, global = local;",
    ],
)
def test_sound_kernels_pass(source):
    assert faults(source) == ""


@pytest.mark.parametrize(
    ("source", "header", "complaint"),
    [
        ("const T* from = x;", "", "no address space"),
        ("y[0] = *(const float*)x;", "", "no address space"),
        ("y[0] = *reinterpret_cast<const float*>(x);", "", "no address space"),
        ("float& first = y[0];", "", "no address space"),
        ("clear(y);", "inline void clear(float* to) { *to = 0; }", "no address space"),
        ("", "struct View { float* first; };", "no address space"),
        ("const device int* counts = few;", "", "error: .*__constant"),
        ("((device int*)few)[0] = 1;", "", "error: .*__constant"),
        ("threadgroup float tile[8]; device float* to = tile;", "", "error: .*__local"),
        ("*(threadgroup float*)y = 0;", "", "error: .*__local"),
        ("clear(y);", "inline void clear(thread float* to) { *to = 0; }", "error: no matching function"),
        ("x[0] = T(1);", "", "error: read-only"),
        ("double sum = 0;", "", "error: .*poisoned"),
        ("", "[[max_total_threads_per_threadgroup(256)]]", "error: "),
    ],
)
def test_planted_faults_are_found(source, header, complaint):
    assert re.search(complaint, faults(source, header))


def test_shapes_count_among_the_31_buffers():
    inputs = {f"in{index}_": (mx.float32, (8,)) for index in range(30)}
    assert find_faults(inputs, {"y": mx.float32}, "y[0] = 0;") == []
    assert "binds 32 buffers" in find_faults(inputs, {"y": mx.float32}, "y[0] = in0__shape[0];")[0]


@pytest.mark.skipif(is_on_gpu(), reason="only emulated kernels are checked")
def test_a_kernel_that_only_the_emulator_accepts_fails_the_test_that_launches_it():
    def launch(pointer):
        copy = kernel.Kernel("copy", "x", "y", f"{pointer} from = x; y[thread_id] = from[thread_id];", {}, 32)
        return copy([mx.arange(32.0)], [((32,), mx.float32)], (1, 1, 1))[0]

    assert launch("const DEVICE T*").tolist() == list(range(32))
    with pytest.raises(pytest.fail.Exception, match="no address space"):
        launch("const T*")
