from functools import wraps

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import kvplugins
from models import SMALL_KIVI, build, close, generate, left_padded, tiny, tokens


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
            addresses.append([x.data_ptr() for _, part in cache.named_parts() for x in part.state().values() if x.ndim])
    assert all(found == addresses[0] for found in addresses)


def test_outside_generate_it_asks_for_max_length():
    with pytest.raises(kvplugins.KVPluginsError, match="needs max_length"):
        kvplugins.make_cache(tiny("llama"), "static")
