import math
import os
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import kvplugins
from calls import assert_matches_reference, cut, eager_mask, exact_call, joined, random_call, random_cpu_call
from kvplugins_policies.kernels import Packing, cpu, reference
from long_calls import assert_near_reference, packed_call, random_long_call

LEVELS = range(len(cpu.instruction_sets())) if cpu.library() else [0]


def test_the_c_kernel_was_built():
    assert cpu.library() is not None


@pytest.mark.parametrize("level", LEVELS)
def test_attention_matches_the_reference_on_random_shapes(level):
    for seed in range(150):
        call, packing = random_cpu_call(seed)
        assert_matches_reference(cpu.attend(call, packing, level), call, packing)


@pytest.mark.parametrize("level", LEVELS)
def test_no_bit_depends_on_where_segments_end_or_which_rows_share_them(level):
    for seed in range(200, 250):
        call, packing = random_cpu_call(seed)
        found, whole = cpu.attend(call, packing, level), joined(call)
        assert found.equal(cpu.attend(whole, packing, level))
        assert found.equal(cpu.attend(cut(whole, -seed), packing, level))


@pytest.mark.parametrize("level", LEVELS)
def test_long_contexts_are_near_the_reference_wherever_segments_end(level):
    for seed in range(40):
        call, packing = random_long_call(seed)
        found = cpu.attend(call, packing, level)
        assert_near_reference(found, call, packing)
        assert found.equal(cpu.attend(cut(call, seed), packing, level))


KIVI = Packing(key_bits=4, value_bits=4, group_size=32)


def noise(*shape):
    return torch.randn(1, 1, *shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("level", LEVELS)
def test_the_tokens_that_hold_the_weight_of_a_long_context_keep_the_accuracy_of_floats(level):
    query, keys = noise(6, 64), noise(4096, 64)
    for row in range(6):
        keys[0, 0, [1000 + 200 * row, 2500 + 200 * row]] = 20 * query[0, 0, row] / query[0, 0, row].norm()
    call = packed_call(query, keys, keys.flip(2), KIVI)
    assert_matches_reference(cpu.attend(call, KIVI, level), call, KIVI)


@pytest.mark.parametrize("level", LEVELS)
def test_weights_too_small_for_eight_bits_still_count(level):
    values = torch.ones(1, 1, 32768, 32)
    values[..., 1::2] = -1
    is_strong = torch.arange(32768) % 128 == torch.randint(128, (256,)).repeat_interleave(128)
    values[:, :, is_strong] *= -1
    call = packed_call(noise(1, 32), 0 * values, values, KIVI, mask=torch.where(is_strong, 1, 1 / 300).log())
    weak = 127 / 300
    assert cpu.attend(call, KIVI, level)[0, 0, 0, 0].item() == pytest.approx((weak - 1) / (weak + 1), abs=0.02)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(("dim", "group_size"), [(128, 32), (576, 32), (576, 1024), (1024, 32)])
def test_sums_of_the_highest_codes_do_not_overflow(level, dim, group_size):
    packing = KIVI._replace(group_size=group_size)
    tokens, channels = torch.arange(65536 if group_size > 32 else 4096).view(-1, 1), torch.arange(dim)
    keys = (tokens % 32 > 0).float().expand(1, 1, -1, dim)
    values = (channels % 32 > 0).float().expand(1, 1, len(tokens), -1)
    sink = torch.tensor(len(tokens) + 0.0).log() + 1  # makes the output depend on the scores
    call = packed_call(torch.ones(1, 1, 1, dim), keys, values, packing, scale=1 / dim, sink_logits=sink)
    torch.testing.assert_close(cpu.attend(call, packing, level), reference.attend(call, packing), atol=0.01, rtol=0)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("role", ["keys", "values"])
@pytest.mark.parametrize("part", [0, 1], ids=["scale", "offset"])
@pytest.mark.parametrize("number", [math.nan, math.inf, 1e30, -1e30])
def test_a_huge_or_missing_number_in_a_faint_block_shows_as_in_the_reference(level, role, part, number):
    call = packed_call(noise(3, 64).abs(), noise(4096, 64), noise(4096, 64).flip(2), KIVI)
    stored = getattr(call, role).blocks["scales"][0, 0, 100, part, 0, 5]
    stored.fill_(number)
    found = cpu.attend(call, KIVI, level)
    stored.nan_to_num_(nan=math.nan, posinf=math.nan)  # the reference would clamp an infinity
    expected = reference.attend(call, KIVI)
    is_finite = expected.isfinite()
    assert found.isfinite().equal(is_finite)
    torch.testing.assert_close(found[is_finite], expected[is_finite], atol=0.01, rtol=0.05)


@pytest.mark.parametrize("level", LEVELS)
def test_hidden_values_in_a_faint_block_leave_no_trace(level):
    query, keys, visible = noise(3, 64), noise(4096, 64), torch.arange(4096) % 7 > 0
    calls = [
        packed_call(query, keys, keys.flip(2).where(visible.view(-1, 1), hidden), KIVI, mask=visible)
        for hidden in (0 * keys, 1e20 * keys)
    ]
    assert cpu.attend(calls[0], KIVI, level).equal(cpu.attend(calls[1], KIVI, level))


def attenders():
    return [reference.attend] + [lambda *args, level=level: cpu.attend(*args, level) for level in LEVELS]


def column(*numbers):
    """Tokens of one channel."""
    return torch.tensor(numbers, dtype=torch.float32).view(1, 1, -1, 1)


LOG_3 = math.log(3)
LOWEST = torch.finfo(torch.float32).min


@pytest.mark.parametrize("attend", attenders())
@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [1 / 4, 3 / 4]),
        ({"sink_logits": torch.tensor(math.log(4))}, [1 / 8, 3 / 8]),
        ({"sink_logits": torch.tensor(-math.inf)}, [1 / 4, 3 / 4]),
        ({"sink_logits": torch.tensor(200.0)}, [0, 0]),
        ({"scale": 1000.0, "softcap": math.log(9)}, [1 / 10, 9 / 10]),
        # Neither the mask nor the sink is capped.
        ({"scale": 1000.0, "softcap": math.log(2), "mask": torch.tensor([math.log(8), 0])}, [8 / 10, 2 / 10]),
        ({"scale": 1000.0, "softcap": math.log(2), "sink_logits": torch.tensor(math.log(7))}, [1 / 10, 2 / 10]),
        ({"mask": torch.tensor([LOWEST, 0])}, [0, 1]),
        ({"mask": torch.tensor([LOWEST, LOWEST])}, [1 / 2, 1 / 2]),
        ({"mask": torch.tensor([LOWEST, LOWEST]), "sink_logits": torch.tensor(0.0)}, [0, 0]),
        ({"mask": torch.tensor([False, False]), "sink_logits": torch.tensor(-math.inf)}, [0, 0]),
    ],
)
def test_the_weights_of_two_tokens(attend, fields, weights):
    call = exact_call(column(1), column(0, LOG_3), torch.eye(2).view(1, 1, 2, 2), **fields)
    assert attend(call, None).flatten().tolist() == pytest.approx(weights, abs=1e-6)


@pytest.mark.parametrize("attend", attenders())
def test_each_row_reads_the_stored_row_that_the_segment_names(attend):
    stored = torch.cat([column(10, 20), column(100, 200)])
    segment = kvplugins.Segment(keys={"tokens": 0 * stored}, values={"tokens": stored}, sealed=False, rows=(1, 0, 1))
    tail = torch.cat([column(3), column(6), column(9)])
    call = exact_call(tail, 0 * tail, tail, segments=[segment], length=3)
    assert attend(call, None).flatten().tolist() == pytest.approx([303 / 3, 36 / 3, 309 / 3])


@pytest.mark.parametrize("attend", attenders())
def test_uneven_heads_read_from_their_starts_and_never_outside_the_segment(attend):
    stored = torch.tensor([1.0, 2, 10, 20, 30, 40]).view(1, 1, 6, 1)  # two tokens of one head, then four of the other
    segment = kvplugins.Segment(
        keys={"tokens": stored * 0}, values={"tokens": stored}, sealed=False, starts=torch.tensor([[-2, 2]]), length=4
    )
    nothing = torch.zeros(1, 2, 0, 1)
    mask = torch.tensor([[False, False, True, True], [True] * 4]).view(1, 2, 1, 4)
    call = replace(exact_call(torch.ones(1, 2, 1, 1), nothing, nothing), segments=[segment], mask=mask, length=4)
    assert attend(call, None).flatten().tolist() == [1.5, 25]
    far_off = replace(call, segments=[replace(segment, starts=torch.tensor([[-(2**40), 2**40]]))])
    assert cpu.attend(far_off, None).flatten().tolist() == [1, 40]


def test_the_reference_is_torchs_attention_where_that_applies():
    for seed in range(20):
        call, packing = random_call(seed)
        keys, values = (reference.columns(call, role, packing) for role in ("keys", "values"))
        mask = call.mask if call.mask is None or call.mask.dtype == torch.bool else call.mask.float()
        expected = torch.nn.functional.scaled_dot_product_attention(
            call.query.float(), keys, values, mask, scale=call.scale, enable_gqa=True
        )
        torch.testing.assert_close(reference.attend(call, packing), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("cap", [0.5, 5.0, 50.0, 1e6])
def test_the_softcap_is_accurate_for_small_and_large_scores(level, cap):
    scores = torch.logspace(-3, 1.3, 500) * torch.tensor([[1], [-1]])
    call = exact_call(scores.view(1, 1, -1, 1), column(0, 1), torch.eye(2).view(1, 1, 2, 2), softcap=cap)
    weights = cpu.attend(call, None, level).double().view(2, -1, 2)
    capped = (weights[..., 1] / weights[..., 0]).log()
    torch.testing.assert_close(capped, cap * (scores.double() / cap).tanh(), atol=5e-7, rtol=5e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_eager_mask_hides_as_a_boolean_one_does_and_a_hidden_row_stays_finite(dtype):
    query, keys, values = (torch.randn(3, 2, tokens, 8).to(dtype) for tokens in (1, 400, 400))
    visible = torch.arange(400) >= torch.tensor([0, 300, 400]).view(3, 1, 1, 1)
    call = exact_call(query, keys, values, mask=eager_mask(visible, dtype))
    found = cpu.attend(call, None)
    assert found[:2].equal(cpu.attend(replace(call, mask=visible), None)[:2])
    assert found[2].isfinite().all() and found[2].any()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_number_of_threads_gives_the_same(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for seed in range(25):
            call, packing = random_cpu_call(seed)
            assert_matches_reference(cpu.attend(call, packing), call, packing)
    finally:
        torch.set_num_threads(before)


def test_it_shares_the_threads_of_torch_and_runs_without_them(monkeypatch):
    assert bool(cpu.torch_parallel()) == torch.backends.openmp.is_available()
    monkeypatch.setattr(cpu, "torch_parallel", lambda: 0)
    assert "on one thread" in kvplugins.installed_policies()["kivi"].status()
    for seed in range(25):
        call, packing = random_cpu_call(seed)
        assert_matches_reference(cpu.attend(call, packing), call, packing)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_a_build_by_clang_matches_the_reference(tmp_path, monkeypatch):
    source, library = Path(cpu.__file__).with_name("native.c"), tmp_path / "clang.so"
    subprocess.run(["clang", "-O3", "-shared", "-fPIC", "-Wno-psabi", source, "-o", library], check=True)
    native = cpu.load(str(library))
    monkeypatch.setattr(cpu, "library", lambda: native)
    for seed in range(60):
        call, packing = random_cpu_call(seed)
        assert_matches_reference(cpu.attend(call, packing, seed % 3), call, packing)
    for seed in range(12):
        call, packing = random_long_call(seed)
        assert_near_reference(cpu.attend(call, packing, seed % 3), call, packing)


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


def segmented_call():
    """A call of several rows whose first segment is sealed and whose last is exact."""
    for seed in range(100):
        call, packing = random_call(seed)
        call = cut(call, seed)
        if len(call.query) > 1 and {segment.sealed for segment in call.segments} == {True, False}:
            return call, packing


def spoiled_segments(segment, batch):
    for rows in [(0,) * (batch - 1), (0,) * (batch + 1), (batch,) * batch, (-1,) * batch, (0.0,) * batch]:
        yield replace(segment, rows=rows)
    yield replace(segment, sealed=not segment.sealed)
    for role in ("keys", "values"):
        parts = getattr(segment, role)
        yield replace(segment, **{role: {}})
        for name, x in parts.items():
            for bad in (x[:1], x[:, 1:], x[:, :, 1:], x[..., 1:], x.flatten(), x.double(), x.to("meta")):
                yield replace(segment, **{role: {**parts, name: bad}})


def test_segments_are_checked_before_the_kernel_runs():
    call, packing = segmented_call()
    (sealed, *middle, exact), batch = call.segments, len(call.query)
    lists = [[exact, *middle, sealed], [sealed, *middle], [sealed, *middle, exact, exact]]
    lists += [[bad, *middle, exact] for bad in spoiled_segments(sealed, batch)]
    lists += [[sealed, *middle, bad] for bad in spoiled_segments(exact, batch)]
    calls = [replace(call, segments=segments) for segments in lists]
    calls += [replace(joined(call), segments=[exact], length=call.length + exact.keys["tokens"].shape[2])]
    calls += [replace(call, softcap=cap) for cap in (0.0, -1.0, math.inf, math.nan)]
    calls += [replace(call, sink_logits=sinks) for sinks in (torch.zeros(99, 1), torch.zeros(1, device="meta"))]
    for bad in calls:
        with pytest.raises(kvplugins.KVPluginsError):
            cpu.attend(bad, packing)


def test_a_known_segment_is_refused_by_a_call_that_it_does_not_fit():
    x = torch.randn(2, 2, 3, 8)
    segment = kvplugins.Segment(keys={"tokens": x}, values={"tokens": x}, sealed=False, rows=(1, 0))
    cpu.attend(exact_call(x, x, x, segments=[segment], length=6), None)
    for other in (x.repeat(2, 1, 1, 1), x.repeat(1, 2, 1, 1), x.repeat(1, 1, 1, 2), x.half()):
        with pytest.raises(kvplugins.KVPluginsError):
            cpu.attend(exact_call(other, other, other, segments=[segment], length=6), None)
    call, packing = segmented_call()
    cpu.attend(call, packing)
    for other in (None, packing._replace(group_size=packing.group_size + 1)):
        with pytest.raises(kvplugins.KVPluginsError):
            cpu.attend(call, other)


def test_a_known_segment_is_followed_when_it_moves_and_freed_when_it_is_dropped():
    x, tokens = torch.randn(1, 1, 1, 8), torch.randn(1, 1, 50, 8)
    segments = [kvplugins.Segment(keys={"tokens": tokens}, values={"tokens": tokens}, sealed=False)]
    call = exact_call(x, x, x, segments=segments, length=51)
    before = cpu.attend(call, None)
    tokens.share_memory_().neg_()  # the change only shows which memory is read
    assert cpu.attend(call, None).equal(cpu.attend(joined(call), None))
    assert not cpu.attend(call, None).equal(before)
    freed = weakref.ref(tokens)
    del tokens, segments, call
    assert freed() is None


def test_threads_can_share_segments():
    call, packing = segmented_call()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: cpu.attend(call, packing), range(8)))
    assert all(found.equal(cpu.attend(joined(call), packing)) for found in results)


SANITIZED = """
import sys, torch
torch.set_grad_enabled(False)
from calls import assert_matches_reference, joined, random_call, random_cpu_call
from kvplugins_policies.kernels import cpu, reference, regions
from long_calls import assert_near_reference, random_long_call
from transformed import assert_close_to, random_transformed_call
native = cpu.load(sys.argv[1])
cpu.library = lambda: native
for seed in range(1000, 1120):
    call, packing = random_cpu_call(seed)
    for level in range(3):
        assert_matches_reference(cpu.attend(call, packing, level), call, packing)
        cpu.quantize(torch.randn(1, 2, 3, seed % 37 + 1, seed % 71 + 1), packing.key_bits, packing.group_size, level)
for seed in range(1000, 1020):
    call, packing = random_long_call(seed)
    for level in range(3):
        assert_near_reference(cpu.attend(call, packing, level), call, packing)
for seed in range(1000, 1040):
    call, packing = random_transformed_call(seed)
    for level in range(3):
        assert_close_to(cpu.attend(call, packing, level), reference.attend(call, packing))
        cpu.fit(torch.randn(1, *packing.keys.mean.shape, 128).unsqueeze(2), torch.ones(128), packing.keys, level)
    call = joined(call)
    for name, x in (*call.keys.blocks.items(), *call.values.blocks.items()):  # as a crafted file might have them
        x.copy_(torch.randint(-(2**31), 2**31, x.shape))
    for level in range(3):
        cpu.attend(call, packing, level)
print("clean", flush=True)
regions.checked_entries = lambda segment, form: 50  # more than there are: the sanitizer must notice
call, packing = next(c for c in map(random_call, range(100)) if c[0].keys.blocks and c[0].mask is None)
call.length = 50 * packing.group_size + call.keys.tail.shape[2] - call.skip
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
