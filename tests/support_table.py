"""Runs the policies on every tiny architecture. As a script, it rewrites the table in docs/supported-models.md."""

from pathlib import Path
from unittest import mock

import torch
import transformers

import kvplugins
from kvplugins_policies.kernels import cpu
from models import CONFIGS, SMALL_KIVI, build, close, generate, tokens

PAGE = Path(__file__).parents[1] / "docs" / "supported-models.md"
HEADER = "| Model type | Layers | `auto` | `kivi` | Fused | `static` | Forced window |\n|---|---|---|---|---|---|---|\n"


def row(name):
    """The table's row for an architecture. It raises if a policy neither works nor refuses."""
    model, ids = build(name), tokens(13, rows=2)
    stock = generate(model, ids, new=6, use_cache=True)

    def replay(step_ids, scores):
        """Force the stock tokens, so that a lossy policy's logits stay comparable."""
        forced = stock.sequences[:, step_ids.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter(1, forced, 0.0)

    def run(spec):
        try:
            kvplugins.plan(model, spec)
        except kvplugins.KVPluginsError:
            return None
        return generate(model, ids, spec, new=6, logits_processor=[replay])

    auto, static, window = run("auto"), run("static"), run("sliding(window=5, sinks=1)")
    with mock.patch.object(cpu, "attend", wraps=cpu.attend) as kernel:
        kivi = run(SMALL_KIVI.replace("(", "(exact_first=0, "))
    for exact in filter(None, (auto, static)):
        close(exact.logits, stock.logits)
    assert window is None or window.logits.isfinite().all()

    takes_cache = kvplugins.plan(model).architecture.takes_cache
    layers = getattr(stock.cache, "self_attention_cache", stock.cache).layers if takes_cache else []
    stock_keys = [getattr(layer, "keys", None) for layer in layers]
    assert (kivi is not None) == any(keys is not None for keys in stock_keys)
    if kivi:
        state = getattr(kivi.cache, "self_attention_cache", kivi.cache).state()
        for index, keys in enumerate(stock_keys):
            assert keys is None or state[f"{index}.kv.keys.blocks.codes"].numel()
        assert (kivi.logits - stock.logits).abs().median() < 0.1 * stock.logits.std()
        assert not kivi.logits.equal(auto.logits)
    forces = window is not None and "forced" in str(kvplugins.plan(model, "sliding(window=5)"))
    kinds = dict.fromkeys(layer.layer.kind.removesuffix("_attention") for layer in kvplugins.plan(model).layers)
    cells = ["yes" if works else "no" for works in (auto, kivi, kernel.called, static, forces)]
    return f"| {name} | {', '.join(kinds) or 'takes no cache'} | {' | '.join(cells)} |\n"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with torch.no_grad():
        rows = "".join(map(row, CONFIGS))
    PAGE.write_text(PAGE.read_text().split(HEADER)[0] + HEADER + rows)
