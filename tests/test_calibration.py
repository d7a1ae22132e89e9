"""The calibration seam: what a policy is shown, and how the result is stored and found."""

import copy
import os
import shutil
from dataclasses import dataclass

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kvplugins
import models
from kvplugins import KVPluginsError
from kvplugins._format import files
from kvplugins.hf import shipped
from kvplugins_cli import main
from kvplugins_policies.kivi import Kivi

TEXT = models.tokens(128, seed=9)
MISSING = "none was found.*kvplugins calibrate"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kvplugins"


def calibrate(model, policy="calibrated", text=TEXT, **options):
    return kvplugins.calibrate(model, policy=policy, text=text, progress=False, **options)


def found(model, spec="calibrated", **options):
    (calibration,) = kvplugins.plan(model, spec, **options).calibrations.values()
    return calibration


def load(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, **options)


def spy(*needs):
    """A policy that keeps the samples of a real model, and picks kivi's bits by what it has measured."""

    @dataclass(frozen=True)
    class Spy(kvplugins.Calibratable):
        calibration_needs, samples = needs, []

        @classmethod
        def measure(cls, sample):
            if sample.keys.shape[1] < 1000:
                cls.samples.append(sample)
            return {"tokens": torch.tensor(sample.keys.shape[1]), "energy": sample.values.square().sum((1, 2))}

        def for_layer(self, layer):
            loudest = max(self.calibration, key=lambda index: self.calibration[index]["energy"].sum())
            return Kivi(bits=8 if layer.index == loudest else 2)

    return Spy


# What a policy is shown


def test_samples_are_what_a_stock_cache_holds_and_their_sums_come_back(install):
    install(spy=(policy := spy()))
    model = models.tiny("gemma3_text")
    calibrate(model, "spy")
    model(TEXT, cache=(stock := transformers.DynamicCache()))
    assert [sample.layer.index for sample in policy.samples] == list(range(len(stock.layers)))
    for sample, layer in zip(policy.samples, stock.layers):
        models.close(sample.keys, layer.keys[0])
        assert (sample.key_gradients, sample.queries) == (None, None)
        models.close(found(model, "spy")[sample.layer.index]["energy"].float(), layer.values[0].square().sum((1, 2)))
    loudest = max(range(len(stock.layers)), key=lambda index: stock.layers[index].values.square().sum())
    assert [x.layer.index for x in kvplugins.plan(model, "spy").layers if x.codec.bits == 8] == [loudest]


def test_gradients_are_those_of_a_stock_cache(install, monkeypatch):
    install(spy=(policy := spy("gradients")))
    monkeypatch.setattr("kvplugins._calibration.runner.Runner._drawn", lambda self, logits: logits.argmax(1))
    model = models.tiny("llama")
    calibrate(model, "spy")
    samples = [sample for sample in policy.samples if sample.layer.index == 0]
    assert [(x.keys.shape[1], x.repeats) for x in samples] == [(96, False), (96, True), (48, False), (48, True)]
    for sample in samples[::2]:
        length = sample.keys.shape[1]
        model(TEXT[:, :length], cache=(stock := transformers.DynamicCache()))
        with torch.enable_grad():
            leaves = stock.layers[0].keys.requires_grad_(), stock.layers[0].values.requires_grad_()
            likelihood = model(TEXT[:, length : length + 32], cache=stock).logits.log_softmax(2).amax(2).sum()
            of_keys, of_values = torch.autograd.grad(likelihood, leaves)
        models.close(sample.key_gradients, of_keys[0])
        models.close(sample.value_gradients, of_values[0])


def test_queries_give_the_models_own_attention(install):
    install(spy=(policy := spy("queries")))
    model = models.build("llama", "eager")
    calibrate(model, "spy")
    sample = policy.samples[-1]
    keys = sample.keys.repeat_interleave(len(sample.queries) // len(sample.keys), 0)
    weights = (sample.queries[:, -1:] @ keys.mT * keys.shape[2] ** -0.5).softmax(2)
    models.close(weights, model(TEXT, output_attentions=True).attentions[-1][0, :, -1:])


def test_the_model_writes_its_own_text_repeatably_and_is_left_as_it_was(folder):
    model, tokenizer = load(folder()).train(), transformers.AutoTokenizer.from_pretrained(folder())
    state, lines = torch.get_rng_state(), []
    first = kvplugins.calibrate(model, tokenizer, progress=lines.append).read_bytes()
    assert torch.get_rng_state().equal(state)
    assert all(module.training for module in model.modules())
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert (lines[0], lines[-1]) == ("Writing text", "Measuring passage 8 of 8")
    before = found(model)
    with torch.inference_mode():
        assert len(kvplugins.calibrate(model.eval(), tokenizer, progress=False).read_bytes()) == len(first)
    assert found(model) is before


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"measure": lambda self, sample: {}}, "must be a @classmethod"),
        ({"measure": classmethod(lambda cls, sample: {"x": 1})}, "'x' is a int"),
        ({"measure": classmethod(lambda cls, sample: {"x": sample.keys / 0})}, "NaN or infinity in 'x'"),
        ({"measure": classmethod(lambda cls, sample: {"energy": sample.keys})}, "must not depend on the number"),
        ({"measure": classmethod(lambda cls, sample: {"x": torch.tensor(1j)})}, "of real numbers"),
        ({"conclude": classmethod(lambda cls, sums, layer: None)}, "conclude must return a dict"),
        ({"calibration_needs": ("gradient",)}, "Did you mean 'gradients'"),
    ],
)
def test_a_policys_faults_are_named_and_nothing_is_stored(install, home, members, message):
    install(faulty=type("Faulty", (spy("gradients"),), members))
    with pytest.raises(KVPluginsError, match=message):
        calibrate(models.tiny("llama"), "faulty")
    assert not list(home.glob("*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "kivi"}, "needs no calibration"),
        ({"text": "some words"}, "pass the model's tokenizer"),
        ({"text": None}, "Pass the model's tokenizer"),
        ({"text": TEXT[:, :9]}, "has 9 tokens"),
        ({"text": TEXT + 10**6}, "outside the model's"),
        ({"text": ["a"]}, "string or a tensor"),
        ({"text": TEXT.float()}, "not one of torch.float32"),
        ({"tokenizer": "some words"}, "as text="),
        ({"output": "no/such/folder"}, "Cannot write"),
        ({"output": "no-such-folder/"}, "Cannot write"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(KVPluginsError, match=message):
        calibrate(models.tiny("llama"), **options)


def test_a_model_without_its_head_is_not_measured_but_is_served():
    model = models.tiny("llama")
    with pytest.raises(KVPluginsError, match="with its head"):
        calibrate(model.model)
    calibrate(model)
    assert found(model.model) is found(model)


def test_an_output_that_is_another_kind_of_file_is_kept(tmp_path):
    save_file({"weight": torch.ones(1)}, path := tmp_path / "model.safetensors")
    with pytest.raises(KVPluginsError, match="left as it is"):
        calibrate(models.tiny("llama"), output=path)
    assert list(load_file(path)) == ["weight"]


# Finding it again


def test_a_spec_alone_never_calibrates_and_the_error_gives_the_command(folder, home, install):
    install(spy=spy())
    model = load(folder())
    with pytest.raises(KVPluginsError, match=rf"kvplugins calibrate {folder()} \(or in Python"):
        models.generate(model, TEXT, "calibrated(bits=3)+offloaded")
    with pytest.raises(KVPluginsError, match="--policy spy"):
        kvplugins.make_cache(model, layers={0: "spy"})
    assert not home.exists()


def test_it_is_found_by_the_weights_in_any_dtype_and_for_no_other_model(home):
    model = models.build("llama")
    calibrate(model)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        assert found(copy.deepcopy(model).to(dtype)) is found(model)
    calibrate(copy.deepcopy(model).half())
    assert len(list(home.iterdir())) == 1
    with pytest.raises(KVPluginsError, match=MISSING):
        found(models.build("llama", seed=1))
    weight = model.model.layers[1].self_attn.k_proj.weight
    weight.data += 0.05 * weight.std() * torch.randn_like(weight)
    with pytest.raises(KVPluginsError, match=MISSING):
        found(model)


def test_adapters_use_the_bases_calibration_until_they_are_merged():
    calibrate(model := models.build("llama"))
    base = found(model)
    tuned = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False, lora_alpha=64)
    )
    assert found(tuned) is base
    calibrate(tuned)
    with pytest.raises(KVPluginsError, match=MISSING):
        found(tuned.merge_and_unload())


@pytest.mark.parametrize("how", ["nf4", "int8", "disk"])
def test_quantized_and_offloaded_weights_are_measured_and_recognized(folder, tmp_path, how):
    plain = load(folder())
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {
        "nf4": {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")},
        "int8": {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True)},
        "disk": {"device_map": places | {"model.layers": "disk"}, "offload_folder": tmp_path / "weights"},
    }
    model = load(folder(), **{"device_map": "cpu"} | options[how])
    calibrate(plain)
    expected = found(model)[0]["values.worth"]
    models.generate(model, models.tokens(200), "calibrated", 2)  # the model may repack its weights for inference
    calibrate(model)
    torch.testing.assert_close(found(plain)[0]["values.worth"].sum(1), expected.sum(1), rtol=0.5, atol=0)
    assert not found(plain)[0]["values.worth"].equal(expected) or how == "disk"


def test_a_model_whose_layers_pass_no_gradient_is_refused(home):
    model = models.build("llama")
    for layer in model.model.layers:
        layer.self_attn.o_proj.register_forward_hook(lambda _, inputs, output: output.detach() + 0 * output)
    with pytest.raises(KVPluginsError, match="No gradient reaches.*calibrate it without"):
        calibrate(model)
    assert not list(home.iterdir())


def test_a_file_in_the_models_folder_is_found_after_the_users_own(folder, tmp_path, home):
    model = load(shutil.copytree(folder(), tmp_path / "model"))
    path = calibrate(model, output=tmp_path / "model")
    assert (path.name, oct(path.stat().st_mode)[-3:]) == ("kvplugins-calibration.safetensors", "644")
    shipped_one = found(load(tmp_path / "model", dtype="bfloat16"))
    calibrate(model, text=models.tokens(64))
    assert found(model) is not shipped_one
    assert found(model, calibration=path) is found(model, calibration=path.parent) is shipped_one
    with pytest.raises(KVPluginsError, match="no calibration file at.*--output elsewhere"):
        found(model, calibration="elsewhere")

    next(home.iterdir()).write_text("damaged")
    with pytest.warns(UserWarning, match="is truncated.*is used instead"):
        assert found(model) is shipped_one

    shutil.rmtree(home)
    calibrate(models.build("llama", seed=1, vocab_size=256), output=path)
    with pytest.raises(KVPluginsError, match="was made for another model: its weights differ"):
        found(model)


def test_a_model_from_the_hub_gets_the_file_of_its_revision(monkeypatch, tmp_path):
    model, asked = models.build("llama"), []
    path = calibrate(model, output=tmp_path)
    monkeypatch.setattr(shipped, "cached_file", lambda *args, revision, **_: asked.append((*args, revision)) or path)
    model.config.name_or_path, model.config._commit_hash = "some/model", "abc"
    assert found(model) is found(model, calibration=path)
    assert asked == [("some/model", path.name, "abc")]


def rewrite(path, **changes):
    with safe_open(path, "pt") as opened:
        metadata, tensors = opened.metadata() | changes, load_file(path)
    save_file(tensors, path, metadata | {"checksum": files.checksum(metadata, tensors)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-90] + b"?" * 90), "checksum does not match"),
        (lambda path: path.write_text("<html>Not found</html>"), "is not a calibration file"),
        (lambda path: rewrite(path, version="2"), "newer format version 2"),
        (lambda path: rewrite(path, calibrations="[1]"), "not a valid calibration file"),
    ],
)
def test_a_damaged_file_is_refused_even_after_it_was_read_and_calibrating_mends_it(damage, message, home):
    path = calibrate(model := models.tiny("llama"))
    sound = found(model)
    damage(path)
    with pytest.raises(KVPluginsError, match=f"{message}.*kvplugins calibrate"):
        found(model)
    calibrate(model)
    assert found(model) is sound and list(home.iterdir()) == [path]


def test_a_failed_write_leaves_the_old_file(monkeypatch, home):
    path = calibrate(model := models.tiny("llama"))
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", lambda descriptor: (_ for _ in ()).throw(OSError("No space left on device")))
    with pytest.raises(KVPluginsError, match="No space left"):
        calibrate(model, text=models.tokens(64))
    assert path.read_bytes() == before and list(home.iterdir()) == [path]


def test_one_file_holds_all_policies_and_each_has_its_version(install, monkeypatch):
    install(spy=(policy := spy()), heir=type("Heir", (policy,), {}))
    model = models.tiny("llama")
    assert calibrate(model) == calibrate(model, "spy")
    assert found(model, "heir") is found(model, "spy") is not found(model)
    monkeypatch.setattr(policy, "calibration_version", 2)
    with pytest.raises(KVPluginsError, match="has version 1 of it.*needs version 2"):
        found(model, "spy")


def test_a_config_gives_a_plan_but_no_cache_unless_a_file_is_named(tmp_path):
    model = models.tiny("llama")
    assert "assumed to treat all layers alike" in str(kvplugins.plan(model.config, "calibrated"))
    with pytest.raises(KVPluginsError, match="Pass the loaded model"):
        kvplugins.make_cache(model.config, "calibrated")
    noise = calibrate(model.config, text=None, output=tmp_path)
    kvplugins.make_cache(model.config, "calibrated", calibration=noise)
    with pytest.raises(KVPluginsError, match="made from a config"):
        found(model, calibration=noise)
    with pytest.raises(KVPluginsError, match="needs no calibration, but was given one"):
        kvplugins.plan(model, "kivi", calibration=noise)


def test_a_released_policy_keeps_an_option_of_its_own_that_is_named_calibration(install):
    @dataclass(frozen=True)
    class Own(Kivi):
        calibration: str = ""

    install(own=Own)
    assert kvplugins.plan(models.tiny("llama"), "own", calibration="mine").layers[0].codec.calibration == "mine"


def test_guidance_uses_the_calibration_that_the_call_named(tmp_path):
    path = calibrate(model := models.tiny("llama"), output=tmp_path)
    output = models.generate(model, TEXT, "calibrated", guidance_scale=2.0, cache_config={"calibration": str(path)})
    assert output.logits.isfinite().all()


# State and sessions


@pytest.mark.parametrize("afterwards", ["deleted", "made anew"])
def test_a_session_opens_whole_without_its_calibration(afterwards, tmp_path):
    path, ids = calibrate(model := models.tiny("llama")), models.tokens(400)
    session = kvplugins.Session(model, "calibrated")
    session.logits(ids[:, :250])
    session.save(tmp_path / "session")
    expected, mark = session.logits(ids), found(model).digest
    del session
    path.unlink() if afterwards == "deleted" else calibrate(model, text=models.tokens(64))
    loaded = kvplugins.Session.load(tmp_path / "session", model)
    assert loaded.logits(ids).equal(expected) and loaded.reused == 250
    loaded.reset()
    assert [x.digest for x in loaded.plan.calibrations.values()] == [mark]


def test_a_state_is_refused_under_another_calibration():
    calibrate(model := models.tiny("llama"))
    model(models.tokens(200), cache=(cache := kvplugins.make_cache(model, "calibrated")))
    calibrate(model, text=models.tokens(64))
    with pytest.raises(KVPluginsError, match="another calibration"):
        kvplugins.make_cache(model, "calibrated").load_state(cache.state())


def test_a_state_is_refused_under_another_rotation():
    path = calibrate(model := models.build("llama").to(torch.bfloat16))  # this rounds its frequencies
    model(models.tokens(200), cache=(cache := kvplugins.make_cache(model, "calibrated")))
    kvplugins.make_cache(model, "calibrated").load_state(cache.state())
    with pytest.raises(KVPluginsError, match="another rotation"):
        kvplugins.make_cache(model.config, "calibrated", calibration=path).load_state(cache.state())


def test_the_command_takes_a_text_and_prints_the_file(folder, tmp_path, capsys, home):
    (tmp_path / "text.txt").write_text("Some [bold]words[/bold] of a user's. " * 9)
    with pytest.raises(SystemExit) as done:
        main(["calibrate", folder(), "--text", str(tmp_path / "text.txt")])
    printed = capsys.readouterr()
    assert done.value.code == 0 and printed.out == f"{next(home.iterdir())}\n"
    assert "Measuring passage 2 of 2" in printed.err
    assert found(load(folder()))[0]["turns"]
