"""The Triton attention: on a GPU if there is one, else under TRITON_INTERPRET=1, and compiled ahead of time."""

import gc
import json
import os
import subprocess
import sys
import warnings
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import interpreter
import kvplugins
import models
from calls import assert_matches_reference, exact_call, moved, random_call, with_random_options
from kvplugins._fixed import ops
from kvplugins_policies import kernels
from kvplugins_policies.kernels import Packing, gpu, reference, triton_runs, triton_trial
from kvplugins_policies.kernels.triton_trial import Trial
from kvplugins_policies.kernels.triton_variant import Kind, kind_of
from transformed import assert_close_to, random_transformed_call

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
CPU, META = torch.device("cpu"), torch.device("meta")
TRANSFORMED_SEEDS = [2, 8, 17]
MOST_SPILLED_BYTES = 128
pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(DEVICE == CPU and not os.environ.get("TRITON_INTERPRET"), reason="run `tox -e triton`"),
]


def exact(dtype="fp16", dim=16, **changes):
    return Kind(dim, dim, dtype, dtype, dtype, "uint8", "", False, 0, 8)._replace(**changes)


def packed(dtype="fp16", dim=16, bits=4, **changes):
    return exact(dtype, dim, blocks="packed", group=32, key_bits=bits, value_bits=bits, first=4)._replace(**changes)


def transformed(dtype="fp16", dim=16, **changes):
    return exact(dtype, dim, blocks="transformed", group=128, code_heads=2, runs=8, first=4)._replace(**changes)


@pytest.fixture(autouse=True)
def launcher(monkeypatch):
    from kvplugins_policies.kernels import triton_launch

    if DEVICE == CPU:
        interpreter.mend(monkeypatch)
    monkeypatch.setattr(gpu, "_verdicts", {})
    gpu._warn.cache_clear()
    return triton_launch


@pytest.fixture
def attend(launcher):
    """Takes a call on the CPU, and runs it on the device."""

    def run(call, packing):
        call, packing = moved(call, DEVICE), moved(packing, DEVICE)
        return launcher.attend(call, packing, kind_of(call, packing)).cpu()

    return run


@pytest.fixture
def launches(launcher, monkeypatch):
    """Records the launches instead of starting them."""
    recorded = []
    monkeypatch.setattr(launcher, "start", lambda launch, *_: recorded.append(launch))
    return recorded


# Against the reference


@pytest.mark.parametrize("seed", range(9))
def test_attention_matches_the_reference_on_random_shapes(attend, seed):
    call, packing = random_call(seed, small=True)
    call = with_random_options(call, seed)
    assert_matches_reference(attend(call, packing), call, packing)


@pytest.mark.parametrize(
    "kind",
    [
        packed("bf16", 48, key_bits=2, value_dim=80, group=16, rows=16),
        packed("fp16", 32, bits=2, key_bits=8, group=128, mask="fp16", first=9),
        packed("fp32", 16, value_bits=8, has_softcap=True, sinks="bf16"),
        exact("bf16", 512, value_dim=5, mask=""),
    ],
    ids=["bfloat16", "blocks longer than a tile", "float32", "exact"],
)
def test_each_way_of_reading_matches_the_reference(attend, kind):
    trial = Trial(kind, CPU)
    call = trial.in_segments()
    assert_matches_reference(attend(call, trial.packing), call, trial.packing)


@pytest.mark.parametrize("seed", TRANSFORMED_SEEDS)
def test_transformed_blocks_match_the_reference(attend, seed):
    call, transform = random_transformed_call(seed)
    assert_close_to(attend(call, transform), reference.attend(call, transform))


@pytest.mark.parametrize("sealed", [False, True])
def test_uneven_heads_are_read_from_their_starts(attend, sealed):
    torch.manual_seed(0)
    size, packing = (16, Packing(4, 4, 16)) if sealed else (1, None)
    keys, values = torch.randn(2, 1, 1, 6, size, 16)
    if sealed:
        keys, values = reference.quantize(keys.mT, 4, size), reference.quantize(values, 4, size)
    else:
        keys, values = {"tokens": keys[:, :, :, 0]}, {"tokens": values[:, :, :, 0]}
    # Of 4 columns, head 0 has the last 2, and head 1 all.
    segment = kvplugins.Segment(keys=keys, values=values, sealed=sealed, starts=torch.tensor([[-2, 2]]), length=4)
    length, tail = 4 * size + 1, torch.randn(1, 2, 1, 16)
    mask = torch.arange(length) >= torch.tensor([2 * size, 0]).view(1, 2, 1, 1)
    call = exact_call(torch.randn(1, 2, 1, 16), tail, tail, segments=[segment], length=length, mask=mask)
    assert_matches_reference(attend(call, packing), call, packing)


def test_float16_does_not_overflow_at_the_ends_of_its_range(attend):
    torch.manual_seed(0)
    x = torch.randn(1, 1, 2, 16, 16).sign() * 65504
    call, packing = exact_call(*(torch.zeros(1, 1, n, 16).half() for n in (1, 0, 0)), length=32), Packing(2, 2, 16)
    call.query[..., 0] = 1e-4
    call.keys.blocks = call.values.blocks = reference.quantize(x, 2, 16)
    torch.testing.assert_close(attend(call, packing).float(), reference.attend(call, packing), atol=200, rtol=0)


@pytest.mark.parametrize("far", ["rows", "heads", "tokens"])
def test_offsets_are_right_past_two_to_the_31(launcher, far):
    """Each stride fits 32 bits, but twice the stride does not. On the CPU, the memory between is never touched."""
    torch.manual_seed(0)
    axis, stride = ["rows", "heads", "tokens"].index(far), 2**30 + 4096
    strides = [144, 48, 16, 1]
    strides[axis] = stride
    x = torch.empty(2 * stride + 4096, dtype=torch.float16, device=DEVICE).as_strided((3, 3, 3, 16), strides)
    x.copy_(torch.randn(3, 3, 3, 16))
    call = exact_call(torch.randn(3, 3, 1, 16).to(x), x, x, scale=0.1)
    assert triton_runs.span(x, [])[0] == x.data_ptr()  # and not a compact copy
    assert_matches_reference(launcher.attend(call, None, kind_of(call, None)), call, None)


# Fixed shapes


def partly_filled(kind, blocks, tokens):
    """A call and its packing, whose mask hides what is not filled."""
    trial = Trial(kind, CPU)
    call = trial.with_filled()
    sealed = call.length - call.keys.tail.shape[2]
    call.mask[..., blocks * kind.group : sealed] = call.mask[..., sealed + tokens :] = False
    return replace(call, filled=torch.tensor([blocks, tokens])), trial.packing


@pytest.mark.parametrize(
    ("kind", "blocks", "tokens"), [(packed(), 3, 70), (packed(), 0, 1), (exact(), 0, 65), (transformed(), 1, 0)]
)
def test_nothing_is_read_beyond_what_is_filled(attend, kind, blocks, tokens):
    call, packing = partly_filled(kind, blocks, tokens)
    expected = reference.attend(call, packing)
    for stored in (call.keys, call.values):
        stored.tail[:, :, tokens:] = torch.nan
        for x in stored.blocks.values():
            x[:, :, blocks:].view(torch.uint8).fill_(255)  # NaN, in scales and headers
    torch.testing.assert_close(attend(call, packing).float(), expected, atol=5e-3, rtol=5e-3)


def test_the_splits_share_what_is_filled_evenly(launcher):
    x = torch.zeros(1, 1, 1024, 16, device=DEVICE).half()
    call = exact_call(x[:, :, :1], x, x, filled=torch.tensor([0, 250], device=DEVICE))
    prepared = launcher.prepare(call, None, kind_of(call, None), 0)
    launcher.start(prepared.launches[0], DEVICE, 0)
    partial = next(x for x in prepared.alive if x.dtype == torch.float32)
    assert partial.view(-1, 18)[:, -1].tolist() == [64, 64, 64, 58]  # each token weighs 1


class Operations(TorchDispatchMode):
    """The names of torch's operations, other than views."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not function.is_view:
            self.names.append(function.overloadpacket.__name__)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("kind", [exact(), packed(sinks="fp16"), transformed()])
@pytest.mark.parametrize("call_of", [Trial.with_filled, Trial.in_segments])
def test_a_warm_call_allocates_twice_and_launches_twice(launcher, launches, kind, call_of):
    """Meta tensors have no contents, so anything that would wait for a device raises."""
    trial = Trial(kind, CPU)
    call, packing = moved(call_of(trial), META), moved(trial.packing, META)
    assert launcher.attend(call, packing, kind).is_meta
    launches.clear()
    with Operations() as operations:
        launcher.attend(call, packing, kind)
    assert operations.names == ["new_empty", "new_empty"]
    assert len(launches) == 2


@pytest.mark.skipif(DEVICE == CPU, reason="needs a GPU")
@pytest.mark.parametrize("kind", [exact(), packed(), transformed()])
def test_a_cuda_graph_follows_what_is_filled(kind):
    call, packing = partly_filled(kind, 0, 1)
    call, on_device = moved(call, DEVICE), moved(packing, DEVICE)
    gpu.attend(call, on_device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = gpu.attend(call, on_device)
    later, _ = partly_filled(kind, 2 if kind.blocks else 0, 100)
    call.filled.copy_(later.filled)
    call.mask.copy_(later.mask)
    graph.replay()
    assert_close_to(output.cpu(), reference.attend(later, packing))


# Segments


def in_segments(count):
    x = torch.randn(1, 1, 1, 16, device=DEVICE)
    segments = [kvplugins.Segment(keys={"tokens": x + 1}, values={"tokens": x + 1}, sealed=False) for _ in range(count)]
    return exact_call(x, x, x, segments=segments, length=count + 1)


@pytest.mark.parametrize("count", [1, 40])
def test_any_number_of_segments_takes_two_launches(launcher, launches, count):
    call = in_segments(count)
    launcher.attend(call, None, kind_of(call, None))
    assert len(launches) == 2


def test_a_table_serves_one_list_of_segments_on_one_stream_and_goes_with_them():
    call = in_segments(3)
    form, segments = kernels.layout.checked_form(call, None), call.segments
    table = triton_runs.table_of(segments, form, DEVICE, 0)
    assert triton_runs.table_of(list(segments), form, DEVICE, 0) is table
    assert triton_runs.table_of(segments[1:], form, DEVICE, 0).exact_tokens == 2
    table = triton_runs.table_of(segments, form, DEVICE, 0)
    assert triton_runs.table_of(segments, form, DEVICE, 1) is not table
    uploaded = weakref.ref(triton_runs.table_of(segments, form, DEVICE, 1).alive[-1])
    assert uploaded() is not None
    del call, segments
    gc.collect(0)
    assert uploaded() is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"length": 7}, "do not fit together"),
        ({"mask": torch.ones(2, device=META)}, "a tensor on meta"),
        ({"softcap": 0.0}, "positive and finite"),
        ({"filled": torch.zeros(2, dtype=torch.int64, device=DEVICE)}, "only without segments"),
    ],
)
def test_a_call_that_does_not_add_up_is_refused(launcher, launches, change, message):
    call = replace(in_segments(1), **change)
    with pytest.raises(kvplugins.KVPluginsError, match=message):
        launcher.attend(call, None, kind_of(call, None))
    assert not launches


# The check on first use


def short_call():
    x = torch.randn(1, 1, 3, 16, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.float16)
    return exact_call(x[:, :, :1], x, x, softcap=5.0)


def test_a_kernel_that_passes_its_check_is_used_and_not_checked_again(monkeypatch):
    call, state = short_call(), torch.get_rng_state()
    assert_matches_reference(gpu.attend(call, None), call, None)
    assert torch.equal(torch.get_rng_state(), state)
    monkeypatch.setattr(triton_trial, "check", lambda *_: pytest.fail("it was checked again"))
    assert gpu.attend(call, None) is not None


@pytest.mark.parametrize("seed", range(6))
def test_the_check_runs_the_code_that_the_call_will(launcher, launches, seed):
    def compiled_from(call, packing):
        launches.clear()
        launcher.attend(call, packing, kind_of(call, packing))
        return [(kernel, launcher._type_of(arguments), constants) for kernel, _, arguments, constants in launches]

    call, packing = random_call(seed, small=True) if seed else random_transformed_call(TRANSFORMED_SEEDS[0])
    call = with_random_options(call, seed) if seed else call
    trial = Trial(kind_of(call, packing), CPU)
    for tried in (trial.with_filled(), trial.in_segments()):
        assert compiled_from(tried, trial.packing) == compiled_from(call, packing)


@pytest.mark.parametrize("fault", [lambda output: output * 1.2, lambda output: 1 / 0])
def test_a_kernel_that_fails_its_check_warns_once_and_declines(launcher, fault, monkeypatch):
    attend = launcher.attend
    monkeypatch.setattr(launcher, "attend", lambda *arguments: fault(attend(*arguments)))
    with pytest.warns(UserWarning, match="failed its check"):
        assert gpu.attend(short_call(), None) is None
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert gpu.attend(short_call(), None) is None


def test_the_check_waits_until_no_graph_is_captured(monkeypatch):
    checks = []
    monkeypatch.setattr(triton_trial, "check", lambda *arguments: checks.append(arguments))
    monkeypatch.setattr(gpu, "_is_capturing", lambda device: True)
    with pytest.warns(UserWarning, match="while a CUDA graph is captured"):
        assert gpu.attend(short_call(), None) is None
    assert not checks
    monkeypatch.setattr(gpu, "_is_capturing", lambda device: False)
    assert gpu.attend(short_call(), None) is not None
    monkeypatch.setattr(gpu, "_is_capturing", lambda device: True)
    assert gpu.attend(short_call(), None) is not None
    assert len(checks) == 1


# In a model


KIVI = "kivi(group_size=16, residual=4)"
ADAPTIVE = "knorm(keep=0.5, per_head='adaptive')"


@pytest.mark.parametrize(
    ("spec", "length", "options", "is_as_meant"),
    [
        (KIVI, 40, {}, lambda call: call.first_columns is not None and call.segments[0].sealed),
        ("auto", 130, {"num_beams": 2}, lambda call: any(segment.rows for segment in call.segments)),
        (f"{models.SMALL_KIVI}+{ADAPTIVE}", 60, {}, lambda call: call.segments[0].starts is not None),
        (
            f"{KIVI}+quest(budget=32, whole_layers=0)",
            150,
            {},
            lambda call: call.segments[0].sealed and call.length < 150,
        ),
        ("calibrated(residual=4)", 135, {}, lambda call: "header" in call.segments[0].keys),
        ("static(max_length=300)", 20, {}, lambda call: call.filled.tolist() == [0, 22] and call.length == 300),
        (f"{KIVI}+static(max_length=300)", 51, {}, lambda call: call.filled.tolist() == [3, 27]),
    ],
    ids=["kivi", "beams", "uneven heads", "quest", "calibrated", "static", "kivi+static"],
)
def test_a_model_generates_through_the_kernel(spec, length, options, is_as_meant, monkeypatch):
    model, ids = models.build("llama", num_hidden_layers=1).to(DEVICE), models.tokens(length).to(DEVICE)
    if "calibrated" in spec:
        kvplugins.calibrate(model, text=models.tokens(256, seed=9), progress=False)
    monkeypatch.setattr(kernels, "attend", lambda call, packing: None)
    expected = models.generate(model, ids, spec, new=3, **options)

    served = []

    def attend(call, packing):
        if (output := gpu.attend(call, packing)) is not None:
            served.append(call)
        return output

    monkeypatch.setattr(kernels, "attend", attend)
    monkeypatch.setattr(gpu, "is_trusted", lambda *_: True)
    monkeypatch.setattr(gpu, "MIN_SEGMENTED_BYTES", 0)
    call_of = ops.call_of  # which on the CPU would cut the buffers to what is filled
    monkeypatch.setattr(ops, "call_of", lambda *args: call_of(*args[:-2], torch.as_tensor(args[-2]), args[-1]))
    found = models.generate(model, ids, spec, new=3, **options)
    assert len(served) == 2 and any(map(is_as_meant, served))
    models.close(found.logits, expected.logits)


# The machine code

COMPILED = {
    "kivi on Hopper": (90, packed("bf16", 128)),
    "kivi on Ampere": (80, packed("fp16", 128, bits=2)),
    "exact on Ampere": (80, exact("bf16", 128, has_softcap=True, sinks="bf16")),
    "head of 512": (90, packed("bf16", 512)),
    "calibrated": (90, transformed("bf16", 128)),
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """In a new process, since the interpreter replaces the compiler."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, Path(__file__).with_name("compiled.py"), json.dumps([*COMPILED.values()])]
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return dict(zip(COMPILED, map(json.loads, run.stdout.splitlines()), strict=True))


def count(loop, start, part=""):
    return sum(times for name, times in loop.items() if name.startswith(start) and part in name)


def test_the_machine_code(compiled):
    """One test, so that only one worker compiles."""
    for name, report in compiled.items():
        architecture, kind = COMPILED[name]
        assert report["shared"] <= 99 * 1024, name  # the least that any GPU since Ampere allows
        assert report["spilled"] <= (MOST_SPILLED_BYTES if name == "calibrated" else 0), name
        assert report["merging"]["spilled"] == 0, name
        assert len(report["loops"]) == (2 if kind.blocks else 1), name
        for loop in report["loops"]:
            assert count(loop, "HGMMA" if architecture == 90 and kind.key_dim < 512 else ("HMMA", "HGMMA")), name
            assert not count(loop, ("HMMA", "HGMMA"), "TF32"), name
            assert count(loop, "LDG" if name == "calibrated" else "LDGSTS", ".128"), name  # LDGSTS is asynchronous

    # Each thread unpacks 128 numbers of a tile.
    assert max(sum(loop.values()) for loop in compiled["kivi on Hopper"]["loops"]) < 5.5 * 128
    assert max(sum(loop.values()) for loop in compiled["kivi on Ampere"]["loops"]) < 6.5 * 128
    assert compiled["kivi on Hopper"]["registers"] <= 168
