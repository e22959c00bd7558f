"""The CUDA side's compiling, which needs NVIDIA's wheels but no GPU."""

import mlx.core as mx
import pytest

from kapitsad.kernels.fused import cuda

pytest.importorskip("cuda.bindings.nvfatbin")
FATBIN_MAGIC = bytes.fromhex("50ed55ba")
BODY = "if (thread_id < x_shape[1] * x_ndim) y[thread_id] = T(logistic(float(x[thread_id])));"


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Builds a kernel as a new process would, and gives what MLX is asked to run."""
    monkeypatch.setattr(mx, "device_info", lambda: {"architecture": "sm_90"})
    monkeypatch.setattr(mx.fast, "precompiled_cuda_kernel", lambda **asked: asked)
    monkeypatch.setattr(cuda, "_folder", None)
    cuda.keep_in(tmp_path)

    def launch(body=BODY, dtype=mx.bfloat16):
        return cuda.build("probe", ["x"], ["y"], body, 32)([mx.zeros((3, 8), dtype)], [dtype], None)

    return launch


def test_a_kernel_is_compiled_once_unless_its_file_is_damaged(launch, tmp_path, monkeypatch):
    first = launch()
    assert (first["compiled_source"][:4], first["scalars"]) == (FATBIN_MAGIC, [3, 8, 2])
    [file] = tmp_path.glob("*/*")
    assert launch(dtype=mx.float32)["compiled_source"] != first["compiled_source"]
    monkeypatch.setattr(cuda, "compile_program", lambda *_: b"again")
    assert launch()["compiled_source"] == first["compiled_source"]
    file.write_bytes(file.read_bytes()[:-1])
    assert launch()["compiled_source"] == b"again"


def test_a_fault_in_a_body_is_reported_in_the_compilers_words(launch):
    with pytest.raises(RuntimeError, match="no_such_name"):
        launch("y[0] = no_such_name;")
