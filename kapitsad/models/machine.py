"""Starting MLX on this machine, what the machine can hold, and whether MLX is installed so as to use it."""

import sys
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path

from kapitsad.config.values import describe_size
from kapitsad.errors import Refused
from kapitsad.kernels.backend import Backend, UnknownDevice, is_cpu_forced, keep_wired_memory_resident, prepare


def claim_process(wire: bool) -> None:
    """For a command that serves until its process ends. Call it before MLX or transformers is imported."""
    if wire:
        keep_wired_memory_resident()
    # Wherever PyTorch is installed, transformers spends seconds on importing it, though a tokenizer has no use for it.
    # None makes Python report a module as absent.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def start_mlx() -> Backend:
    try:
        return prepare()
    except UnknownDevice as error:
        raise Refused(str(error)) from None
    except ImportError as error:
        remedy = "install NVIDIA's driver, or kapitsad without [cuda]" if "libcuda" in str(error) else "reinstall it"
        raise Refused(f"MLX cannot be loaded: {error}; {remedy}") from error


def default_memory_limit(backend: Backend, weights_bytes: int) -> int:
    """The weights and a share of what they leave: the daemon runs beside an editor, and caches grow to the limit."""
    share = 0.5 if backend.kind == "cpu" else 0.75  # a GPU's figure already leaves the system its part
    return min(backend.memory_bytes, int(weights_bytes + share * (backend.memory_bytes - weights_bytes)))


def backend_warnings(backend: Backend, memory_limit_bytes: int | None) -> Iterator[str]:
    yield from backend.warnings
    if (memory_limit_bytes or 0) > backend.memory_bytes:
        safe = describe_size(backend.memory_bytes)
        yield f"the memory limit is above the {safe} that this device can safely hold; lower --memory-limit"
    if backend.kind != "cpu" or is_cpu_forced():
        return
    for package in (found for name in ("mlx-cuda-12", "mlx-cuda-13") for found in distributions(name=name)):
        # MLX's CPU and CUDA packages both own this file, and the one installed last wins.
        library = next((file for file in package.files or () if file.name == "libmlx.so"), None)
        if library and Path(library.locate()).stat().st_size == library.size:
            yield f"{package.name} is installed, but MLX found no GPU; check the driver with `nvidia-smi`"
        else:
            yield (
                f"mlx-cpu has overwritten {package.name}, so the GPU is not used; run `{sys.executable} -m pip install "
                f"--force-reinstall --no-deps {package.name}=={package.version}`"
            )
