"""Runs the policies on every tiny architecture. As a script, it rewrites the table in docs/supported-models.md."""

import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.cache_utils import DynamicLayer

import kvplugins
from kvplugins_policies.kernels import cpu
from models import CONFIGS, SMALL_KIVI, build, close, generate, tokens

PAGE = Path(__file__).parents[1] / "docs" / "supported-models.md"
COLUMNS = ["Model type", "Layers", "`auto`", "`kivi`", "Fused", "`static`", "Forced window", "Uneven", "Scores"]
HEADER = f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|\n"
WINDOW, SINKS = 3, 1


def own_tokens(cache):
    return getattr(cache, "self_attention_cache", cache)


def median_error(found, expected):
    """Of the vectors along the last axis, relative. Rounding may give a token another expert, so not the largest."""
    assert found.shape == expected.shape
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-12)).median()


@contextmanager
def stock_window(model):
    """In decode steps, the stock cache's full-attention layers show only their sinks and their latest tokens."""
    update, get_mask_sizes, caches = DynamicLayer.update, DynamicLayer.get_mask_sizes, []

    def hides_tokens(layer):
        is_main = any(layer is other for other in own_tokens(caches[-1]).layers)  # BLT has further caches inside
        return is_main and layer.get_seq_length() >= SINKS + WINDOW

    def windowed_update(layer, *args, **kwargs):
        hides, held = hides_tokens(layer), update(layer, *args, **kwargs)
        return tuple(torch.cat([x[:, :, :SINKS], x[:, :, -WINDOW:]], 2) for x in held) if hides else held

    def windowed_mask_sizes(layer, query_length):
        length, offset = get_mask_sizes(layer, query_length)
        return (SINKS + WINDOW, length - SINKS - WINDOW) if hides_tokens(layer) else (length, offset)

    with (
        model.register_forward_pre_hook(lambda _, args, kwargs: caches.append(kwargs["cache"]), with_kwargs=True),
        mock.patch.multiple(DynamicLayer, update=windowed_update, get_mask_sizes=windowed_mask_sizes),
    ):
        yield


def masked_window(model):
    """The same by the model's own mask, so that the sinks keep their true positions in its bias."""
    source = sys.modules[type(model).__module__]
    create = source.create_causal_mask

    def windowed(*args, **kwargs):
        mask = create(*args, **kwargs)
        if mask.shape[2] == 1:
            mask[..., SINKS:-WINDOW] = -torch.inf
        return mask

    return mock.patch.object(source, "create_causal_mask", windowed)


def check_kivi(kivi, stock):
    """Every layer is quantized, and its keys and values, like the logits, are stock's within what 8 bits lose."""
    cache = own_tokens(kivi.cache)
    state = cache.state()
    for index, (ours, theirs) in enumerate(zip(cache.layers, own_tokens(stock.cache).layers, strict=True)):
        if getattr(theirs, "keys", None) is not None:
            assert state[f"{index}.kv.keys.blocks.codes"].numel()
            assert theirs.keys.any(), "keys of zero would hide any error"
            assert median_error(ours.keys, theirs.keys) < 0.02, f"the keys of layer {index}"
            assert median_error(ours.values, theirs.values) < 0.02, f"the values of layer {index}"
    picks_tokens = any("index" in layer.parts for layer in cache.layers)  # rounding may make it pick others
    assert median_error(kivi.logits[:, 1:], stock.logits[:, 1:]) < (0.15 if picks_tokens else 0.03), "the logits"


def check_plan(plan, kernel):
    """The layers that reached the kernel are those for which the plan names no obstacle."""
    with_keys = [layer for layer in plan.layers if layer.retention is not None]
    promised = {layer.layer.index for layer in with_keys if "no fused kernel" not in " ".join(layer.notes)}
    assert {call.args[0].keys.site.layer.index for call in kernel.call_args_list} == promised


def allows_uneven_layers(model):
    layers = kvplugins.plan(model).layers
    full = [item.layer.index for item in layers if item.retention == kvplugins.Window() and item.layer.can_evict]
    full = [index for index in full if not layers[index].layer.cross_attention]
    try:
        kvplugins.plan(model, layers={full[0]: f"sliding(window={WINDOW})"})
    except kvplugins.KVPluginsError:
        return False
    return len(full) > 1 or (layers[full[0]].layer.fusable and layers[full[0]].layer.host_attends)


def whole_masks(plans):
    return {plan.layer.index: kvplugins.Window() for plan in plans if plan.retention and not plan.layer.window}


def row(name):
    """The table's row for an architecture. It raises if a policy neither works nor refuses."""
    model, ids = build(name), tokens(13, rows=2)
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith("qk_norm.temp"):  # ZAYA multiplies its keys by this, and starts it at zero
            weight.data.fill_(1)
    stock = generate(model, ids, new=6, use_cache=True)

    def replay(step_ids, scores):
        """Force the stock tokens, so that a lossy policy's logits stay comparable."""
        forced = stock.sequences[:, step_ids.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter(1, forced, 0.0)

    def run(spec, new=6):
        try:
            kvplugins.plan(model, spec)
        except kvplugins.KVPluginsError:
            return None
        return generate(model, ids, spec, new, logits_processor=[replay])

    auto, static = run("auto"), run("static")
    with mock.patch.object(cpu, "attend", wraps=cpu.attend) as kernel:
        kivi = run(SMALL_KIVI.replace("(", "(exact_first=0, "))
    for exact in filter(None, (auto, static)):
        close(exact.logits, stock.logits)

    takes_cache = kvplugins.plan(model).architecture.takes_cache
    layers = own_tokens(stock.cache).layers if takes_cache else []
    assert (kivi is not None) == any(getattr(layer, "keys", None) is not None for layer in layers)
    if kivi:
        check_kivi(kivi, stock)
        assert not kivi.logits.equal(auto.logits)
        check_plan(own_tokens(kivi.cache).plan, kernel)

    steps = 6 if model.config.is_encoder_decoder else 3  # a decoder that starts from one token must fill the window
    window = run(f"sliding(window={WINDOW}, sinks={SINKS})", steps)
    forces = window is not None and "forced" in str(kvplugins.plan(model, f"sliding(window={WINDOW})"))
    if forces:
        has_bias = any(item.layer.position_bias for item in own_tokens(window.cache).plan.layers)
        with masked_window(model) if has_bias else stock_window(model):
            close(window.logits, generate(model, ids, None, steps, use_cache=True, logits_processor=[replay]).logits)
        assert not window.logits.allclose(stock.logits[:, :steps], atol=1e-3)
    elif window:
        close(window.logits, stock.logits[:, :steps])

    is_uneven = forces and allows_uneven_layers(model)
    if is_uneven:  # the model's mask covers the whole sequence, as it would beside a layer that keeps everything
        with mock.patch("kvplugins.hf.cache.wider_masks", whole_masks):
            close(run(f"sliding(window={WINDOW}, sinks={SINKS})", steps).logits, window.logits)

    # With room for nothing but its window and its sinks, a score is a forced window that must have seen the queries.
    with mock.patch.object(kvplugins.installed_policies()["snapkv"], "sinks", SINKS):
        scored = run(f"snapkv(budget={WINDOW - 1 + SINKS}, window={WINDOW - 1}, every=1, per_head='adaptive')", steps)
    if scored:
        close(scored.logits, window.logits)

    kinds = dict.fromkeys(layer.layer.kind.removesuffix("_attention") for layer in kvplugins.plan(model).layers)
    cells = ["yes" if works else "no" for works in (auto, kivi, kernel.called, static, forces, is_uneven, scored)]
    return f"| {name} | {', '.join(kinds) or 'takes no cache'} | {' | '.join(cells)} |\n"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with torch.no_grad():
        rows = "".join(map(row, CONFIGS))
    PAGE.write_text(PAGE.read_text().split(HEADER)[0] + HEADER + rows)
