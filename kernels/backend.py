"""Start MLX. Call `prepare` before anything else imports it, mlx-lm included."""

import functools
import os
import sys
from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal

from kapitsad.kernels.cpu.blas import preload_openblas

DEVICE_VARIABLE = "KAPITSAD_DEVICE"
"""`cpu` leaves a GPU unused. It is no setting, because MLX is also started where no settings are read."""


class UnknownDevice(ValueError):
    pass


@dataclass(frozen=True)
class Backend:
    kind: Literal["metal", "cuda", "cpu"]
    chip: str
    mlx_version: str
    memory_bytes: int
    """What the device can hold without harming the system."""
    warnings: tuple[str, ...]


@functools.cache
def prepare() -> Backend:
    # MLX raises once one of these caches has missed twice its size, which a long-lived server's shapes would reach.
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
    os.environ.setdefault("MLX_CUDA_SDPA_CACHE_SIZE", "2048")
    os.environ.setdefault("MLX_CUDA_GRAPH_CACHE_SIZE", "2048")
    if sys.platform == "darwin":  # CUDA reads these too, and keeps its own defaults
        # By default Metal's command buffer ends at 40 or 50 MB of inputs, which one layer's merged experts exceed.
        os.environ.setdefault("MLX_MAX_MB_PER_BUFFER", "2000")
        os.environ.setdefault("MLX_MAX_OPS_PER_BUFFER", "1000")
    blas_problem = _preload_blas() if sys.platform == "linux" else None

    import mlx.core as mx

    if is_cpu_forced():
        mx.set_default_device(mx.Device(mx.cpu))
    on_gpu = is_on_gpu()
    if not on_gpu:
        mx.disable_compile()  # on the CPU it runs a C++ compiler for each graph
    info = mx.device_info()
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Backend(
        kind="cpu" if not on_gpu else "metal" if mx.metal.is_available() else "cuda",
        chip=str(info.get("device_name", "unknown")),
        mlx_version=version("mlx"),
        memory_bytes=int(info.get("max_recommended_working_set_size") or info.get("total_memory") or host_bytes),
        warnings=(f"the CPU will use MLX's slow BLAS: {blas_problem}",) if blas_problem and not on_gpu else (),
    )


def keep_wired_memory_resident() -> None:
    """Call it before `prepare`. Otherwise macOS lets wired memory go after a second or two without GPU work."""
    if sys.platform == "darwin":
        os.environ.setdefault("MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS", "1000")


def is_cpu_forced() -> bool:
    device = os.environ.get(DEVICE_VARIABLE) or "auto"
    if device not in ("auto", "cpu"):
        raise UnknownDevice(f"{DEVICE_VARIABLE}: expected auto or cpu, not {device!r}")
    return device == "cpu"


def is_on_gpu() -> bool:
    import mlx.core as mx

    return mx.default_device() == mx.Device(mx.gpu)


def _preload_blas() -> str | None:
    if "mlx.core" in sys.modules:
        return "MLX was imported before OpenBLAS could be loaded"
    try:
        preload_openblas()
    except (ImportError, OSError) as error:
        return str(error)
    return None
