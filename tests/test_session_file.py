import json
import random

import kvplugins_keynorm
import kvplugins_pages
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kvplugins
from kvplugins._format import files as file
from models import SMALL_KIVI, build, close, left_padded, tiny, tokens


@pytest.fixture
def saved(tmp_path):
    session = kvplugins.Session(tiny("falcon_h1"), SMALL_KIVI)
    session.logits(*left_padded([20, 14]))
    session.save(tmp_path / "session")
    return tmp_path / "session"


def load(path, name="falcon_h1"):
    return kvplugins.Session.load(path, tiny(name))


def rewrite(path, tensors=None, **metadata):
    """Change a file, and give it a checksum that fits."""
    with safe_open(path, "pt") as opened:
        metadata = opened.metadata() | metadata
    tensors = {name: x.clone() for name, x in (tensors or load_file(path)).items()}
    save_file(tensors, path, metadata | {"checksum": file.checksum(metadata, tensors)})


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        (name, "auto")
        for name in ("llama", "deepseek_v4", "jamba", "dory", "inkling2_loop_text", "rwkv", "xlstm", "minimax")
    ]
    + [
        ("gemma3_text", spec)
        for spec in (SMALL_KIVI, "static(max_length=64)", f"{SMALL_KIVI}+sliding(window=9, sinks=2)+offloaded")
    ]
    + [("llama", spec) for spec in ("pages", f"keynorm(budget=9)+{SMALL_KIVI}", "nf4(residual=1)")],
)
def test_a_loaded_session_continues_bit_for_bit(name, spec, tmp_path, install):
    install(kvplugins_keynorm), install(kvplugins_pages)
    length = 80 if "nf4" in spec else 26
    session, (ids, mask) = kvplugins.Session(build(name), spec), left_padded([length, length - 5])
    for end in (12, length - 6):
        session.logits(ids[:, :end], mask[:, :end])
    session.save(tmp_path / "session")
    loaded = kvplugins.Session.load(tmp_path / "session", build(name))
    for end in (length, length - 6, 13):
        assert loaded.logits(ids[:, :end], mask[:, :end]).equal(session.logits(ids[:, :end], mask[:, :end]))
        assert loaded.reused == session.reused > 0


def test_options_overrides_and_an_empty_session_survive(tmp_path):
    kvplugins.Session(tiny("llama"), "kivi", bits=2, layers={0: "auto"}).save(tmp_path / "empty")
    loaded = load(tmp_path / "empty", "llama")
    assert loaded.plan == kvplugins.plan(tiny("llama"), "kivi(bits=2)", layers={"0": "auto"})
    close(loaded.logits(tokens(5)), tiny("llama")(tokens(5)).logits[:, -1])


def test_packed_codes_stay_packed(tmp_path):
    sizes = []
    for spec in ("auto", "kivi(bits=2, residual=0)"):
        session = kvplugins.Session(tiny("llama"), spec)
        session.logits(tokens(256))
        session.save(tmp_path / "session")
        sizes.append((tmp_path / "session").stat().st_size)
    assert sizes[1] < sizes[0] / 5


def test_a_failed_write_leaves_the_old_file_and_nothing_else(saved, monkeypatch):
    before, session = saved.read_bytes(), load(saved)

    def fails_halfway(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(file, "save_file", fails_halfway)
    for path in (saved, saved.parent, saved.parent / "missing" / "session"):
        with pytest.raises(kvplugins.KVPluginsError, match="Cannot save"):
            session.save(path)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "is truncated"),
        (lambda path: path.write_bytes(b""), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x55"), "checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"residual=2", b"residual=3")), "checksum"),
        (lambda path: path.write_text("some notes, not a session"), "not a session file"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "not a kvplugins session"),
        (lambda path: path.unlink(), "no session file"),
        (lambda path: rewrite(path, version="3"), "newer format version 3"),
        (lambda path: rewrite(path, model="[]"), "not a valid session file"),
        (lambda path: rewrite(path, layers='{"0": 3}'), "cannot be used here"),
        (lambda path: rewrite(path, spec="gone"), "Unknown cache policy 'gone'"),
        (lambda path: rewrite(path, spec="kivi(bits=4, group_size=2)"), "does not fit"),
    ],
)
def test_a_bad_file_gets_an_error_that_says_which(saved, spoil, message):
    spoil(saved)
    with pytest.raises(kvplugins.KVPluginsError, match=message):
        load(saved)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: build("llama"), "model_type"),
        (lambda: build("falcon_h1", rms_norm_eps=0.1), "rms_norm_eps"),
        (lambda: build("falcon_h1", seed=1), "weights"),
        (lambda: build("falcon_h1").bfloat16(), "dtype"),
    ],
)
def test_another_model_is_refused(saved, model, message):
    with pytest.raises(kvplugins.KVPluginsError, match=f"another model.*{message}"):
        kvplugins.Session.load(saved, model())


def test_another_release_may_rename_weights_but_not_move_them(saved):
    with safe_open(saved, "pt") as opened:
        model = json.loads(opened.metadata()["model"])
    weights = {f"old.{name.replace('self_attn', 'attention')}": x for name, x in model["weights"].items()}
    for buffer in model["derived"].values():  # as another machine might round them
        buffer["numbers"] = [str(float(number) * (1 + 1e-7)) for number in buffer["numbers"]]
    model |= {"weights": weights, "transformers": "5.0.0", "buffers": {"old.mask": "0"}}
    rewrite(saved, model=json.dumps(model))
    load(saved)

    first, second = (f"old.model.layers.{layer}.attention.k_proj.weight" for layer in (0, 1))
    weights[first], weights[second] = weights[second], weights[first]
    rewrite(saved, model=json.dumps(model))
    with pytest.raises(kvplugins.KVPluginsError, match="another model"):
        load(saved)


def test_fuzzed_bytes_are_refused(saved):
    data, rng = saved.read_bytes(), random.Random(0)
    header = 8 + len(data[8 : 8 + int.from_bytes(data[:8], "little")].rstrip())
    for trial in range(150):
        place = rng.randrange(header if trial % 3 else len(data))
        changed = data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]
        saved.unlink()
        saved.write_bytes(data[:place] if trial % 10 == 0 else changed)
        with pytest.raises(kvplugins.KVPluginsError):
            load(saved)


def test_fuzzed_tensors_with_a_valid_checksum_never_reach_a_kernel(saved, kernel_calls):
    original, rng = {name: x.clone() for name, x in load_file(saved).items()}, random.Random(0)
    names = [name for name in original if ".kv." in name and "evicted_at" not in name] + ["tokens"]
    for _ in range(120):
        tensors, name = dict(original), rng.choice(names)
        x = tensors[name]
        if x.ndim:
            axis = rng.randrange(x.ndim)
            tensors[name] = rng.choice([torch.cat([x, x, x, x], axis), x.unsqueeze(0), x.sum(axis).double()])
        else:
            tensors[name] = x + rng.choice([-1, 1, 2**40, -(2**40)])
        rewrite(saved, tensors)
        with pytest.raises(kvplugins.KVPluginsError, match="Cannot restore"):
            load(saved)
    assert not kernel_calls
