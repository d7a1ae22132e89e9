"""Sessions and their files on real PEFT models."""

import pytest

import kvplugins
from kvplugins._format import model as model_format
from kvplugins._identity.reading import Reading
from models import build, close, generate, left_padded, tokens
from test_session_file import rewrite
from test_session_identity import IDS, expect, fresh, warm

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def lora(**options):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["k_proj", "v_proj"], init_lora_weights=False, **options
    )


def wrapped(names="ab", config=lora):
    model = peft.get_peft_model(build("llama"), config(), adapter_name=names[0])
    for name in names[1:]:
        model.add_adapter(name, config())
    return model.eval()


def injected(names="ab"):
    model = build("llama")
    for name in names:
        model.add_adapter(lora(), name)
    model.set_adapter(names[0])
    return model.eval()


def lora_layers(model):
    return [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]


CHANGES = {
    "set_adapter": lambda m: m.set_adapter("b"),
    "both": lambda m: [layer.set_adapter(["a", "b"]) for layer in lora_layers(m)],
    "disabled": lambda m: [layer.enable_adapters(False) for layer in lora_layers(m)],
    "merged": lambda m: [layer.merge() for layer in lora_layers(m)],
    "scaled": lambda m: lora_layers(m)[0].set_scale("a", 3),
    "trained": lambda m: lora_layers(m)[0].lora_B["a"].weight.data.mul_(2),
    "deleted": lambda m: m.delete_adapter("a"),
}


@pytest.mark.filterwarnings("ignore:Adapter a was active")
@pytest.mark.parametrize("make", [wrapped, injected])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_adapters_is_noticed(make, change, tmp_path):
    model = make()
    session = warm(model)
    CHANGES[change](model)
    session.save(tmp_path / "session")
    expect(session, model, 16, reused=0)
    expect(session, model, 20, reused=16)
    with pytest.raises(kvplugins.KVPluginsError, match="another model"):
        kvplugins.Session.load(tmp_path / "session", model)
    original = make()
    expect(kvplugins.Session.load(tmp_path / "session", original), original, 16, reused=12)


@pytest.mark.parametrize(
    "config",
    [
        lora,
        lambda: lora(use_dora=True),
        lambda: lora(modules_to_save=["input_layernorm"]),
        lambda: peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False),
    ],
)
def test_the_identity_comes_back_with_its_adapter(config):
    model = wrapped(config=config)
    session, first = warm(model), Reading(model.get_base_model()).identity
    model.set_adapter("b")
    expect(session.fork(), model, 16, reused=0)
    model.set_adapter("a")
    with model.disable_adapter():
        expect(session.fork(), model, 16, reused=0)
    assert {Reading(model.get_base_model()).identity} == {first}
    expect(session, model, 16, reused=12)


def test_a_saved_module_counts_beside_the_adapter():
    model = wrapped(config=lambda: lora(modules_to_save=["input_layernorm"]))
    session = warm(model)
    model.get_base_model().model.layers[0].input_layernorm.modules_to_save["a"].weight.data.mul_(2)
    expect(session, model, 16, reused=0)


def test_only_the_lora_in_effect_counts_and_not_its_name(tmp_path):
    model = wrapped("ab")
    warm(model).save(tmp_path / "adapted")
    with model.disable_adapter():
        warm(model).save(tmp_path / "plain")
    for name, other in [("adapted", wrapped("x")), ("adapted", injected("x")), ("plain", build("llama"))]:
        expect(kvplugins.Session.load(tmp_path / name, other), other, 16, reused=12)


def test_adapters_that_come_and_go_under_a_session():
    base = build("llama")
    session = warm(base)
    model = peft.get_peft_model(base, lora()).eval()
    expect(session, model, 14, reused=0)
    expect(session, model.merge_and_unload(), 16, reused=0)


def test_lora_dropout_is_random_only_in_training():
    model = wrapped("a", lambda: lora(lora_dropout=0.5))
    session = warm(model)
    expect(session, model, 14, reused=12)
    model.train()
    for length in (16, 18):
        session.logits(IDS[:, :length])
        assert session.reused == 0


@pytest.mark.parametrize("make", [wrapped, injected])
def test_generate_and_padding(make):
    model, (ids, mask) = make(), left_padded([12, 7])
    session = kvplugins.Session(model)
    close(session.logits(ids, mask)[1], fresh(model, ids[1:, 5:])[0])
    for options in ({}, {"num_beams": 2}):
        expected = generate(model, ids, mask=mask, use_cache=False, **options)
        close(generate(session, ids, mask=mask, **options).logits, expected.logits)
        assert session.reused == 11


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "virtual tokens"),
        (lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "virtual tokens"),
        (lambda: lora(alora_invocation_tokens=tokens(2)[0].tolist()), "aLoRA"),
    ],
)
def test_adapters_that_a_session_cannot_serve_are_refused(config, message):
    with pytest.raises(kvplugins.KVPluginsError, match=f"cannot serve.*{message}"):
        kvplugins.Session(wrapped("a", config))


@pytest.mark.parametrize(("names", "reused"), [("a", 12), ("ab", 0)])
def test_a_version_1_file_is_not_trusted_to_know_its_adapter(names, reused, tmp_path, recwarn):
    model = wrapped(names)
    warm(model).save(tmp_path / "session")
    rewrite(tmp_path / "session", version="1", weights=model_format._version_1_weights(model))
    model.set_adapter(names[-1])
    expect(kvplugins.Session.load(tmp_path / "session", model), model, 16, reused)
    assert any("which PEFT adapter" in str(warning.message) for warning in recwarn) == (not reused)
