"""Every mode of generate, on a model of each layer kind."""

from functools import cache

import kvplugins_keynorm
import pytest
import torch

import kvplugins
from models import KINDS, RELEASE, SMALL_KIVI, close, generate, left_padded, tiny, tokens, uncached_logits

PROMPT = torch.cat([tokens(3, seed=1), tokens(4).repeat(1, 3)], 1)
TAKING_EMBEDDINGS = {"mamba2": "mamba2", "hybrid": "zaya", "compressed": None}
STATIC = ("full", "sliding", "chunked", "shared", "latent", "mamba2", "delta", "conv", "hybrid", "mamba1")
if RELEASE < (5, 20):  # static is refused on Llama 4
    STATIC = tuple(kind for kind in STATIC if kind != "chunked")
# These pick experts or tokens by rank, so a little rounding can change a few steps altogether.
PICKING = ("llama4_text", "deepseek_v3", "deepseek_v32", "deepseek_v4", "jamba", "zaya")


def relative_errors(found, expected):
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


def continued(model, spec, **more):
    first = generate(model, PROMPT, spec.replace("static", "static(max_length=40)") if spec else None, new=3, **more)
    return generate(model, torch.cat([first.sequences, tokens(3)], 1), cache=first.cache, new=3, **more)


def plain(**options):
    return lambda model, spec, **more: generate(model, PROMPT, spec, new=5, **options, **more)


def padded(model, spec, **more):
    ids, mask = left_padded([13, 4, 9])
    return generate(model, ids, spec, 4, mask, **more)


def drafted(model, spec, **more):
    return generate(model, PROMPT, spec, new=5, assistant_model=draft_model(), **more)


def embedded(model, spec, **more):
    return generate(model, None, spec, 4, inputs_embeds=model.get_input_embeddings()(PROMPT), **more)


MODES = {
    "greedy": plain(),
    "sampling": plain(do_sample=True),
    "beams": plain(num_beams=3),
    "samples": plain(do_sample=True, num_return_sequences=2),
    "padding": padded,
    "chunks": plain(prefill_chunk_size=4),
    "lookup": plain(prompt_lookup_num_tokens=3),
    "draft": drafted,
    "embeds": embedded,
    "continued": continued,
}


class Choices:
    """Two logits processors. A run with `replay` gets the scores of the run with `record`, so it makes its choices."""

    def __init__(self):
        self.scores = []

    def record(self, ids, scores):
        self.scores.append(scores.clone())
        return scores

    def replay(self, ids, scores):
        return self.scores.pop(0)


@cache
def draft_model():
    model = tiny("llama", seed=1, num_hidden_layers=1)
    model.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    return model


def repeats_other_cases(kind, attention, mode):
    if attention == "eager":
        return kind not in ("full", "sliding", "compressed") and mode != "padding"
    return mode in ("sampling", "samples") and kind not in ("full", "hybrid")


@pytest.mark.thorough_if(when=repeats_other_cases)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_exact_policies_match_stock_and_kivi_stays_near(kind, attention, mode):
    name = (KINDS | TAKING_EMBEDDINGS if mode == "embeds" else KINDS)[kind]
    if name is None or (attention == "sdpa" and not tiny(name)._supports_sdpa):
        pytest.skip("transformers cannot run this")
    model, run = tiny(name, attention), MODES[mode]
    stock_is_wrong = kind == "mamba1" and mode in ("chunks", "lookup", "draft", "continued")
    if RELEASE < (5, 26) and kind in ("mamba2", "delta", "hybrid") and mode in ("lookup", "draft"):
        stock_is_wrong = True  # it goes back to the wrong state when a whole draft is rejected
    stock = None if stock_is_wrong else run(model, None)
    specs = ["auto"] + ["static"] * (kind in STATIC) + ["full"] * (kind in ("sliding", "chunked", "compressed"))
    for spec in specs:
        choices = Choices()
        ours = run(model, spec, logits_processor=[choices.record])
        close(ours.logits, stock.logits if stock else uncached_logits(model, ours.sequences, ours.logits.shape[1]))
        assert stock is None or ours.sequences.equal(stock.sequences)
    if name == "mamba2":  # it has no keys
        return
    lossy = run(model, SMALL_KIVI, logits_processor=[choices.replay])
    assert lossy.sequences.equal(ours.sequences) and lossy.logits.isfinite().all()
    errors = relative_errors(lossy.logits, ours.logits)
    if name in PICKING:
        assert errors[:, 1:].median() < 0.2
    else:
        assert errors.max() < 0.05
    assert any(name.endswith("codes") and x.numel() for name, x in lossy.cache.state().items())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["full", "sliding", "hybrid"])
def test_under_kivi_each_beam_gets_the_logits_of_its_own_tokens(kind, attention):
    model, (ids, mask) = tiny(KINDS[kind], attention), left_padded([9, 5])
    histories = []

    def shuffle(step_ids, scores):
        """Random scores, so that beams keep trading rows after the tokens in which they differ are sealed."""
        histories.append(step_ids)
        return torch.rand(scores.shape, generator=torch.Generator().manual_seed(len(histories)))

    found = generate(
        model, ids, "kivi(bits=8, residual=0, group_size=2)", 8, mask, num_beams=3, logits_processor=[shuffle]
    )
    for step, history in enumerate(histories):
        real = torch.nn.functional.pad(mask.repeat_interleave(3, 0), (0, step), value=1)
        expected = generate(model, history, None, 1, real).logits[:, 0]
        assert relative_errors(found.logits[:, step], expected).max() < 0.05


@pytest.mark.thorough_if(when=lambda name, spec: name in (KINDS["compressed"], KINDS["delta"]))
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
