"""A calibration file of version 1, and a session of `calibrated`, keep their meaning. They are never written anew."""

from safetensors.torch import load_file

import kvplugins
import models
from fixtures import DATA, fixed_model, fixed_tokens
from kvplugins.hf.forward import feed

FOLDER = DATA / "calibrated"
SPEC = "calibrated(bits=2.5, residual=2)"
IDS, MASK = fixed_tokens(141, padding=(0, 5))


def model():
    return fixed_model("llama", num_hidden_layers=2)


def test_the_session_continues_as_it_did():
    session = kvplugins.Session.load(FOLDER / "session.safetensors", model())
    models.close(session.logits(IDS, MASK), load_file(FOLDER / "logits.safetensors")["logits"], 1e-3)
    assert session.reused == 140


def test_the_calibration_is_recognized_and_gives_blocks_of_the_same_sizes():
    cache = kvplugins.make_cache(ours := model(), SPEC, calibration=FOLDER)
    feed(ours, cache, IDS[:, :140], MASK[:, :140], 140)
    saved = load_file(FOLDER / "session.safetensors")
    blocks = {f"cache/{name}": x.shape for name, x in cache.state().items() if ".blocks." in name}
    assert blocks == {name: x.shape for name, x in saved.items() if ".blocks." in name}
