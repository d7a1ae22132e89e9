"""The Triton kernel: on a GPU if there is one, else under TRITON_INTERPRET=1, and compiled ahead of time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from calls import assert_matches_reference, random_call
from kvplugins_policies.kernels import Packing, gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(DEVICE == "cpu" and not os.environ.get("TRITON_INTERPRET"), reason="run `tox -e triton`"),
]


@pytest.fixture
def kernel():
    from kvplugins_policies.kernels import triton_kernel

    gpu.is_trusted.cache_clear()
    return triton_kernel


@pytest.mark.parametrize("seed", range(40))
def test_attention_matches_the_reference_on_random_shapes(kernel, seed, monkeypatch):
    monkeypatch.setattr(kernel, "_MIN_TOKENS_PER_PROGRAM", 32)
    call, packing = random_call(seed, DEVICE, small=True)
    assert_matches_reference(kernel.attend(call, packing), call, packing)


def test_the_launch_reads_no_tensor(kernel):
    """Meta tensors have no contents, so anything that would wait for a device raises."""
    call, packing = random_call(0, "meta", small=True)
    output, launches = kernel.launches(call, packing)
    assert output.is_meta and len(launches) == 2


def test_a_kernel_that_passes_its_check_is_used(kernel):
    call, packing = random_call(3, DEVICE, small=True)
    assert_matches_reference(gpu.attend(call, packing), call, packing)


@pytest.mark.parametrize("fault", [lambda output: output * 1.2, lambda output: 1 / 0])
def test_a_kernel_that_fails_its_check_warns_and_declines(kernel, fault, monkeypatch):
    attend, (call, packing) = kernel.attend, random_call(3, DEVICE, small=True)
    monkeypatch.setattr(kernel, "attend", lambda *args: fault(attend(*args)))
    with pytest.warns(UserWarning, match="failed its check"):
        assert gpu.attend(call, packing) is None


def compile_for(capability):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from kvplugins_policies.kernels import triton_kernel

    def type_of(value):
        return (
            tuple(map(type_of, value))
            if isinstance(value, tuple)
            else "i32"
            if type(value) is int
            else mangle_type(value)
        )

    for bits, dtype, additive in ((2, torch.float32, False), (4, torch.bfloat16, False), (8, torch.float16, True)):
        packing = Packing(bits, bits, 32)
        call = gpu._trial(torch.device("cpu"), packing, (128, 128), dtype)
        call.mask = call.mask.to(dtype) if additive else call.mask
        for function, _, arguments, constants in triton_kernel.launches(call, packing)[1]:
            signature = dict(zip(function.arg_names, map(type_of, arguments))) | dict.fromkeys(constants, "constexpr")
            source = triton.compiler.ASTSource(function, signature, constants)
            compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
            assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
            assert compiled.metadata.shared <= 96 * 1024
            print("compiled")


@pytest.mark.parametrize("capability", [80, 90])
def test_it_compiles_ahead_of_time(capability, tmp_path):
    """In a new process, since the interpreter replaces the compiler."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    code = f"import test_kernel_triton as this; this.compile_for({capability})"
    run = subprocess.run(
        [sys.executable, "-c", code], env=env, cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert run.stdout.count("compiled") == 6, run.stderr
