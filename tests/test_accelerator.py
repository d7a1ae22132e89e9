"""Runs only where there is a GPU."""

import pytest
import torch

import kvplugins
from kvplugins_conformance import cases
from models import SMALL_KIVI, build, close, generate, layers_config, left_padded, noise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("to", ["cpu", "disk"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
@pytest.mark.parametrize("spec", ["auto", SMALL_KIVI])
def test_offloading_changes_no_logit(spec, options, to):
    model, (ids, mask) = build("gemma3_text").cuda(), (x.cuda() for x in left_padded([40, 23]))
    placed = generate(model, ids, f"{spec}+offloaded(to='{to}')", 40, mask, **options)
    close(placed.logits, generate(model, ids, spec, 40, mask, **options).logits)


def test_offloaded_tokens_are_pinned():
    cache, x = kvplugins.make_cache(layers_config("full"), "offloaded(to='cpu')"), noise(99).cuda()
    assert cache.update(x, x, 0)[0].is_cuda
    assert all(allocation.is_pinned() for allocation in cache.layers[0].kv.allocations())


def test_decoding_never_waits_for_the_device():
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


@pytest.mark.parametrize("spec", ["auto", "kivi", "static", "kivi+offloaded"])
def test_conformance(spec):
    results = [case.result() for case in cases(spec, device="cuda")]
    assert [result for result in results if result.status == "failed"] == []
