from functools import wraps

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from transformers.integrations import flash_attention

import kvplugins
from kvplugins_conformance._storages import storages
from models import SMALL_KIVI, build, close, config, generate, layers_config, left_padded, tiny, tokens
from test_attention import plain_flash


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def compile_decoding(model, **options):
    """Compile the forward for single tokens, and leave the prefill eager, as generate does on an accelerator."""
    eager, compiled = model.forward, torch.compile(model.forward, **options)
    model.forward = wraps(eager)(lambda **kwargs: (compiled if kwargs["input_ids"].shape[1] == 1 else eager)(**kwargs))


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "falcon_h1", "lfm2"])
def test_one_graph_serves_every_decode_step_across_the_window(name):
    model, counter, (ids, mask) = build(name, num_hidden_layers=4), CompileCounter(), left_padded([5, 3])
    expected = generate(model, ids, None, 14, mask).logits
    compile_decoding(model, fullgraph=True, backend=counter)
    close(generate(model, ids, "static", 14, mask).logits, expected)
    assert counter.frame_count == 1


@pytest.mark.slow
def test_the_prefill_can_be_compiled_too():
    model, counter = build("mistral", num_hidden_layers=1), CompileCounter()
    expected = generate(model, tokens(5), new=10).logits
    model.forward = torch.compile(model.forward, fullgraph=True, backend=counter)
    close(generate(model, tokens(5), "static", new=10).logits, expected)
    assert counter.frame_count == 2


@pytest.mark.thorough
@pytest.mark.slow
def test_inductor():
    model = build("mistral", num_hidden_layers=1)
    expected = generate(model, tokens(5), new=10).logits
    compile_decoding(model, fullgraph=True)
    close(generate(model, tokens(5), "static", new=10).logits, expected)


@pytest.mark.slow
def test_other_policies_work_under_compile_with_graph_breaks():
    model = build("llama", num_hidden_layers=1)
    expected = generate(model, tokens(12), SMALL_KIVI, new=3).logits
    compile_decoding(model, backend="eager")
    close(generate(model, tokens(12), SMALL_KIVI, new=3).logits, expected)


@pytest.mark.parametrize("name", ["gemma3_text", "falcon_h1"])
def test_addresses_survive_steps_beams_and_a_reset(name):
    model, addresses = tiny(name), []
    cache = kvplugins.make_cache(model, "static", max_length=32)
    for _ in range(2):
        cache.reset()
        for length in (5, 1, 9, 1):
            model(tokens(length, rows=2), cache=cache)
            cache.reorder_cache(torch.tensor([1, 0]))
            addresses.append([x for _, part in cache.named_parts() for x in storages(part)])
    assert all(found == addresses[0] for found in addresses)


def test_outside_generate_it_asks_for_max_length():
    with pytest.raises(kvplugins.KVPluginsError, match="needs max_length"):
        kvplugins.make_cache(tiny("llama"), "static")


@pytest.mark.parametrize("lengths", [[5, 5], [5, 3], [13, 9]])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
def test_flash_attention_never_reads_the_empty_slots(monkeypatch, name, lengths):
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", plain_flash)
    model, (ids, mask) = build(name, "eager"), left_padded(lengths)
    expected = generate(model, ids, None, 8, mask)
    model.config._attn_implementation = "flash_attention_2"
    close(generate(model, ids, "static(max_length=32)", 8, mask).logits, expected.logits)
    if mask.all():
        cache = kvplugins.make_cache(model, "static", max_length=32)
        steps = [model(piece, cache=cache).logits[:, -1] for piece in expected.sequences[:, :8].split([5, 2, 1], 1)]
        close(torch.stack(steps, 1), expected.logits[:, [0, 2, 3]])


def test_the_plan_says_when_nothing_will_be_compiled():
    for name, compiles in (("qwen4_text", False), ("qwen3_5_text", True), ("gemma4_text", True)):
        cache = kvplugins.make_cache(config(name), "static", max_length=8)
        assert cache.is_compileable == compiles == ("Not compiled" not in str(cache.plan))
    assert "Not compiled" not in str(kvplugins.plan(config("qwen4_text")))


def test_too_little_memory_is_refused_before_the_first_layer():
    model = tiny("llama")
    cache = kvplugins.make_cache(model, "static", max_length=2**24)
    with pytest.raises(kvplugins.KVPluginsError, match=f"{4096 * cache.plan.nbytes(1):,} more bytes.*Lower max_length"):
        model(tokens(1, rows=4096), cache=cache)
    assert (cache.get_seq_length(), cache.nbytes) == (0, 0)


def test_a_failed_allocation_leaves_the_cache_usable():
    cache = kvplugins.make_cache(layers_config("full"), "static", max_length=2**24)
    huge = torch.zeros(1).expand(2**15, 2**15, 1, 1)  # its buffers exceed any address space
    with pytest.raises(kvplugins.KVPluginsError, match=f"{2**57:,} bytes. Lower max_length"):
        cache.update(huge, huge, 0)
    small = torch.ones(1, 1, 1, 1, dtype=torch.bfloat16)
    cache.update(small, small, 0)
    assert cache.layers[0].keys.equal(small)
