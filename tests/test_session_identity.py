"""A session reuses keys only under the model that made them. The oracle is always a forward without a cache."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import kvplugins
from kvplugins._identity.digests import weight_digest
from kvplugins._identity.reading import Reading
from models import build, close, tokens

IDS = tokens(30)


def fresh(model, ids):
    return model(ids, use_cache=False).logits[:, -1]


def warm(model, spec="auto"):
    session = kvplugins.Session(model, spec)
    session.logits(IDS[:, :12])
    return session


def expect(session, model, length, reused, tolerance=1e-4):
    close(session.logits(IDS[:, :length]), fresh(model, IDS[:, :length]), tolerance)
    assert session.reused == reused


def keys(model, layer=0):
    return model.model.layers[layer].self_attn.k_proj


def optimizer_step(model, **options):
    with torch.enable_grad():
        model(IDS, labels=IDS).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.01, **options).step()


def swap_weights(model):
    keys(model, 0).weight, keys(model, 1).weight = keys(model, 1).weight, keys(model, 0).weight


def swap_layers(model):
    layers = model.model.layers
    layers[0], layers[1] = layers[1], layers[0]


def under_inference_mode(model):
    with torch.inference_mode():
        keys(model).weight[3, 5] += 1


def one_number_in_new_memory(model):
    for _ in range(2):  # the second copy may well get the first address back
        keys(model).weight.data = keys(model).weight.data.clone()
    keys(model).weight.data[3, 5] += 1


def drop_a_layer(model):
    del model.model.layers[-1]
    model.config.num_hidden_layers -= 1


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict(build("llama", seed=1).state_dict()),
    "assigned state": lambda m: m.load_state_dict(build("llama", seed=1).state_dict(), assign=True),
    "optimizer": optimizer_step,
    "fused optimizer": lambda m: optimizer_step(m, fused=True),
    "one number": lambda m: keys(m).weight[3, 5].add_(1),
    "inference mode": under_inference_mode,
    "data in place": lambda m: keys(m).weight.data.mul_(2),
    "numpy": lambda m: keys(m).weight.detach().numpy().fill(0.1),
    "data assigned": lambda m: setattr(keys(m).weight, "data", keys(m).weight * 2),
    "data transposed": lambda m: setattr(w := m.model.layers[0].self_attn.q_proj.weight, "data", w.data.T),
    "one number in new memory": one_number_in_new_memory,
    "parameter": lambda m: setattr(keys(m), "weight", torch.nn.Parameter(keys(m).weight * 2)),
    "swap_tensors": lambda m: torch.utils.swap_tensors(keys(m).weight, torch.nn.Parameter(keys(m).weight * 2)),
    "new bias": lambda m: setattr(keys(m), "bias", torch.nn.Parameter(torch.ones(keys(m).out_features))),
    "module": lambda m: setattr(m.model.layers[0], "mlp", build("llama", seed=1).model.layers[0].mlp),
    "activation": lambda m: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.Tanh().eval()),
    "swapped weights": swap_weights,
    "swapped layers": swap_layers,
    "dropped layer": drop_a_layer,
    "buffer": lambda m: m.model.rotary_emb.inv_freq.data.mul_(0.5),
    "dtype": lambda m: m.to(torch.float64),
    "training": lambda m: m.train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_and_its_file_is_the_old_models(change, tmp_path):
    model = build("llama")
    session = warm(model)
    CHANGES[change](model)
    session.save(tmp_path / "session")
    expect(session, model, 16, reused=0)
    expect(session, model, 20, reused=16)
    with pytest.raises(kvplugins.KVPluginsError, match="another model"):
        kvplugins.Session.load(tmp_path / "session", model)
    original = build("llama")
    expect(kvplugins.Session.load(tmp_path / "session", original), original, 16, reused=12)


def test_a_change_of_the_config_plans_again():
    model = build("mistral")
    session = warm(model)
    model.config.sliding_window = 3
    expect(session, model, 16, reused=0)
    assert session.plan == kvplugins.plan(model)


@pytest.mark.parametrize("name", ["llama", "falcon_h1", "rwkv"])
def test_another_dtype_plans_again(name):
    model = build(name)
    session = warm(model)
    model.bfloat16()
    expect(session, model, 16, reused=0, tolerance=0.05)
    assert session.plan == kvplugins.plan(model)


def test_what_changes_nothing_keeps_the_keys():
    model = build("llama")
    session, before = warm(model), Reading(model).identity
    state = copy.deepcopy(model.state_dict())
    model.load_state_dict(build("llama", seed=1).state_dict())
    model.load_state_dict(state, assign=True)
    model.train().eval().to("cpu").requires_grad_(False)
    model.config.use_cache = False
    expect(session, model, 16, reused=12)
    assert {Reading(model).identity} == {before}


def test_a_model_made_under_inference_mode():
    with torch.inference_mode():
        model = build("llama")
        session = warm(model)
        expect(session, model, 14, reused=12)
        keys(model).weight.mul_(2)
        expect(session, model, 16, reused=0)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 2.0},
    ],
)
def test_frequencies_that_the_model_rewrites_are_no_change(rope):
    model = build("llama", rope_parameters=rope | {"original_max_position_embeddings": 20}, max_position_embeddings=20)
    session = warm(model)
    model(IDS)
    expect(session, model, 16, reused=12)


def test_rwkv_rescaling_itself_is_no_change(tmp_path):
    model = build("rwkv", rescale_every=1)
    session = warm(model)
    model.train()(IDS)
    expect(session, model.eval(), 16, reused=12)
    session.save(tmp_path / "session")
    other = build("rwkv", rescale_every=1)
    expect(kvplugins.Session.load(tmp_path / "session", other), other, 20, reused=16)


def test_autocast_is_part_of_the_identity(tmp_path):
    model = build("llama")
    session = warm(model)
    with torch.autocast("cpu", torch.bfloat16):
        expect(session, model, 16, reused=0, tolerance=0.05)
    session.save(tmp_path / "session")
    loaded = kvplugins.Session.load(tmp_path / "session", model)
    with torch.autocast("cpu", torch.bfloat16):
        expect(loaded, model, 20, reused=16, tolerance=0.05)
    expect(loaded, model, 24, reused=0)


@pytest.mark.parametrize(("name", "changes"), [("llama", {"attention_dropout": 0.5}), ("gpt2", {"resid_pdrop": 0.5})])
def test_keys_made_under_dropout_are_neither_reused_nor_saved(name, changes, tmp_path):
    model = build(name, **changes).train()
    session = warm(model)
    session.logits(IDS[:, :14])
    assert session.reused == 0
    with pytest.raises(kvplugins.KVPluginsError, match="dropout"):
        session.save(tmp_path / "session")
    expect(session, model.eval(), 16, reused=0)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_gradient_checkpointing_is_refused_while_training():
    model = build("llama")
    session = warm(model)
    model.gradient_checkpointing_enable()
    model.train()
    with pytest.raises(kvplugins.KVPluginsError, match="model.eval"):
        session.logits(IDS)
    expect(session, model.eval(), 16, reused=12)


def test_a_change_during_generate_leaves_no_mixed_keys():
    model = build("llama")
    session = kvplugins.Session(model)

    def double(ids, scores):
        keys(model).weight.mul_(2)
        return scores

    output = session.generate(IDS, max_new_tokens=3, eos_token_id=None, logits_processor=[double])
    keys(model).weight.div_(8)
    close(session.logits(output), fresh(model, output))
    assert session.reused == 0


def test_a_write_that_escapes_a_call_does_not_escape_save(tmp_path):
    model = build("llama")
    session = warm(model)
    keys(model).weight.data[0, 0] += 1
    with pytest.raises(kvplugins.KVPluginsError, match=r"session.reset\(\)"):
        session.save(tmp_path / "session")
    session.reset()
    assert session.nbytes == session.reused == 0
    expect(session, model, 16, reused=0)
    session.save(tmp_path / "session")
    expect(kvplugins.Session.load(tmp_path / "session", model), model, 20, reused=16)


@pytest.mark.parametrize("change", ["assigned state", "data assigned", "parameter", "module", "dtype"])
def test_replaced_weights_are_freed(change):
    model = build("llama")
    session = warm(model)
    weight = model.model.layers[0].mlp.up_proj.weight if change == "module" else keys(model).weight
    storage = weakref.ref(weight.untyped_storage())
    del weight
    CHANGES[change](model)
    gc.collect()
    assert storage() is None and session.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_digest_covers_every_number_and_not_the_layout(dtype):
    weight = torch.randn(600, 1024).to(dtype)
    negated, exchanged, last = weight.clone(), weight.clone(), weight.clone()
    negated[7] *= -1
    exchanged[7, [0, 8]] = exchanged[7, [8, 0]]
    last[-1, -1] += 1
    variants = [weight, negated, exchanged, last, weight.flip(0), weight.view(1024, 600)]
    assert len(set(map(weight_digest, variants))) == len(variants)
    unaligned = torch.cat([weight.new_zeros(1), weight.flatten()])[1:].view_as(weight)
    assert weight_digest(weight) == weight_digest(unaligned) == weight_digest(weight.T.contiguous().T)


def test_a_file_opens_on_weights_that_are_offloaded_to_disk(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = build("llama")
    warm(model).save(tmp_path / "session")
    offloaded = accelerate.disk_offload(build("llama"), tmp_path / "same", torch.device("cpu"))
    session = kvplugins.Session.load(tmp_path / "session", offloaded)
    expect(session, model, 16, reused=12)
    expect(session, model, 20, reused=16)
    other = accelerate.disk_offload(build("llama", seed=1), tmp_path / "other", torch.device("cpu"))
    with pytest.raises(kvplugins.KVPluginsError, match="another model"):
        kvplugins.Session.load(tmp_path / "session", other)


@pytest.mark.parametrize(
    "copier", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "deepcopy", "pickle"]
)
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "falcon_h1", "rwkv"])
def test_a_copy_continues_on_its_own(name, copier):
    model = build(name)
    session = warm(model)
    twin, other = copier(session), torch.cat([IDS[:, :12], tokens(6, seed=1)], 1)
    close(twin.logits(other[:, :14]), fresh(model, other[:, :14]))
    assert twin.reused == 12
    expect(session, model, 20, reused=12)
    close(twin.logits(other), fresh(model, other))
    assert twin.reused == 14


def test_a_copy_does_not_adopt_keys_of_an_earlier_model():
    model = build("llama")
    session = warm(model)
    keys(model).weight.data.mul_(2)
    for twin in (session.fork(), copy.deepcopy(session)):
        expect(twin, model, 16, reused=0)


def test_a_change_that_a_callback_makes_and_undoes_is_noticed():
    model, ids = build("llama"), tokens(10)
    session, weight = kvplugins.Session(model), model.model.layers[0].self_attn.v_proj.weight

    def flip(so_far, scores):
        if so_far.shape[1] in (11, 13):
            weight.neg_()
        return scores

    ids = session.generate(ids, max_new_tokens=6, eos_token_id=None, logits_processor=[flip])
    close(session.logits(ids), model(ids, use_cache=False).logits[:, -1])


@pytest.mark.parametrize(
    ("name", "field", "value"), [("llama", "is_causal", False), ("gemma3_text", "use_bidirectional_attention", True)]
)
def test_bidirectional_attention_is_refused(name, field, value):
    model = build(name)
    session = kvplugins.Session(model)
    session.logits(tokens(5))
    setattr(model.config, field, value)
    with pytest.raises(kvplugins.KVPluginsError, match="how its input is split"):
        session.logits(tokens(9))
