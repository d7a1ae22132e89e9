"""Every mode of generate, on a model of each layer kind."""

from functools import cache

import kvplugins_keynorm
import pytest
import torch

import kvplugins
from models import KINDS, SMALL_KIVI, close, generate, left_padded, tiny, tokens, uncached_logits

PROMPT = torch.cat([tokens(3, seed=1), tokens(4).repeat(1, 3)], 1)
TAKING_EMBEDDINGS = {"mamba2": "mamba2", "hybrid": "zaya", "compressed": None}
STATIC = ("full", "sliding", "chunked", "shared", "latent", "mamba2", "delta", "conv", "hybrid", "mamba1")


def continued(model, spec):
    first = generate(model, PROMPT, spec.replace("static", "static(max_length=40)") if spec else None, new=3)
    return generate(model, torch.cat([first.sequences, tokens(3)], 1), cache=first.cache, new=3)


def plain(**options):
    return lambda model, spec: generate(model, PROMPT, spec, new=5, **options)


MODES = {
    "greedy": plain(),
    "sampling": plain(do_sample=True),
    "beams": plain(num_beams=3),
    "samples": plain(do_sample=True, num_return_sequences=2),
    "padding": lambda model, spec: generate(model, left_padded([13, 4, 9])[0], spec, 4, left_padded([13, 4, 9])[1]),
    "chunks": plain(prefill_chunk_size=4),
    "lookup": plain(prompt_lookup_num_tokens=3),
    "draft": lambda model, spec: generate(model, PROMPT, spec, new=5, assistant_model=draft_model()),
    "embeds": lambda model, spec: generate(model, None, spec, 4, inputs_embeds=model.get_input_embeddings()(PROMPT)),
    "continued": continued,
}


@cache
def draft_model():
    model = tiny("llama", seed=1, num_hidden_layers=1)
    model.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    return model


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_exact_policies_match_stock_and_kivi_runs(kind, attention, mode):
    name = (KINDS | TAKING_EMBEDDINGS if mode == "embeds" else KINDS)[kind]
    if name is None or (attention == "sdpa" and not tiny(name)._supports_sdpa):
        pytest.skip("transformers cannot run this")
    model, run = tiny(name, attention), MODES[mode]
    stock_is_wrong = kind == "mamba1" and mode in ("chunks", "lookup", "draft", "continued")
    stock = None if stock_is_wrong else run(model, None)
    specs = ["auto"] + ["static"] * (kind in STATIC) + ["full"] * (kind in ("sliding", "chunked", "compressed"))
    for spec in specs:
        ours = run(model, spec)
        close(ours.logits, stock.logits if stock else uncached_logits(model, ours.sequences, ours.logits.shape[1]))
        assert stock is None or ours.sequences.equal(stock.sequences)
    if name == "mamba2":  # it has no keys
        return
    lossy = run(model, SMALL_KIVI)
    assert lossy.logits.shape == ours.logits.shape and lossy.logits.isfinite().all()
    assert any(name.endswith("codes") and x.numel() for name, x in lossy.cache.state().items())


@pytest.mark.parametrize(
    ("name", "spec"),
    [(KINDS[kind], "auto") for kind in ("full", "sliding", "compressed", "delta", "hybrid")]
    + [("gemma3_text", "static"), ("llama", "offloaded")],
)
def test_each_row_of_a_padded_batch_gives_what_it_gives_alone(name, spec):
    model, lengths = tiny(name), [2 + (7 * row) % 19 for row in range(32)]
    ids, mask = left_padded(lengths)
    ids[31], mask[31], lengths[31] = ids[3], mask[3], lengths[3]
    batch = generate(model, ids, spec, 3, mask).logits
    for row, length in enumerate(lengths):
        close(batch[row], generate(model, ids[row : row + 1, -length:], spec, 3).logits[0], 5e-4)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("spec", ["sliding(window=4, sinks=2)", "keynorm(budget=6, recent=2)"])
def test_eviction_gives_each_padded_row_what_it_gives_alone(install, spec, attention):
    install(kvplugins_keynorm)
    model, lengths = tiny("llama", attention), [12, 2, 7, 5]
    ids, mask = left_padded(lengths)
    batch = generate(model, ids, spec, 8, mask).logits
    for row, length in enumerate(lengths):
        close(batch[row], generate(model, ids[row : row + 1, -length:], spec, 8).logits[0])


@pytest.mark.parametrize("kind", KINDS)
def test_token_by_token_leaves_the_cache_of_one_prefill(kind):
    model, ids = tiny(KINDS[kind]), tokens(16)
    whole, steps = kvplugins.make_cache(model), kvplugins.make_cache(model)
    model(ids, cache=whole)
    for position, token in enumerate(ids.split(1, 1)):
        model(token, cache=steps, position_ids=torch.tensor([[position]]))
    close(steps.state(), whole.state(), 5e-4)


@pytest.mark.parametrize("name", ["zamba", "zaya"])
def test_speculation_is_refused_where_the_model_cannot_take_tokens_back(name):
    with pytest.raises(kvplugins.KVPluginsError, match="restarts its recurrent scan|Cannot crop"):
        generate(tiny(name), PROMPT, "auto", prompt_lookup_num_tokens=3)


@pytest.mark.parametrize("name", ["bart", "t5"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_encoder_decoders(name, options):
    model, (ids, mask) = tiny(name), left_padded([9, 5])
    stock = generate(model, ids, None, 8, mask, **options)
    close(generate(model, ids, "auto", 8, mask, **options).logits, stock.logits)
    ours = generate(model, ids, None, 8, mask, cache=kvplugins.make_cache(model, "offloaded"), **options)
    close(ours.logits, stock.logits)
    assert ours.cache.nbytes > 0 and ours.cache.disk_nbytes > 0
