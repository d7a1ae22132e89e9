"""The Triton encoders: on a GPU if there is one, else under TRITON_INTERPRET=1, and compiled ahead of time."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

import kvplugins
from counting import counting, meta_as_cuda
from kvplugins_policies.calibrated import encoding
from kvplugins_policies.kernels import analysis, encoding_checks, fitting, gpu_encoding, reference, transform
from kvplugins_policies.kernels.turning import turning_of
from kvplugins_policies.kivi import Kivi
from launching import LAYER, MetaCalibrated, counted_updates
from transformed import random_coder

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(not ON_GPU and not os.environ.get("TRITON_INTERPRET"), reason="run `tox -e triton`"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter computes with numpy
]
ROTATION = kvplugins.Rotation(frequencies=(1e-4, 1.0, -0.3, 1e-3), start=1)


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(gpu_encoding, "_verdicts", {})
    monkeypatch.setattr(gpu_encoding, "_warned", set())


@pytest.fixture
def trusted(monkeypatch):
    kernels("quantize")
    monkeypatch.setattr(gpu_encoding, "_passes", lambda *args: True)


def kernels(name):
    return import_module(f"kvplugins_policies.kernels.triton_{name}")


def run(name, *arguments):
    results, launches = kernels(name).prepare(*arguments)
    for launch in launches:
        launch.run()
    return results


def coder_of(heads, dim, rotation=None, **changes):
    coder = random_coder(random.Random(dim), heads, dim)
    tables = {"basis": coder.basis.to(DEVICE), "mean": coder.mean.to(DEVICE), "turning": turning_of(rotation, DEVICE)}
    return replace(coder, **tables, **changes)


def agreement(found, expected):
    return float((found.cpu() == expected.cpu()).float().mean())


def assert_quantizes_as_the_reference(x, bits, size, least=0.98):
    found, expected = run("quantize", x, bits, size), reference.quantize(x.cpu(), bits, size)
    for name, part in expected.items():
        assert (found[name].shape, found[name].dtype) == (part.shape, part.dtype)
        assert agreement(found[name], part) >= least


@pytest.mark.parametrize(
    ("shape", "bits", "size", "dtype", "view"),
    [
        ((1, 1, 1, 32, 64), 4, 32, torch.bfloat16, lambda x: x),
        ((1, 1, 1, 32, 40), 2, 32, torch.float16, lambda x: x.mT),
        ((1, 1, 1, 5, 7), 2, 3, torch.float32, lambda x: x),
        ((2, 2, 2, 9, 12), 8, 64, torch.bfloat16, lambda x: x.transpose(0, 2)[..., 1:, 1::2]),
        ((1, 1, 1, 3, 600), 4, 1024, torch.float64, lambda x: x),
        ((1, 1, 1, 33, 1), 4, 1, torch.float32, lambda x: x),
    ],
)
def test_it_quantizes_as_the_reference_does(shape, bits, size, dtype, view):
    assert_quantizes_as_the_reference(view((torch.randn(shape) * 3 + 1).to(DEVICE, dtype)), bits, size)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 2), (torch.bfloat16, 4), (torch.float16, 8)])
def test_huge_constant_and_tiny_groups_are_the_references_and_a_nan_stays_in_its_own(dtype, bits):
    top, tiny = torch.finfo(dtype).max, torch.finfo(dtype).tiny
    rows = [[0] * 4, [3.3] * 4, [top, -top] * 2, [top] * 4, [-top] * 4, [top / 3, 0, 0, 0], [0, tiny, 2 * tiny, 0]]
    x = torch.tensor([[[[*rows, [torch.inf, 0, 0, 0], [1, torch.nan, 2, 3]]]]], dtype=torch.float64).to(dtype)
    found = {name: part.cpu() for name, part in run("quantize", x.to(DEVICE), bits, 4).items()}
    torch.testing.assert_close(found, reference.quantize(x, bits, 4), rtol=0, atol=0, equal_nan=True)
    assert reference.dequantize(found, bits, 4, dtype).isfinite().all(4).flatten().tolist() == [True] * 8 + [False]


@pytest.mark.parametrize("axis", range(5))
def test_offsets_are_right_past_32_bits(axis):
    """Each stride fits 32 bits, but twice it does not. An offset that wraps reads the zeros at the memory's start."""
    far, shape, strides = 2**30 + 64, [1, 1, 1, 3, 3], [0, 0, 0, 3, 1]
    shape[axis], strides[axis] = 3, far
    try:
        memory = torch.empty(2**31 + 2 * far + 16, dtype=torch.float16, device=DEVICE)  # only a few pages are touched
    except RuntimeError:
        pytest.skip("needs 8 GiB of address space")
    memory[:256] = 0
    x = memory.as_strided(shape, strides, 2**31)
    x.copy_(torch.randn(shape))
    assert_quantizes_as_the_reference(x, 8, 4, least=0.8)


@pytest.mark.parametrize(
    ("dim", "rotation", "scattered"), [(10, ROTATION, False), (9, ROTATION, True), (70, None, False)]
)
def test_coordinates_and_runs_are_the_references(dim, rotation, scattered):
    steps = torch.randint(1, 4, (1, 2, 2, 128)) if scattered else torch.ones(1, 1, 2, 128, dtype=torch.int64)
    steps[:, :, 1, 40] = 500
    positions = steps.cumsum(3) + 10**7
    positions[..., :3] = positions[..., 60:70] = -1
    x = torch.randn(1, 2, 128, 2, dim).to(DEVICE, torch.bfloat16).permute(0, 3, 1, 2, 4)
    overflow = torch.zeros((), dtype=torch.int32, device=DEVICE)
    arguments = (x, positions.to(DEVICE).expand(1, 2, -1, -1), coder_of(2, dim, rotation), scattered, overflow)
    torch.testing.assert_close(run("analysis", *arguments), analysis.analyse(*arguments), rtol=0, atol=2e-5)
    assert not overflow


@pytest.mark.parametrize(("jumps", "overflows"), [(7, 0), (8, 1)])
def test_too_many_runs_are_flagged(jumps, overflows):
    positions = (torch.arange(128) + torch.arange(128).clamp_max(jumps)).view(1, 1, 1, -1).to(DEVICE)
    overflow = torch.zeros((), dtype=torch.int32, device=DEVICE)
    arguments = (torch.randn(1, 1, 1, 128, 9, device=DEVICE), positions, coder_of(1, 9, ROTATION), False, overflow)
    found = run("analysis", *arguments)
    assert overflow == overflows
    torch.testing.assert_close(found, analysis.analyse(*arguments), rtol=0, atol=2e-5)


@pytest.mark.parametrize(("dim", "head_bytes"), [(1, (1,)), (7, (2, 6)), (20, (4,))])
def test_it_fits_as_the_reference_does(dim, head_bytes):
    coder = coder_of(len(head_bytes), dim, head_bytes=head_bytes)
    usable = (torch.rand(1, 1, 1, 128) < 0.8).to(DEVICE)
    x = (torch.randn(1, len(head_bytes), 1, dim, 128) * torch.randn(dim, 1).exp() + torch.randn(dim, 1)).to(DEVICE)
    x = x.where(usable.unsqueeze(3), torch.nan)
    for found, expected in zip(run("fit", x, usable, coder), fitting.fit(x, usable, coder)):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert agreement(found, expected) > 0.97


def test_any_size_is_fitted_and_equal_coordinates_get_bits_in_order():
    x = torch.randn(1, 1, 1, 1, 128) * torch.tensor([1e-12, 1e30, torch.nan]).view(3, 1, 1)
    x, coder = x.expand(1, 1, 3, 3, 128).to(DEVICE), coder_of(1, 3, head_bytes=(1,))
    coder = replace(coder, mean=torch.zeros_like(coder.mean))
    usable = torch.ones(1, 1, 1, 128, dtype=torch.bool, device=DEVICE)
    header, expected = run("fit", x, usable, coder)[0], fitting.fit(x, usable, coder)[0]
    assert (header[0, 0, :2, :3] & 7).tolist() == [[3, 3, 2]] * 2
    assert header[:, :, :2].equal(expected[:, :, :2])
    assert header[0, 0, 2, 3:].view(torch.bfloat16).isnan().all()


def test_a_block_with_no_usable_token_is_passed_over_and_decodes_to_zeros(monkeypatch):
    if not ON_GPU:  # the interpreter would call these
        monkeypatch.setattr(kernels("fit"), "_tile", None)
        monkeypatch.setattr(kernels("analysis"), "_positions_of", None)
    coder, positions = coder_of(2, 10, ROTATION), torch.full((1, 2, 1, 128), -1, device=DEVICE)
    x, overflow = torch.zeros(1, 2, 1, 128, 10, device=DEVICE), torch.zeros((), dtype=torch.int32, device=DEVICE)
    coordinates, runs = run("analysis", x, positions, coder, False, overflow)
    header, codes = run("fit", coordinates.fill_(torch.nan), positions >= 0, coder)
    parts = {f"codes@{head}": codes[:, head : head + 1, :, :count] for head, count in enumerate(coder.head_bytes)}
    assert transform.decode(parts | {"header": header, "runs": runs}, coder, torch.float32).abs().max() < 1e-15
    assert runs.equal(analysis.analyse(x, positions, coder, False, overflow).runs) and not overflow


def calls():
    """For each encoder: the function that checks it first, and some arguments."""
    x, coder = torch.randn(1, 1, 1, 128, 9, device=DEVICE), coder_of(1, 9, ROTATION, head_bytes=(1,))
    positions = torch.arange(128, device=DEVICE).view(1, 1, 1, -1)
    overflow = torch.zeros((), dtype=torch.int32, device=DEVICE)
    return {
        "quantize": (gpu_encoding.quantize, (torch.randn(1, 1, 1, 16, 32, device=DEVICE).half(), 4, 32)),
        "analysis": (gpu_encoding.analyse, (x, positions, coder, False, overflow)),
        "fit": (gpu_encoding.fit, (x.mT, positions >= 0, coder)),
    }


@pytest.mark.parametrize("name", ["quantize", "analysis", "fit"])
def test_an_encoder_is_checked_once_and_then_used(name, monkeypatch):
    (encode, arguments), ran = calls()[name], []
    state = torch.get_rng_state()
    assert encode(*arguments) is not None
    assert torch.get_rng_state().equal(state)
    monkeypatch.setattr(kernels("encoding").Launch, "run", lambda launch: ran.append(launch.variant))
    assert encode(*arguments) is not None
    assert {tuple(ran): True} == gpu_encoding._verdicts


@pytest.mark.parametrize("name", ["quantize", "analysis", "fit"])
@pytest.mark.parametrize(
    "fault", [lambda launch: 1 / 0, lambda launch: [x.fill_(1) for x in launch.arguments[1:] if is_result(x)]]
)
def test_an_encoder_that_fails_its_check_warns_once_and_declines(name, fault, monkeypatch):
    encode, arguments = calls()[name]
    monkeypatch.setattr(kernels("encoding").Launch, "run", fault)
    with pytest.warns(UserWarning, match="failed its check") as warned:
        assert encode(*arguments) is None and encode(*arguments) is None
    assert len(warned) == 1


def test_an_encoder_whose_check_ran_out_of_memory_is_checked_again(monkeypatch):
    def run_out(launch):
        raise torch.OutOfMemoryError

    encode, arguments = calls()["quantize"]
    with monkeypatch.context() as patched:
        patched.setattr(kernels("encoding").Launch, "run", run_out)
        with pytest.raises(torch.OutOfMemoryError):
            encode(*arguments)
    assert encode(*arguments) is not None


def is_result(x):
    return isinstance(x, torch.Tensor) and x.ndim > 3 and x.is_contiguous() and x.dtype != torch.int64


@pytest.mark.parametrize("shape", [(32, 128), (3, 20), (1, 16), (16, 1), (1, 1)])
def test_the_check_runs_the_variant_of_any_layout(shape):
    for dtype in (torch.bfloat16, torch.float32):
        x = torch.empty(2, 2, 2, shape[0], 8 * shape[1], dtype=dtype, device=DEVICE)
        views = [x[..., : shape[1]], x[..., 1 : shape[1] + 1], x[..., ::8], x[..., ::8].contiguous()]
        for view in (*views, *(view.mT for view in views)):
            real, trial = (
                kernels("quantize").prepare(y, 4, 32)[1][0] for y in (view, encoding_checks._laid_out_as(view, 2))
            )
            assert real.variant == trial.variant


def test_no_check_runs_during_a_capture(monkeypatch):
    encode, arguments = calls()["quantize"]
    monkeypatch.setattr(gpu_encoding, "is_capturing", lambda device: True)
    with pytest.warns(UserWarning, match="inside a CUDA graph"):
        assert encode(*arguments) is None
    assert not gpu_encoding._verdicts


@pytest.mark.parametrize(("rows", "chunk"), [(16, 8192), (1, 512), (64, 2**17)])
def test_a_chunk_of_kivi_takes_at_most_20_launches(trusted, rows, chunk):
    counts = counted_updates(Kivi(), [chunk] * 4, rows)
    assert all(len(count.launches) <= 20 and not count.waits for count in counts)
    assert all("quantize_groups" in count.launches for count in counts)
    assert counts[1].largest == 0  # no operator copies the tokens on their way to the kernel


def test_left_padding_adds_a_fixed_number_of_launches(trusted):
    short, long = (counted_updates(Kivi(), [chunk] * 3, padding=100) for chunk in (2048, 2**16))
    assert [count.launches for count in short] == [count.launches for count in long]
    assert len(long[0].launches) <= 40 and not long[0].waits


def test_a_step_of_kivi_is_two_copies_and_a_few_more_when_it_seals(trusted):
    steps = sorted(len(count.launches) for count in counted_updates(Kivi(), [1024, *[1] * 64])[1:])
    assert steps[:60] == [2] * 60 and 8 <= steps[-1] <= 14


def test_a_block_of_calibrated_takes_four_launches_for_keys_and_three_for_values(trusted):
    counted_updates(MetaCalibrated(), [1])  # the first use copies tables
    x = torch.empty(16, 8, 1, 128, 128, dtype=torch.bfloat16, device="meta")
    positions = x.new_empty(16, 1, 1, 128, dtype=torch.int64).expand(-1, 8, -1, -1)
    with meta_as_cuda(), counting() as counts:
        for role in ("keys", "values"):
            site = kvplugins.Site(role=role, layer=LAYER, width=128, dtype=x.dtype, positions=positions)
            MetaCalibrated().encode(x, site)
    assert counts.launches == ["find_runs", *["find_coordinates", "ge", "fit_blocks"] * 2] and not counts.waits


@pytest.mark.skipif(not ON_GPU, reason="needs CUDA")
def test_both_codecs_encode_in_a_cuda_graph():
    x, coder = torch.zeros(2, 2, 1, 128, 16, dtype=torch.bfloat16, device=DEVICE), coder_of(2, 16, ROTATION)
    positions = torch.full(x.shape[:4], -1, device=DEVICE)
    site = kvplugins.Site(role="keys", layer=LAYER, width=16, dtype=x.dtype, positions=positions)

    def encode():
        return Kivi(group_size=128).encode(x, site) | encoding.encode(x, site, coder)

    encode()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = encode()
    x.normal_()
    positions.copy_(torch.arange(128))
    graph.replay()
    torch.testing.assert_close(captured, encode(), rtol=0, atol=0)


def test_they_compile_ahead_of_time_without_spills(tmp_path):
    """In a new process, since the interpreter replaces the compiler."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compiling_encoders.py")
    process = subprocess.run([sys.executable, script, "80", "90"], env=env, capture_output=True, text=True)
    reports = [json.loads(line) for line in process.stdout.splitlines()]
    assert [report["capability"] for report in reports] == [80] * 6 + [90] * 6, process.stderr
    for report in reports:
        assert not report["spilled"] and report["shared"] <= 48 * 1024 and report["is_one_variant"], report
        assert report["has_wide_loads"] or report["name"] == "find_runs", report
