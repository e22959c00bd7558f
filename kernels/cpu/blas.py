"""Give MLX's Linux CPU build an optimised matrix product, with no system package and no compiler.

The mlx-cpu wheel bundles the reference BLAS, some thirty times slower than OpenBLAS. The dynamic linker binds MLX's
`cblas_sgemm` to the first global definition, but the scipy-openblas32 wheel calls its own `scipy_cblas_sgemm`. So we
load a library that holds no code, only an absolute symbol with the first name and the second's address.
"""

import ctypes
import os
import struct
from pathlib import Path

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11
_GLOBAL_FUNCTION, _SHN_ABS, _READ_WRITE = 0x12, 0xFFF1, 6

_preloaded: list[ctypes.CDLL] = []


def preload_openblas() -> None:
    """Must run before MLX is imported. Raises OSError or ImportError if OpenBLAS cannot be put in place."""
    import scipy_openblas32

    path = Path(scipy_openblas32.get_lib_dir(), "libscipy_openblas.so")
    # Idle threads spin for 2 to this power of cycles. The default of 26 would take a core from our own kernels.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    _preloaded.append(ctypes.CDLL(str(path)))
    address = ctypes.cast(_preloaded[0].scipy_cblas_sgemm, ctypes.c_void_p).value
    assert address is not None
    with path.open("rb") as library:
        identity = library.read(20)
    # The descriptor stays open: the linker knows libraries by path, and would mistake a later user of the number.
    descriptor = os.memfd_create("kapitsad-blas")
    os.write(descriptor, _alias_library(identity, b"cblas_sgemm", address))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}", mode=ctypes.RTLD_GLOBAL)


def use_threads(count: int) -> None:
    """OpenBLAS knows nothing of a container's quota. A count in its own variable stands."""
    if _preloaded and not os.environ.get("OPENBLAS_NUM_THREADS"):
        _preloaded[0].scipy_openblas_set_num_threads(count)


def _alias_library(identity: bytes, name: bytes, address: int) -> bytes:
    """A 64-bit ELF library defining one symbol. `identity` is the first 20 bytes of any library of this machine."""
    symbols = bytes(24) + struct.pack("=IBBHQQ", 1, _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
    hashes = struct.pack("=5I", 1, 2, 1, 0, 0)  # one bucket, whose chain is symbol 1
    strings = b"\0" + name + b"\0"
    dynamic_at, dynamic_bytes = 64 + 3 * 56, 6 * 16
    symbols_at = dynamic_at + dynamic_bytes
    hashes_at = symbols_at + len(symbols)
    strings_at = hashes_at + len(hashes)
    total_bytes = strings_at + len(strings)

    header = identity + struct.pack("=IQQQI6H", 1, 0, 64, 0, 0, 64, 56, 3, 0, 0, 0)
    segments = [
        (_PT_LOAD, 0, total_bytes, 65536),
        (_PT_DYNAMIC, dynamic_at, dynamic_bytes, 8),
        (_PT_GNU_STACK, 0, 0, 8),
    ]
    for kind, at, size, alignment in segments:
        header += struct.pack("=II6Q", kind, _READ_WRITE, at, at, at, size, size, alignment)
    tags = {
        _DT_HASH: hashes_at,
        _DT_STRTAB: strings_at,
        _DT_SYMTAB: symbols_at,
        _DT_STRSZ: len(strings),
        _DT_SYMENT: 24,
    }
    dynamic = b"".join(struct.pack("=QQ", *entry) for entry in tags.items()) + bytes(16)
    return header + dynamic + symbols + hashes + strings
