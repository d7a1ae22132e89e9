"""Session files of release 0.1.0 open, and continue to the logits that they had then. See data/README.md."""

from dataclasses import dataclass

import pytest
from safetensors.torch import load_file

import kvplugins
from fixtures import DATA, fixed_model, fixed_tokens
from models import RELEASE, close
from released import attending, keynorm, pages

TOLERANCE = 1e-4
COMPRESSED = ["compressed_sparse_attention", "heavily_compressed_attention"]
MODELS = {
    "llama": ("llama", {"num_hidden_layers": 2}),
    "llama-1": ("llama", {"num_hidden_layers": 1}),
    "llama-3": ("llama", {"num_hidden_layers": 3}),
    "mistral-1": ("mistral", {"num_hidden_layers": 1}),
    "gemma3": ("gemma3_text", {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}),
    "falcon_h1-1": ("falcon_h1", {"num_hidden_layers": 1}),
    "mamba2-1": ("mamba2", {"num_hidden_layers": 1}),
    "deepseek_v32-1": ("deepseek_v32", {"num_hidden_layers": 1}),
    "deepseek_v4": ("deepseek_v4", {}),
    "deepseek_v4-2": ("deepseek_v4", {"num_hidden_layers": 2, "layer_types": COMPRESSED}),
    "rwkv": ("rwkv", {"num_hidden_layers": 2}),
}


@dataclass(frozen=True)
class Saved:
    """A file that holds `length` tokens. A prompt that differs from column `branch_at` on reuses `kept` of them."""

    model: str
    branch_at: int
    kept: int
    length: int = 28
    padding: tuple[int, ...] = (0,)

    def calls(self):
        """A longer prompt, three decode steps, a roll-back and one more step, each as `(ids, mask), reused`."""
        end = self.length + 3
        yield fixed_tokens(end, self.padding), self.length
        for length in range(end, end + 3):
            yield fixed_tokens(length + 1, self.padding), length
        yield fixed_tokens(self.branch_at + 2, self.padding, self.branch_at), self.kept
        yield fixed_tokens(self.branch_at + 3, self.padding, self.branch_at), self.branch_at + 2


# Under kivi and nf4 these calls seal no new block, so no code depends on how this machine rounds. Where `kept` equals
# `branch_at`, the cache is cropped, into a sealed block if it has any. Elsewhere it goes back to a checkpoint.
FILES = {
    "kivi2": Saved("llama", branch_at=13, kept=13),
    "kivi4": Saved("llama", branch_at=13, kept=13),
    "kivi8": Saved("llama", branch_at=13, kept=13),
    "kivi-uneven": Saved("llama", branch_at=13, kept=13),
    "kivi-padded": Saved("llama", branch_at=13, kept=13, padding=(0, 7)),
    "nf4": Saved("llama", branch_at=41, kept=41, length=70),
    "padded": Saved("llama", branch_at=13, kept=13, padding=(0, 7)),
    "sinks": Saved("llama", branch_at=21, kept=20, padding=(0, 7)),
    "sinks-kivi": Saved("llama", branch_at=21, kept=20, padding=(0, 7)),
    "score": Saved("llama", branch_at=21, kept=20, padding=(0, 7)),
    "score-kivi": Saved("llama", branch_at=21, kept=20, padding=(0, 7)),
    "window": Saved("gemma3", branch_at=14, kept=12),
    "static-window": Saved("gemma3", branch_at=14, kept=12),
    "hybrid": Saved("falcon_h1-1", branch_at=14, kept=12),
    "hybrid-kivi": Saved("falcon_h1-1", branch_at=14, kept=12),
    "indexed": Saved("deepseek_v32-1", branch_at=13, kept=13, padding=(0, 7)),
    "compressed": Saved("deepseek_v4-2", branch_at=15, kept=13, length=27),
    "rwkv-padded": Saved("rwkv", branch_at=14, kept=12, padding=(0, 7)),
    "offloaded": Saved("llama", branch_at=13, kept=13),
    "offloaded-kivi": Saved("llama", branch_at=13, kept=13),
    "overrides": Saved("llama-3", branch_at=13, kept=13),
    "whole-part": Saved("llama", branch_at=13, kept=13),
    "own-attend": Saved("llama", branch_at=13, kept=13, padding=(0, 7)),
    "static": Saved("llama-1", branch_at=9, kept=9, length=16),
    "state": Saved("mamba2-1", branch_at=15, kept=15, length=16),
    "index": Saved("deepseek_v4", branch_at=15, kept=15, length=16),
    "carried": Saved("rwkv", branch_at=15, kept=15, length=16),
}


def model_for(key):
    name, changes = MODELS[key]
    return fixed_model(name, **changes)


def load(name, model):
    return kvplugins.Session.load(DATA / "sessions" / f"v1-{name}.safetensors", model)


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize("name", FILES)
def test_a_released_file_continues_as_it_did_in_the_release(name, kernels, install, monkeypatch):
    if name == "nf4":
        pytest.importorskip("bitsandbytes")
    if name == "indexed" and RELEASE < (5, 26):
        pytest.skip("indexers cache other tensors before transformers 5.26, so the file is refused")
    monkeypatch.setenv("KVPLUGINS_KERNELS", kernels)
    for plugin in (attending, keynorm, pages):
        install(plugin)
    if name == "score-kivi":  # the release evicted any block that had padding, with its real tokens; see below
        monkeypatch.setattr("kvplugins._storage.keepers.block_means", lambda scores: scores.mean(3))
    attending.CALLS.clear()
    session = load(name, model_for(FILES[name].model))
    released = load_file(DATA / "sessions" / f"v1-{name}.logits.safetensors")["logits"]

    for (tokens, reused), logits in zip(FILES[name].calls(), released, strict=True):
        close(session.logits(*tokens), logits, TOLERANCE)
        assert session.reused == reused
    assert bool(attending.CALLS) == (name == "own-attend")
    assert (session.disk_nbytes > 0) == name.startswith("offloaded")


def test_the_corrected_eviction_of_blocks_changes_only_a_padded_row(install):
    install(keynorm)
    session = load("score-kivi", model_for("llama"))
    released = load_file(DATA / "sessions" / "v1-score-kivi.logits.safetensors")["logits"]
    for (tokens, _), logits in zip(FILES["score-kivi"].calls(), released, strict=True):
        close(session.logits(*tokens)[0], logits[0], TOLERANCE)


@pytest.mark.parametrize(
    ("name", "model", "tolerance"),
    [("packed", "mistral-1", 0.03)]
    + [(name, FILES[name].model, 1e-4) for name in ("static", "state", "index", "carried")],
)
def test_files_of_every_released_format_open(name, model, tolerance):
    model = model_for(model)
    session = load(name, model)
    for length, reused in ((20, 16), (16, 15)):
        ids, _ = fixed_tokens(length)
        close(session.logits(ids), model(ids, use_cache=False).logits[:, -1], tolerance)
        assert session.reused == reused
