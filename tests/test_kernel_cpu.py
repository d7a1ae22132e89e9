import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import kvplugins
from calls import assert_matches_reference, random_call
from kvplugins_policies.kernels import cpu, reference

LEVELS = range(len(cpu.instruction_sets())) if cpu.library() else [0]


def test_the_c_kernel_was_built():
    assert cpu.library() is not None


@pytest.mark.parametrize("level", LEVELS)
def test_attention_matches_the_reference_on_random_shapes(level):
    for seed in range(200):
        call, packing = random_call(seed)
        assert_matches_reference(cpu.attend(call, packing, level), call, packing)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_number_of_threads_gives_the_same(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for seed in range(25):
            call, packing = random_call(seed)
            assert_matches_reference(cpu.attend(call, packing), call, packing)
    finally:
        torch.set_num_threads(before)


def test_it_shares_the_threads_of_torch_and_runs_without_them(monkeypatch):
    assert bool(cpu.torch_parallel()) == torch.backends.openmp.is_available()
    monkeypatch.setattr(cpu, "torch_parallel", lambda: 0)
    assert "on one thread" in kvplugins.installed_policies()["kivi"].status()
    for seed in range(25):
        call, packing = random_call(seed)
        assert_matches_reference(cpu.attend(call, packing), call, packing)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_a_build_by_clang_matches_the_reference(tmp_path, monkeypatch):
    source, library = Path(cpu.__file__).with_name("native.c"), tmp_path / "clang.so"
    subprocess.run(["clang", "-O3", "-shared", "-fPIC", "-Wno-psabi", source, "-o", library], check=True)
    native = cpu.load(str(library))
    monkeypatch.setattr(cpu, "library", lambda: native)
    for seed in range(60):
        call, packing = random_call(seed)
        assert_matches_reference(cpu.attend(call, packing, seed % 3), call, packing)


def quantizers():
    return [reference.quantize] + [lambda *args, level=level: cpu.quantize(*args, level) for level in LEVELS]


def round_trip(quantize, x, bits, size):
    return reference.dequantize(quantize(x, bits, size), bits, size, x.dtype).to(x.dtype)


@pytest.mark.parametrize("quantize", quantizers())
def test_codes_are_packed_as_the_layout_says(quantize):
    parts = quantize(torch.tensor([[[[[0.0, 1, 2, 3], [13, 12, 11, 10], [-6, 0, -2, -4]]]]]), 2, 4)
    assert parts["codes"].flatten().tolist() == [0b001100, 0b111001, 0b100110, 0b010011]
    assert parts["scales"].flatten().tolist() == pytest.approx([1, 1, 2, 0, 10, -6], abs=0.07)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_c_quantizes_as_the_reference_does(level, bits):
    torch.manual_seed(bits)
    for depth, lanes, size in [(64, 32, 32), (32, 80, 32), (5, 7, 3), (33, 1, 1), (3, 16, 64)]:
        x = torch.randn(2, 3, 4, depth, lanes) * 3 + torch.randn(depth, 1)
        ours, theirs = cpu.quantize(x, bits, size, level), reference.quantize(x, bits, size)
        assert {name: part.shape for name, part in ours.items()} == {name: part.shape for name, part in theirs.items()}
        errors = [(reference.dequantize(parts, bits, size, x.dtype) - x).norm() for parts in (ours, theirs)]
        assert errors[0] <= 1.03 * errors[1] + 1e-4 * x.norm()


@pytest.mark.parametrize("quantize", quantizers())
def test_refit_beats_the_plain_range(quantize):
    x = torch.randn(1, 1, 8, 64, 32, generator=torch.Generator().manual_seed(0))
    low, step = x.amin(-1, keepdim=True), (x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)) / 3
    plain = ((x - low) / step).round() * step + low
    assert (round_trip(quantize, x, 2, 32) - x).norm() < 0.85 * (plain - x).norm()


@pytest.mark.parametrize("quantize", quantizers())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_finite_input_stays_finite_and_close(quantize, dtype, bits):
    top = torch.finfo(dtype).max
    rows = [[0, 0, 0, 0], [3.3] * 4, [top, -top, top, -top], [top] * 4, [-top] * 4, [top / 3, 0, 0, 0]]
    x = torch.tensor([[[rows]]], dtype=torch.float64).to(dtype)
    errors = (round_trip(quantize, x, bits, 4).double() - x.double()).abs()
    assert (errors <= 0.02 * x.double().abs().amax(-1, keepdim=True)).all()
    tiny = torch.tensor([[[[[0, 1, 2, 3]]]]]).to(dtype) * torch.finfo(dtype).tiny / 4
    assert round_trip(quantize, tiny, bits, 4).isfinite().all()


def spoiled(call):
    keys, values = call.keys, call.values
    yield replace(call, length=call.length + 1)
    yield replace(call, skip=-1, length=call.length + call.skip + 1)
    yield replace(call, query=call.query[..., :-1])
    yield replace(call, query=torch.cat([call.query] * 2))
    yield replace(call, mask=torch.ones(1, 1, 1, call.length + 1, dtype=torch.bool))
    yield replace(call, values=replace(values, tail=values.tail[:, :, 1:]))
    yield replace(call, values=replace(values, first=values.first[:, :, 1:]))
    yield replace(call, first_columns=call.first_columns.int())
    yield replace(call, keys=replace(keys, blocks={**keys.blocks, "codes": keys.blocks["codes"][..., 1:, :]}))
    yield replace(call, keys=replace(keys, blocks={**keys.blocks, "scales": keys.blocks["scales"].half()}))
    yield replace(call, values=replace(values, blocks={name: x[:, :, 1:] for name, x in values.blocks.items()}))


def test_shapes_are_checked_before_the_kernel_runs():
    calls = map(random_call, range(100))
    call, packing = next(
        c for c in calls if c[0].keys.blocks and c[0].keys.first is not None and c[0].keys.tail.numel()
    )
    for bad in spoiled(call):
        with pytest.raises(kvplugins.KVPluginsError):
            cpu.attend(bad, packing)


SANITIZED = """
import sys, torch
from calls import random_call, assert_matches_reference
from kvplugins_policies.kernels import cpu
native = cpu.load(sys.argv[1])
cpu.library = lambda: native
for seed in range(1000, 1120):
    call, packing = random_call(seed)
    for level in range(3):
        assert_matches_reference(cpu.attend(call, packing, level), call, packing)
        cpu.quantize(torch.randn(1, 2, 3, seed % 37 + 1, seed % 71 + 1), packing.key_bits, packing.group_size, level)
print("clean", flush=True)
cpu.checked_blocks = lambda call, packing: 50  # more than there are: the sanitizer must notice
call, packing = next(c for c in map(random_call, range(100)) if c[0].keys.blocks and c[0].mask is None)
cpu.attend(call, packing)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer")
def test_no_stray_access_under_address_sanitizer(tmp_path):
    source, library = Path(cpu.__file__).with_name("native.c"), tmp_path / "sanitized.so"
    flags = ["-O1", "-shared", "-fPIC", "-fsanitize=address", "-Wno-psabi", "-DUNROLLED="]
    subprocess.run(["gcc", *flags, source, "-o", library], check=True)
    found = [
        subprocess.check_output(["gcc", f"-print-file-name={n}"], text=True).strip()
        for n in ("libasan.so", "libstdc++.so.6")
    ]
    env = {"LD_PRELOAD": " ".join(found), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(
        [sys.executable, "-c", SANITIZED, library], env=os.environ | env, capture_output=True, text=True
    )
    assert run.stdout == "clean\n", run.stderr
    assert "AddressSanitizer" in run.stderr
