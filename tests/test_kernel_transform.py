"""The kernels of `calibrated`: its layout, its trellis search, and attention on its blocks."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import kvplugins
from calls import LAYER, cut, joined
from kvplugins_policies.calibrated import encoding
from kvplugins_policies.kernels import cpu, fitting, reference, tiled, transform, trellis
from transformed import (
    assert_close_to,
    plain_token,
    random_coder,
    random_positions,
    random_rotation,
    random_transformed_call,
)

LEVELS = range(len(cpu.instruction_sets())) if cpu.library() else [0]
FITTERS = [fitting.fit, *(lambda *args, level=level: cpu.fit(*args, level) for level in LEVELS)]
ALL_USABLE = torch.ones(1, 1, 1, 128, dtype=torch.bool)


def site(dim, positions, scattered=False):
    return kvplugins.Site(
        role="keys", layer=LAYER, width=dim, dtype=torch.float32, positions=positions, scattered=scattered
    )


def plain_coder(dim, *head_bytes):
    heads = len(head_bytes)
    basis = torch.eye(dim).expand(heads, -1, -1)
    return transform.Coder(basis=basis, mean=torch.zeros(heads, dim), head_bytes=head_bytes, turning=None)


def round_trip(fit, x, coder, usable=ALL_USABLE):
    """`x` is `[batch, heads, blocks, dim, tokens]`."""
    header, codes = fit(x, usable, coder)
    parts = {f"codes@{head}": codes[:, head : head + 1, :, :count] for head, count in enumerate(coder.head_bytes)}
    return transform.decode(parts | {"header": header}, coder, torch.float32).mT


def test_levels_follow_the_table():
    # The codes 1, 2 and 1, of 1, 2 and 1 bits, have the indices 2 of 0-3, 5 of 0-7 and 0 of 0-3.
    codes = torch.tensor([[0b1_10_1]], dtype=torch.uint8)
    found = trellis.levels(codes, torch.tensor([1, 0, 2, 1]))[:, 0]
    torch.testing.assert_close(found, torch.tensor([13 / 63, 0, 669 / 2401, -1]))


@pytest.mark.parametrize("seed", range(12))
def test_decoding_is_what_the_layout_says(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    dim, scattered = rng.choice([5, 16, 40]), seed % 3 == 0
    rotation = random_rotation(rng, dim)
    coder = random_coder(rng, 2, dim, rotation)
    positions = random_positions(rng, 1, 2, 2, scattered)
    parts = encoding.encode(torch.randn(1, 2, 2, 128, dim), site(dim, positions, scattered), coder)
    decoded = transform.decode(parts, coder, torch.float32)
    for head, block, token in itertools.product(range(2), range(2), (0, 5, 127)):
        header, rows = parts["header"][0, head, block].tolist(), parts[f"codes@{head}"][0, 0, block].tolist()
        runs = parts["runs"][0, head, block].tolist() if "runs" in parts else None
        expected = plain_token(header, rows, runs, coder, head, rotation, token)
        torch.testing.assert_close(decoded[0, head, block, token], torch.tensor(expected), atol=2e-5, rtol=1e-4)
        if runs and positions[0, head, block, token] >= 0:
            assert transform.positions_of(torch.tensor(runs))[0][token] == positions[0, head, block, token]


def test_the_search_finds_the_best_of_all_codes():
    torch.manual_seed(0)
    x, scales, widths = torch.randn(5, 128), torch.tensor([2.0, 1.0, 1.5, 3.0, 1.0]), torch.tensor([2, 0, 1, 3, 2])
    every_token = trellis.levels(torch.arange(256, dtype=torch.uint8)[None], widths) * scales[:, None]
    best = (x[:, :, None] - every_token[:, None]).square().sum(0).amin(1)
    found = (x - trellis.levels(trellis.search(x, scales, widths, 1), widths) * scales[:, None]).square().sum(0)
    assert found.mean() < 1.01 * best.mean()  # it rounds before the levels are bent, and so may miss a near tie


@pytest.mark.parametrize("fit", FITTERS)
@pytest.mark.parametrize(("bits", "best_by_rounding"), [(1, 0.3634), (2, 0.1175), (3, 0.03454), (4, 0.009497)])
def test_noise_loses_less_than_under_the_best_unbiased_rounding(fit, bits, best_by_rounding):
    """Those are the errors of the Lloyd-Max quantizers of a Gaussian."""
    x = torch.randn(1, 1, 8, 64, 128, generator=torch.Generator().manual_seed(0))
    decoded = round_trip(fit, x, plain_coder(64, 8 * bits))
    assert (decoded - x).square().mean() < 0.88 * best_by_rounding / (1 - best_by_rounding)
    assert abs((decoded * x).sum() / x.square().sum() - 1) < 0.03


@pytest.mark.parametrize("fit", FITTERS)
def test_bits_go_where_the_block_varies(fit):
    x = torch.randn(1, 1, 2, 8, 128, generator=torch.Generator().manual_seed(0)) * 1e-3
    x[0, 0, 0, :2] *= 1e3
    x[0, 0, 1, 4:] *= 1e3
    widths = fit(x, ALL_USABLE, plain_coder(8, 1))[0][0, 0, :, :8] & 7
    assert widths.tolist() == [[4, 4, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 2, 2, 2, 2]]


@pytest.mark.parametrize("level", LEVELS)
def test_c_fits_as_the_reference_does(level):
    for seed in range(10):
        torch.manual_seed(seed)
        rng = random.Random(seed)
        dim = rng.choice([1, 7, 16, 64])
        coder, usable = random_coder(rng, 2, dim), torch.rand(2, 2, 2, 128) < rng.choice([0.5, 2])
        x = torch.randn(2, 2, 2, dim, 128) * torch.rand(dim, 1) + torch.randn(dim, 1)
        for ours, theirs in zip(cpu.fit(x, usable, coder, level), fitting.fit(x, usable, coder)):
            assert (ours == theirs).float().mean() > 0.97


@pytest.mark.parametrize("fit", FITTERS)
def test_what_is_not_usable_shapes_nothing(fit):
    x, usable = torch.randn(1, 1, 1, 16, 128), (torch.arange(128) >= 40).view(1, 1, 1, -1)
    spoiled = x.where(usable, torch.nan)
    assert round_trip(fit, x, plain_coder(16, 4), usable).equal(round_trip(fit, spoiled, plain_coder(16, 4), usable))
    assert round_trip(fit, spoiled, plain_coder(16, 4), usable & False).abs().max() < 1e-15


@pytest.mark.parametrize("fit", FITTERS)
@pytest.mark.parametrize("gain", [1e-12, 1e30])
def test_any_size_is_as_accurate_and_a_nan_stays_in_its_block(fit, gain):
    x = torch.randn(1, 1, 2, 16, 128, generator=torch.Generator().manual_seed(0))
    x[0, 0, 1, 3, 3] = torch.nan
    decoded = round_trip(fit, x * gain, plain_coder(16, 8)) / gain
    assert (decoded - x)[0, 0, 0].square().mean() < 0.01
    assert decoded[0, 0, 1].isnan().all()


@pytest.mark.parametrize("level", LEVELS)
def test_attention_matches_the_reference_on_random_shapes(level):
    for seed in range(60):
        call, packing = random_transformed_call(seed)
        found = cpu.attend(call, packing, level)
        assert_close_to(found, reference.attend(call, packing))
        assert found.equal(cpu.attend(cut(joined(call), -seed), packing, level))


def test_torch_attends_alike_and_never_holds_more_than_a_tile(monkeypatch):
    calls = [random_transformed_call(seed) for seed in range(40)]
    expected = [reference.attend(*call) for call in calls]
    blocks, decoded = [], transform._decoded
    monkeypatch.setattr(transform, "_NUMBERS_AT_ONCE_ON_CPU", 1)
    monkeypatch.setattr(
        transform, "_decoded", lambda *args: blocks.append(args[0]["header"].shape[2]) or decoded(*args)
    )
    for call, truth in zip(calls, expected):
        assert_close_to(tiled.attend(*call), truth)
    assert set(blocks) == {1}


def test_shapes_are_checked_before_the_kernel_runs():
    call, packing = random_transformed_call(3)
    call = joined(call)
    for name, x in call.keys.blocks.items():
        for wrong in (x[..., :-1] if name != "runs" else x.long(), None):
            blocks = {key: part for key, part in (call.keys.blocks | {name: wrong}).items() if part is not None}
            with pytest.raises(kvplugins.KVPluginsError, match="expected"):
                cpu.attend(replace(call, keys=replace(call.keys, blocks=blocks)), packing)
