"""Start MLX. Call `prepare` before anything else imports it, mlx-lm included."""

import functools
import os
import sys
from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal

from kapitsad.kernels.cpu.blas import preload_openblas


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
    blas_problem = _preload_blas() if sys.platform == "linux" else None

    import mlx.core as mx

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
