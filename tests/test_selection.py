"""`quest` against a plain loop on an uncached forward, and `reposition` against a forward at the moved positions."""

import pytest
import torch

import kvplugins
from models import SMALL_KIVI, close, generate, left_padded, long_rope_model, tiny, tokens
from scoring import Uncached
from test_scores import distinct, stepwise

QUEST = "quest(budget=16)"  # blocks of 4


def quest_reads(noted, head, at):
    """The first block, the latest 4 to 7 tokens, and the best blocks in between."""
    groups = len(noted.queries) // len(noted.keys)

    def bound(start):
        keys, queries = noted.keys[head, start : start + 4], noted.queries[head * groups : (head + 1) * groups, at]
        return float(torch.maximum(queries * keys.amin(0), queries * keys.amax(0)).sum())

    latest = range((at + 1) // 4 * 4 - 4, at + 1)
    best = sorted(range(4, latest.start, 4), key=bound, reverse=True)[: (16 - 4 - len(latest)) // 4]
    return [*(start + offset for start in [0, *best] for offset in range(4)), *latest]


@pytest.mark.parametrize("prompt", [13, 39])
def test_quest_reads_the_first_the_latest_and_the_best_blocks(prompt):
    oracle, ids, visible = Uncached("llama"), distinct(prompt + 10), {}
    for layer in (2, 3):
        oracle(ids, visible)
        visible[layer] = torch.ones(2, len(ids), len(ids), dtype=torch.bool)
        for head in range(2):
            for at in range(max(prompt, 16), len(ids)):
                visible[layer][head, at] = False
                visible[layer][head, at, quest_reads(oracle.layers[layer], head, at)] = True
    model = tiny("llama")
    cache = kvplugins.make_cache(model, QUEST)
    close(stepwise(model, cache, ids, prompt), oracle(ids, visible))
    assert not oracle(ids, visible).allclose(oracle(ids), atol=1e-2)
    assert cache.layers[3].keys.shape[2] == len(ids)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("spec", [QUEST, "sliding(window=6, sinks=2, reposition=True)"])
def test_a_padded_row_gives_what_it_gives_alone(spec, attention):
    model, lengths = tiny("llama", attention), [37, 22, 15, 1]
    ids, mask = left_padded(lengths)
    together = generate(model, ids, spec, 9, mask)
    for row, length in enumerate(lengths):
        close(together.logits[row], generate(model, ids[row : row + 1, -length:], spec, 9).logits[0])


@pytest.mark.parametrize("others", ["offloaded", "kivi(bits=8, residual=8, group_size=6)", f"{SMALL_KIVI}+offloaded"])
@pytest.mark.parametrize("spec", ["quest(budget=16, whole_layers=3)", "sliding(window=20, sinks=2, reposition=True)"])
def test_storage_does_not_change_what_is_read(spec, others):
    model, (ids, mask) = tiny("llama"), left_padded([61, 46])
    found, expected = generate(model, ids, f"{spec}+{others}", 5, mask), generate(model, ids, spec, 5, mask)
    errors = (found.logits - expected.logits).abs().amax(2)[:, 1:]
    assert errors.median() < (0.15 if "kivi" in others else 1e-4)
    assert (generate(model, ids, others, 5, mask).logits - expected.logits).abs().amax(2)[:, 1:].median() > 0.5


def test_a_prompt_is_read_whole_however_it_is_chunked():
    model, (ids, mask) = tiny("llama"), left_padded([31, 12])
    close(
        generate(model, ids, QUEST, 6, mask, prefill_chunk_size=5).logits, generate(model, ids, QUEST, 6, mask).logits
    )


@pytest.mark.parametrize("spec", [QUEST, "sliding(window=6, sinks=2, reposition=True)"])
def test_beams_have_the_scores_that_their_tokens_get_alone(spec):
    model, ids = tiny("llama"), tokens(140)
    found = generate(model, ids, spec, 8, num_beams=3, num_return_sequences=3, output_scores=True, length_penalty=0)
    for sequence, score in zip(found.sequences, found.sequences_scores):
        logits = stepwise(model, kvplugins.make_cache(model, spec), sequence[:-1], 140)[139:]
        close(logits.log_softmax(1).gather(1, sequence[140:, None]).sum(), score, 1e-3)


@pytest.mark.parametrize("spec", [QUEST, f"{QUEST}+{SMALL_KIVI}", "sliding(window=6, sinks=2, reposition=True)"])
def test_a_session_goes_on_from_its_file(spec, tmp_path):
    model, (ids, mask) = tiny("llama"), left_padded([33, 26])
    session = kvplugins.Session(model, spec)
    ids = generate(session, ids, None, 5, mask).sequences
    mask = torch.nn.functional.pad(mask, (0, 5), value=1)
    session.save(tmp_path / "session")
    loaded = kvplugins.Session.load(tmp_path / "session", model)
    assert generate(loaded, ids, None, 9, mask).logits.equal(generate(session, ids, None, 9, mask).logits)
    assert loaded.reused == 37


def test_summaries_follow_a_crop_and_an_edit():
    model, ids = tiny("llama"), distinct(50)
    expected = stepwise(model, plain := kvplugins.make_cache(model, QUEST), ids, 44)[44:]
    cropped, edited = kvplugins.make_cache(model, QUEST), kvplugins.make_cache(model, QUEST)
    model(torch.cat([ids[:21], distinct(90)[60:]])[None], cache=cropped)
    cropped.crop(-30)
    close(stepwise(model, cropped, ids[21:], 23)[23:], expected)
    model(distinct(90)[None, 46:], cache=edited)
    for layer, source in zip(edited.layers, plain.layers):
        layer.keys, layer.values = source.keys[:, :, :44].clone(), source.values[:, :, :44].clone()
    close(stepwise(model, edited, ids[44:], 1), expected)


def test_repositioned_sinks_lie_directly_before_the_window():
    """With one layer, a key depends on its own token alone, so the window is a short sequence of its own."""
    model, ids = tiny("llama", num_hidden_layers=1), distinct(40)
    found = stepwise(model, kvplugins.make_cache(model, "sliding(window=6, sinks=2, reposition=True)"), ids, 8)
    for at in range(8, 40):
        close(found[at], model(torch.cat([ids[:2], ids[at - 5 : at + 1]])[None]).logits[0, -1])
    unmoved = stepwise(model, kvplugins.make_cache(model, "sliding(window=6, sinks=2)"), ids, 8)
    assert not unmoved.allclose(found, atol=1e-2)


@pytest.mark.parametrize(
    ("model", "spec", "message"),
    [
        ("llama", "quest(budget=2)", "from 3 up"),
        ("llama", "quest(whole_layers=4)", "serves no layer"),
        ("llama", "quest+tova(keep=0.5)", "one that evicts"),
        ("llama", "quest+sliding(window=8)", "one that evicts"),
        ("llama", "quest+static", "cannot be combined"),
        ("deepseek_v3", "quest", "needs queries"),
        ("llama", "sliding(window=8, reposition=True)", "moves the sinks"),
        ("gpt2", "sliding(window=8, sinks=2, reposition=True)", "does not rotate"),
        (None, "sliding(window=8, sinks=2, reposition=True)", "changes with the length"),
        (None, "expected_attention(keep=0.5)", "changes with the length"),
    ],
)
def test_planning_refuses_with_the_reason(model, spec, message):
    with pytest.raises(kvplugins.KVPluginsError, match=message):
        kvplugins.plan(tiny(model) if model else long_rope_model(), spec)


@pytest.mark.thorough_if(when=lambda spec: spec != QUEST)
@pytest.mark.parametrize("spec", [QUEST, "tova(budget=8)", "knorm(keep=0.5)"])
def test_a_compiled_model_is_refused_where_the_host_could_not_do_its_part(spec):
    torch._dynamo.reset()  # past its limit of recompilations, torch runs the model eagerly
    model = tiny("llama")
    with pytest.raises(kvplugins.KVPluginsError, match="torch.compile"):
        torch.compile(model, backend="eager")(tokens(20), cache=kvplugins.make_cache(model, spec))
