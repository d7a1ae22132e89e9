"""Runs only where there is a GPU."""

import copy
import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import CompileConfig

import kvplugins
from calls import assert_matches_reference, cut, random_call
from kvplugins_conformance import cases
from kvplugins_policies.kernels import tiled
from models import SMALL_KIVI, build, close, generate, layers_config, left_padded, noise, tokens

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]
)


@on_each_device
@pytest.mark.parametrize("to", ["cpu", "disk"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
@pytest.mark.parametrize("spec", ["auto", SMALL_KIVI])
def test_offloading_changes_no_logit(spec, options, to, device):
    model, (ids, mask) = build("gemma3_text").to(device), (x.to(device) for x in left_padded([40, 23]))
    placed = generate(model, ids, f"{spec}+offloaded(to='{to}')", 40, mask, **options)
    close(placed.logits, generate(model, ids, spec, 40, mask, **options).logits)


@needs_cuda
def test_offloaded_tokens_are_pinned():
    cache, x = kvplugins.make_cache(layers_config("full"), "offloaded(to='cpu')"), noise(99).cuda()
    assert cache.update(x, x, 0)[0].is_cuda
    assert all(allocation.is_pinned() for allocation in cache.layers[0].kv.allocations())


@needs_cuda
def test_a_long_offloaded_layer_is_pinned_without_rounding_to_a_power_of_two():
    cache, x = kvplugins.make_cache(layers_config("full"), "offloaded(to='cpu')"), noise(4200, dim=128).cuda()
    cache.update(x, x, 0)
    allocations = cache.layers[0].kv.allocations()
    assert all(allocation.is_pinned() for allocation in allocations)
    assert cache.nbytes < sum(allocation.nbytes + mmap.PAGESIZE for allocation in allocations) < 2.2 * x.nbytes
    assert cache.layers[0].keys.equal(x)


def keep_the_device_busy(device):
    """So that the host runs ahead, and a copy that nothing waits for comes too late."""
    x = torch.ones(4096, 4096, device=device)
    for _ in range(8):
        x @ x


@needs_cuda
def test_offloaded_steps_never_wait_for_the_device_and_hold_few_layers_there():
    layers, x = 16, noise(4200, rows=2, dim=128).cuda()
    cache = kvplugins.make_cache(layers_config(*["full"] * layers), "offloaded(to='cpu')")
    for index in range(layers):
        cache.update(x[:, :, :4190], x[:, :, :4190], index)
    keep_the_device_busy("cuda")
    before, are_right = torch.cuda.memory_allocated(), []
    torch.cuda.reset_peak_memory_stats()
    try:
        torch.cuda.set_sync_debug_mode("error")
        for end in range(4191, 4201):
            token = x[:, :, end - 1 : end]
            are_right += [(cache.update(token, token, index)[0] == x[:, :, :end]).all() for index in range(layers)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(are_right).all()
    # Active bytes include those that were freed, but wait for another stream.
    assert torch.cuda.memory_stats()["active_bytes.all.peak"] - before < layers / 2 * 2 * x.nbytes


@needs_cuda
def test_threads_read_an_offloaded_prefix_that_is_still_being_written_on_the_last_gpu():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    cache, x = kvplugins.make_cache(layers_config("full"), "offloaded(to='cpu')"), noise(4200, dim=128).to(device)
    keep_the_device_busy(device)
    cache.update(x, x, 0)

    def read(fork):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            return fork.layers[0].keys.cpu()

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(read, [copy.deepcopy(cache) for _ in range(4)]))
    assert all(keys.equal(x.cpu()) for keys in found)


@on_each_device
def test_torch_attends_to_blocks_as_the_reference_does(device):
    for seed in range(20):
        call, packing = random_call(seed, device)
        assert_matches_reference(tiled.attend(cut(call, seed), packing).cpu(), random_call(seed)[0], packing)


@needs_cuda
@pytest.mark.parametrize("switch", ["on", "off"])
def test_decoding_never_waits_for_the_device(switch, monkeypatch):
    monkeypatch.setenv("KVPLUGINS_KERNELS", switch)
    cache, x = kvplugins.make_cache(layers_config("full"), "kivi"), noise(300, dim=64).cuda()
    cache.update(x, x, 0)
    token = x[:, :, :1]
    try:
        for _ in range(70):
            output = torch.nn.functional.scaled_dot_product_attention(token, *cache.update(token, token, 0))
            torch.cuda.set_sync_debug_mode("error")  # after the first step, in which the kernel checks itself
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.isfinite().all()


@needs_cuda
@pytest.mark.parametrize("check", ["attention.fused", "crop.sealed", "rows.select", "state.round_trip"])
@pytest.mark.parametrize("spec", ["auto", "kivi+static(max_length=512)", "kivi+offloaded"])
def test_conformance_in_brief(spec, check):
    """`kvplugins conformance --all --device cuda` runs the rest."""
    (case,) = (case for case in cases(spec, device="cuda") if case.check == check)
    case.run()


COARSE = "kivi(group_size=4, residual=2)"


@needs_cuda
@pytest.mark.parametrize("spec", ["auto", COARSE])
def test_generate_compiles_static_into_a_cuda_graph(spec):
    torch._dynamo.reset()
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    model, (ids, mask) = build("gemma2").cuda(), (x.cuda() for x in left_padded([6, 3]))
    found = generate(model, ids, f"{spec}+static", 20, mask, compile_config=CompileConfig(fullgraph=True))
    close(found.logits, generate(model, ids, spec, 20, mask).logits, 1e-2)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@needs_cuda
@pytest.mark.parametrize("spec", ["auto", COARSE])
def test_a_step_captured_by_hand_goes_on_counting(spec):
    model, ids = build("mistral", num_hidden_layers=1).cuda(), tokens(30).cuda()
    growing, fixed = (kvplugins.make_cache(model, spec + rest) for rest in ("", "+static(max_length=30)"))
    for piece in ids[:, :12].split([10, 1, 1], 1):  # the kernels check themselves in these
        model(piece, cache=growing), model(piece, cache=fixed)
    graph, token = torch.cuda.CUDAGraph(), ids[:, :1].clone()
    with torch.cuda.graph(graph):
        logits = model(token, cache=fixed).logits
    for piece in ids[:, 12:].split(1, 1):
        token.copy_(piece)
        graph.replay()
        close(logits, model(piece, cache=growing).logits, 1e-2)
    assert fixed.get_seq_length() == 30
