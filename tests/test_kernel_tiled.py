"""Attention to sealed blocks in plain torch, which serves where there is no kernel."""

import warnings
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kvplugins
from calls import LAYER, assert_matches_reference, cut, exact_call, joined, random_call, random_cpu_call
from kvplugins_policies import kernels
from kvplugins_policies.kernels import Packing, cpu, fallback, reference, tiled, tiles
from kvplugins_policies.kivi import Kivi
from models import SMALL_KIVI, close, generate, layers_config, left_padded, noise, tiny, tokens

PACKING = Packing(4, 4, 32)


def long_call(blocks, queries=1, dim=32):
    """Two rows of two heads, with a mask and first tokens."""
    torch.manual_seed(0)
    tail, length = torch.randn(2, 2, 5, dim), 32 * blocks + 5
    call = exact_call(torch.randn(2, 4, queries, dim), tail, tail, length=length, scale=0.2)
    call.mask, call.first_columns = torch.rand(2, 1, queries, length) < 0.9, torch.tensor([[[0, 1]]])
    for stored, shape in ((call.keys, (dim, 32)), (call.values, (32, dim))):
        parts = reference.quantize(torch.randn(2, 2, 1, *shape), 4, 32)
        stored.blocks = {name: x.repeat_interleave(blocks, 2) for name, x in parts.items()}
        stored.first = torch.randn(2, 2, 2, dim)
    return call


class Watch(TorchDispatchMode):
    """Notes each operation, the dtypes of its results, and the most bytes of new tensors that were alive at once."""

    def __init__(self):
        super().__init__()
        self.operations, self.dtypes, self.alive, self.peak = set(), set(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operations.add(func.overloadpacket.__name__)
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for x in filter(torch.is_tensor, tree_leaves(result)):
            self.dtypes.add(x.dtype)
            if (storage := x.untyped_storage()).data_ptr() not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.alive += nbytes
        self.peak = max(self.peak, self.alive)


@pytest.mark.parametrize("numbers", [1 << 14, tiles.NUMBERS_ON_CPU])
def test_it_matches_the_reference_and_gives_the_same_bits_wherever_segments_end(numbers, monkeypatch):
    monkeypatch.setattr(tiles, "NUMBERS_ON_CPU", numbers)
    for seed in range(40):
        call, packing = random_cpu_call(seed)
        found = tiled.attend(call, packing)
        assert_matches_reference(found, call, packing)
        assert found.equal(tiled.attend(cut(joined(call), -seed), packing))


def uneven_call():
    """Two heads of 3 and 1 blocks, end to end. Three rows of the batch read two stored rows."""
    torch.manual_seed(0)
    keys, values = (reference.quantize(torch.randn(2, 1, 4, 32, 32), 4, 32) for _ in range(2))
    starts = torch.tensor([[0, 1], [-2, 1]])
    segment = kvplugins.Segment(keys=keys, values=values, sealed=True, rows=(1, 0, 1), starts=starts, length=3)
    holes = 32 * torch.tensor([[2, 0], [0, 2], [2, 0]]).view(3, 2, 1, 1)
    tail = torch.randn(3, 2, 4, 32)
    mask = torch.arange(100) >= holes
    return exact_call(torch.randn(3, 2, 2, 32), tail, tail, segments=[segment], mask=mask, length=100, scale=0.2)


def test_uneven_heads_are_read_from_their_starts(monkeypatch):
    monkeypatch.setattr(tiles, "NUMBERS_ON_CPU", 1)
    assert_matches_reference(tiled.attend(uneven_call(), PACKING), uneven_call(), PACKING)


@pytest.mark.parametrize("queries", [1, 64])
def test_temporary_memory_does_not_grow_with_the_length(queries, monkeypatch):
    monkeypatch.setattr(tiles, "NUMBERS_ON_CPU", 1 << 16)
    peaks = []
    for call in (long_call(32, queries), long_call(256, queries)):
        with Watch() as watch:
            tiled.attend(call, PACKING)
        peaks.append(watch.peak)
    tile_bytes = 4 << 16
    assert tile_bytes < peaks[0] == peaks[1] < 4 * tile_bytes


def test_a_step_without_kernels_holds_a_small_part_of_the_decoded_layer(monkeypatch):
    monkeypatch.setattr(tiles, "NUMBERS_ON_CPU", 1 << 13)
    monkeypatch.setenv(kernels.SWITCH, "off")
    cache, x, token = kvplugins.make_cache(layers_config("full"), "kivi"), noise(8000), noise(1)
    cache.update(x, x, 0)
    cache.update(token, token, 0)
    with Watch() as watch:
        torch.nn.functional.scaled_dot_product_attention(token, *cache.update(token, token, 0))
    assert 0 < watch.peak < 2 * x.nbytes / 10


def test_nothing_moves_between_host_and_device_and_nothing_is_float64():
    call = uneven_call()
    call.softcap, call.sink_logits = 30.0, torch.zeros(2, 1)
    calls = [call, cut(long_call(4), 0)]
    with Watch() as watch:
        for call in calls:
            tiled.attend(call, PACKING)
    # lift_fresh is how a Python list becomes a tensor.
    assert not watch.operations & {"_local_scalar_dense", "nonzero", "equal", "masked_select", "lift_fresh"}
    assert "bmm" in watch.operations and torch.float64 not in watch.dtypes


def test_it_compiles_to_one_graph():
    call = long_call(3)
    assert torch.compile(lambda: tiled.attend(call, PACKING), fullgraph=True, backend="eager")().equal(
        tiled.attend(call, PACKING)
    )


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
def test_kivi_understands_the_optional_fields_without_a_kernel(device, monkeypatch):
    monkeypatch.setenv(kernels.SWITCH, "off")
    layer = replace(LAYER, device=device)
    assert set(Kivi().understands(layer)) == {"segments", "starts", "softcap", "sink_logits"}
    assert not Kivi().understands(replace(layer, dtype=torch.float64))


def test_gradients_and_exact_tokens_are_left_to_the_host():
    call, packing = random_call(3, small=True)
    call.query.requires_grad_()
    assert tiled.serves(call, packing)
    with torch.enable_grad():
        assert not tiled.serves(call, packing)
    assert not tiled.serves(exact_call(noise(1), noise(9), noise(9)), packing)


@pytest.mark.parametrize(
    ("name", "spec", "options"),
    [
        ("llama", SMALL_KIVI, {"num_beams": 3}),
        ("llama", f"{SMALL_KIVI}+sliding(window=9, sinks=2)", {}),
        ("llama", f"{SMALL_KIVI}+snapkv(keep=0.5, window=2, per_head='adaptive')", {}),
        ("gemma2", SMALL_KIVI, {}),
        ("gpt_oss", SMALL_KIVI, {}),
    ],
)
def test_a_model_gets_the_logits_of_the_decoded_layer(name, spec, options, monkeypatch):
    monkeypatch.setenv(kernels.SWITCH, "off")
    model, (ids, mask) = tiny(name, "eager"), left_padded([30, 17])
    with monkeypatch.context() as patch:
        patch.setattr(Kivi, "decode", lambda *args: pytest.fail("a step decoded the layer"))
        found = generate(model, ids, spec, mask=mask, **options).logits
    monkeypatch.setattr(tiled, "serves", lambda *args: False)
    close(found, generate(model, ids, spec, mask=mask, **options).logits)


@pytest.mark.parametrize(("switch", "is_built", "count"), [("on", False, 1), ("off", False, 0), ("off", True, 0)])
def test_a_missing_kernel_warns_once_unless_kernels_are_off(switch, is_built, count, monkeypatch):
    monkeypatch.setattr(fallback, "_has_warned", False)
    monkeypatch.setenv(kernels.SWITCH, switch)
    if not is_built:
        monkeypatch.setattr(cpu, "library", lambda: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        generate(tiny("llama"), tokens(20), SMALL_KIVI)
    assert sum("Install GCC or Clang" in str(warning.message) for warning in caught) == count


def test_the_warning_names_the_cause_on_each_device(monkeypatch):
    def advice(device):
        return fallback.cause_and_fix(replace(LAYER, device=device, key_dim=64, value_dim=64))

    monkeypatch.setattr(cpu, "library", object)
    assert advice("cpu") is None
    assert "no kernel for mps" in advice("mps")
    monkeypatch.setattr(fallback, "find_spec", lambda name: None)
    assert "pip install triton" in advice("cuda")
    monkeypatch.setattr(fallback, "find_spec", lambda name: True)
    monkeypatch.setattr(fallback.gpu, "obstacle", lambda layer: None)
    assert advice("cuda") is None  # a kernel that fails its check warns itself
    monkeypatch.setattr(fallback.gpu, "obstacle", lambda layer: "no fused kernel on cuda for head sizes over 9")
    assert "head sizes over 9" in advice("cuda")
