"""Our cache and a `DynamicCache` go through the same random uses of their public surface, and must agree."""

import copy
import pickle

import pytest
import torch
import transformers
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import kvplugins
from models import build, close, tokens

FINE_KIVI = "kivi(bits=8, group_size=2, residual=3, exact_first=1)"
sizes = st.integers(1, 4) | st.sampled_from([9, 70, 130])


class Twins(RuleBasedStateMachine):
    def __init__(self, model, spec, tolerance):
        super().__init__()
        self.model, self.spec, self.tolerance, self.calls = model, spec, tolerance, 0
        self.handed_out, self.left_behind = [], []
        self.start()

    def start(self):
        self.ours, self.stock = (
            kvplugins.make_cache(self.model, self.spec),
            transformers.DynamicCache(config=self.model.config),
        )
        self.mask = torch.ones(2, 0, dtype=torch.long)

    @property
    def length(self):
        return self.mask.shape[1]

    def attention_layers(self, index):
        """The same layer of both caches."""
        indices = [at for at, layer in enumerate(self.ours.layers) if layer.kv]
        return [cache.layers[indices[index % len(indices)]] for cache in (self.ours, self.stock)]

    def keeps_everything(self):
        return all(layer.parts.keys() == {"kv"} and not layer.is_sliding for layer in self.ours.layers)

    def feed(self, cache, mask, count):
        ids, positions = tokens(count, len(mask), self.calls), (mask.cumsum(1) - 1).clamp_min(0)[:, -count:]
        return self.model(ids, attention_mask=mask, position_ids=positions, cache=cache).logits

    def assert_close(self, found, expected):
        assert found.shape == expected.shape and (found - expected).norm() <= self.tolerance * expected.norm()

    @precondition(lambda self: self.length < 400)
    @rule(
        count=sizes,
        padding=st.integers(0, 3),
        mode=st.sampled_from([torch.no_grad, torch.inference_mode, torch.enable_grad]),
    )
    def forward(self, count, padding, mode):
        new = torch.ones(len(self.mask), count, dtype=torch.long)
        if not self.length:
            new[0, : min(padding, count - 1)] = 0
        self.mask, self.calls = torch.cat([self.mask, new], 1), self.calls + 1
        with mode():
            found = self.feed(self.ours, self.mask, count)
        self.assert_close(found[new.bool()], self.feed(self.stock, self.mask, count)[new.bool()])

    @precondition(lambda self: self.length)
    @rule(index=st.integers(0, 3))
    def read(self, index):
        ours, stock = self.attention_layers(index)
        is_real = self.mask[:, None, self.length - stock.keys.shape[2] :, None]
        self.assert_close(ours.keys * is_real, stock.keys * is_real)
        self.assert_close(ours.values * is_real, stock.values * is_real)

    @precondition(lambda self: 0 < self.length < 400)
    @rule(index=st.integers(0, 3))
    def hold_on_to_a_tensor(self, index):
        keys = self.attention_layers(index)[0].keys
        self.handed_out.append((keys, keys.clone()))
        self.forward(1, 0, torch.no_grad)

    @precondition(lambda self: self.handed_out)
    @rule()
    def scribble_on_it(self):
        self.handed_out.pop()[0].fill_(torch.nan)

    @precondition(lambda self: self.length)
    @rule(index=st.integers(0, 3), back=st.integers(1, 12), in_place=st.booleans())
    def edit(self, index, back, in_place):
        real = min(back, int(self.mask.sum(1).min()))
        for layer in self.attention_layers(index):
            values = layer.values if in_place else layer.values.clone()
            values[:, :, -real:] *= -0.5
            if not in_place:
                layer.values = values

    @precondition(lambda self: self.length > 6 and self.keeps_everything())
    @rule(stride=st.integers(1, 3), dropped=st.integers(0, 2))
    def prune_by_assignment(self, stride, dropped):
        kept = torch.tensor([0, 1, 2, 3, *range(4, self.length - dropped, stride)])
        for layer in (*self.ours.layers, *self.stock.layers):
            layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        self.mask = self.mask[:, kept]

    @precondition(lambda self: self.length > 4)
    @rule(count=sizes)
    def crop(self, count):
        count = min(count, self.length - 4)
        if self.keeps_everything():
            self.ours.crop(-count), self.stock.crop(-count)
            self.mask = self.mask[:, :-count]
        elif not self.ours.can_crop(count):
            with pytest.raises(kvplugins.KVPluginsError):
                self.ours.crop(-count)

    @precondition(lambda self: self.length)
    @rule(rows=st.lists(st.integers(0, 2), min_size=1, max_size=3))
    def reorder(self, rows):
        rows = torch.tensor(rows) % len(self.mask)
        self.ours.reorder_cache(rows), self.stock.reorder_cache(rows)
        self.mask = self.mask[rows]

    @rule(how=st.sampled_from(["deepcopy", "pickle", "state"]), swap=st.booleans())
    def copy(self, how, swap):
        if how == "state":
            twin = kvplugins.make_cache(self.model, self.spec)
            twin.load_state(self.ours.state())
        else:
            twin = copy.deepcopy(self.ours) if how == "deepcopy" else pickle.loads(pickle.dumps(self.ours))
        self.ours, twin = (twin, self.ours) if swap else (self.ours, twin)
        self.left_behind = [*self.left_behind[-1:], (twin, copy.deepcopy(self.stock), self.mask)]

    @precondition(lambda self: self.left_behind)
    @rule()
    def go_back_to_a_copy(self):
        current = self.ours, self.stock, self.mask
        self.ours, self.stock, self.mask = self.left_behind.pop()
        self.left_behind.insert(0, current)

    @rule()
    def move(self):
        self.ours = self.ours.to("cpu")

    @precondition(lambda self: self.length and all(layer.parts.keys() == {"kv"} for layer in self.ours.layers))
    @rule()
    def convert(self):
        ours, stock = transformers.DynamicCache(self.ours), transformers.DynamicCache(self.stock)
        assert [(type(layer), layer.keys.shape) for layer in ours.layers] == [
            (type(layer), layer.keys.shape) for layer in stock.layers
        ]
        ours.layers[0].keys.zero_()

    @rule(count=st.integers(1, 4), layer=st.integers(0, 1))
    def fail(self, count, layer):
        mask = torch.nn.functional.pad(self.mask, (0, count), value=1)
        with self.model.model.layers[layer].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            self.feed(self.ours, mask, count)
        try:
            self.ours.state()
        except kvplugins.KVPluginsError:
            self.ours.reset()
            self.stock, self.mask = transformers.DynamicCache(config=self.model.config), self.mask[:, :0]

    @invariant()
    def lengths_agree_and_what_was_handed_out_stays(self):
        assert self.ours.get_seq_length() == self.stock.get_seq_length() == self.length
        for tensor, original in self.handed_out:
            close(tensor.clone(), original, 0)


@pytest.mark.thorough_if(when=lambda name, spec: name != "gemma3_text" and spec != "auto")
@pytest.mark.filterwarnings("ignore:Kivi has sealed")
@pytest.mark.parametrize("spec", ["auto", "offloaded", "static(max_length=540)", FINE_KIVI])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "falcon_h1"])
def test_random_uses_agree_with_a_dynamic_cache(name, spec):
    changes = {"layer_types": ["sliding_attention", "full_attention"]} if name == "gemma3_text" else {}
    model, tolerance = build(name, num_hidden_layers=2, **changes), 0.06 if "kivi" in spec else 2e-4
    limits = settings(
        max_examples=12,
        stateful_step_count=30,
        database=None,
        phases=[Phase.generate],
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(lambda: Twins(model, spec, tolerance)), settings=limits)
