"""The interpreter accepts code that the compiler does not, and compiling needs no GPU."""

import os
import subprocess
import sys

import pytest

TYPES = {
    "*i64": ["description", "offsets", "order", "run_stop"],
    "*i32": ["indices", "lookup_row", "lookup_bag", "sorted_row", "fault"],
    "*fp32": ["weight", "squares", "out", "grad", "lookup_scale", "pieces"],
    "i32": ["batch", "count", "width"],
    "fp32": ["lr", "eps"],
}
CONSTANTS = {"BAGS": 64, "LANES": 64, "DIM": 16, "PIECE": 64, "ADAGRAD": True}


def compile_all():
    import triton
    from triton.backends.compiler import GPUTarget

    from ctrflow.kernels.triton_backward import piece_kernel, update_kernel
    from ctrflow.kernels.triton_forward import pool_kernel

    types = {name: kind for kind, names in TYPES.items() for name in names}
    for kernel in (pool_kernel, piece_kernel, update_kernel):
        signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
        constants = {name: CONSTANTS[name] for name in kernel.arg_names if name not in types}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        print(len(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]))


def test_every_kernel_compiles_for_hopper(tmp_path):
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    code = f"from {__name__} import compile_all; compile_all()"
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [int(size) > 1000 for size in done.stdout.split()] == [True] * 3
