"""Checks a Metal kernel's types and address spaces with clang, where there is no Metal compiler.

The emulator's g++ sees no address spaces. OpenCL's are Metal's under other names, except that a pointer may leave its
space unsaid, and is then `__generic`. Metal refuses that, so this does too. Neither bfloat16 nor registers are checked.
"""

import functools
import math
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import mlx.core as mx

MAX_BUFFERS = 31
_LEAST_DEVICE_ELEMENTS = 8
_CLANG = ("clang", "-xclcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "--target=spir64", "-fsyntax-only", "-w")
_STUB = Path(__file__).with_name("metal_as_opencl.h")
_ATTRIBUTES = {
    "uint3": """dispatch_threads_per_threadgroup grid_origin grid_size thread_position_in_grid threads_per_grid
        thread_position_in_threadgroup threadgroup_position_in_grid threadgroups_per_grid threads_per_threadgroup""",
    "uint": """dispatch_quadgroups_per_threadgroup dispatch_simdgroups_per_threadgroup quadgroup_index_in_threadgroup
        quadgroups_per_threadgroup simdgroup_index_in_threadgroup simdgroups_per_threadgroup thread_execution_width
        thread_index_in_quadgroup thread_index_in_simdgroup thread_index_in_threadgroup threads_per_simdgroup""",
}
_LAYOUT_BUFFERS = {"_shape": "int*", "_strides": "int64_t*", "_ndim": "int&"}
# The nodes of clang's syntax tree whose type the source spells out. Elsewhere `__generic` is clang's own doing.
_SPELLED_NODE = re.compile(
    r"(?:Var|ParmVar|Field|Function|CXXMethod|Typedef|TypeAlias)Decl|(?:CStyle|CXX(?:Static|Reinterpret|Const))CastExpr"
)
_GENERIC_POINTER = re.compile(r"__generic\b[^']*[*&]")


@functools.cache
def has_clang() -> bool:
    try:
        return subprocess.run([*_CLANG, "-"], input=b"", capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def find_faults(
    inputs: Mapping[str, tuple[mx.Dtype, Sequence[int]]],
    outputs: Mapping[str, mx.Dtype],
    source: str,
    header: str = "",
    template: Sequence[tuple[str, mx.Dtype | int | bool]] = (),
) -> list[str]:
    """What Metal would refuse. `inputs` gives each one's type and shape. Clang runs once for each distinct program."""
    buffers = []
    for name, (dtype, shape) in inputs.items():
        space = "constant" if math.prod(shape) < _LEAST_DEVICE_ELEMENTS else "device"
        buffers.append(f"const {space} {_spelled(dtype)}{'*' if shape else '&'} {name}")
        used = (suffix for suffix in _LAYOUT_BUFFERS if shape and name + suffix in source)
        buffers += [f"const constant {_LAYOUT_BUFFERS[suffix]} {name}{suffix}" for suffix in used]
    buffers += [f"device {_spelled(dtype)}* {name}" for name, dtype in outputs.items()]
    if len(buffers) > MAX_BUFFERS:
        return [f"it binds {len(buffers)} buffers, and Metal allows {MAX_BUFFERS}"]
    attributes = [f"{kind} {name}" for kind, names in _ATTRIBUTES.items() for name in names.split() if name in source]

    # An OpenCL kernel cannot be a template. An empty one stands where MLX's would, after the header's last words.
    lines = [re.sub(r"#include <metal_\w+>", "", header), "template <int> void templated();" if template else ""]
    lines.append(f"__kernel void checked({', '.join(buffers + attributes)}) {{")
    for name, value in template:
        if isinstance(value, mx.Dtype):
            lines.append(f"using {name} = {_spelled(value)};")
        else:
            lines.append(f"constexpr {type(value).__name__} {name} = {int(value)};")
    return list(_faults_of("\n".join([*lines, source, "}"])))


def _spelled(dtype: mx.Dtype) -> str:
    name = str(dtype).removeprefix("mlx.core.")
    return {"float32": "float", "bool": "bool"}.get(name, f"{name}_t")


@functools.cache
def _faults_of(program: str) -> tuple[str, ...]:
    command = [*_CLANG, "-include", _STUB, "-fno-color-diagnostics", "-Xclang", "-ast-dump", "-"]
    done = subprocess.run(command, input=program, capture_output=True, text=True)
    if done.returncode:
        return (done.stderr,)
    faults, implicit_depth = [], math.inf
    for line in done.stdout.splitlines():
        node = line.lstrip("|`- ")
        depth = len(line) - len(node)
        if depth > implicit_depth:
            continue
        # The copy constructors that clang makes up take generic references, and so may Metal's own library.
        is_made_up = " implicit " in node or (node.startswith("NamespaceDecl") and node.endswith(" metal"))
        implicit_depth = depth if is_made_up else math.inf
        if not is_made_up and _SPELLED_NODE.match(node) and _GENERIC_POINTER.search(node):
            faults.append(f"a pointer or reference has no address space: {re.sub(r' 0x[0-9a-f]+', '', node)}")
    return tuple(faults)
