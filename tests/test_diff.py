"""Planted faults, and where diff finds them."""

from dataclasses import astuple

import kvplugins_keynorm
import pytest
import torch
from kvplugins_pages import PagedKV
from transformers.models.llama import modeling_llama

import kvplugins
from kvplugins_policies.indexed import IndexStreams
from kvplugins_policies.kernels import cpu
from kvplugins_policies.linear import LinearState
from models import KINDS, SMALL_KIVI, build, left_padded, tiny, tokens
from parts import policy_for


def place(report):
    """Step, layer, part, row and position."""
    return astuple(report.divergence)[:5]


@pytest.mark.parametrize("mode", ["policy", "batch", "steps"])
@pytest.mark.parametrize("kind", ["full", "sliding", "shared", "compressed", "hybrid"])
def test_no_false_alarm(kind, mode):
    ids, mask = left_padded([12, 12 if mode == "steps" else 5])
    report = kvplugins.diff(tiny(KINDS[kind]), ids, "full", mode=mode, attention_mask=mask, steps=3)
    assert report.divergence is None and report.expected is None
    assert {"keys", "values"} <= report.errors[0].keys()


@pytest.mark.parametrize("policy", ["auto", "kivi(bits=2)", "sliding(window=4, sinks=2)"])
def test_a_slightly_wrong_key_rotation_for_one_row_of_a_padded_batch(monkeypatch, policy):
    rotate, lengths = modeling_llama.apply_rotary_pos_emb, [3 + row % 9 for row in range(32)]

    def slightly_wrong(queries, keys, cos, sin):
        queries, keys = rotate(queries, keys, cos, sin)
        if keys.shape[0] == 32 and keys.shape[2] == 1:
            keys[20] += 0.002 * modeling_llama.rotate_half(keys[20])
        return queries, keys

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", slightly_wrong)
    ids, mask = left_padded(lengths)
    report = kvplugins.diff(tiny("llama"), ids, policy, mode="batch", attention_mask=mask)
    assert place(report) == (1, 0, "keys", 20, lengths[20])
    assert policy == "auto" or "not expected" in report.expected
    assert report.errors[0]["keys"] == pytest.approx(0.002, rel=0.3) and report.errors[0]["values"] < 1e-5
    assert "decode step 1, layer 0, keys, row 20, position 5" in str(report)


class SpoilsAnOldValue(PagedKV):
    def update(self, keys, values):
        if self.seen == 12:
            self.pages[0][1][1, :, 4] *= 1.01
        return super().update(keys, values)


class WrongOnSingleTokens(PagedKV):
    def update(self, keys, values):
        return super().update(keys * (1.01 if keys.shape[2] == 1 and self.seen == 6 else 1), values)


class LeakyState(LinearState):
    def update_recurrent(self, states, slot):
        return super().update_recurrent([states[-1] * (0.99 if self.seen == 11 else 1)], slot)


class ShiftedStream(IndexStreams):
    def update(self, update):
        stream = super().update(update)
        stream[:, 2] *= 1.01
        return stream


@pytest.mark.parametrize(
    ("name", "part", "mode", "expected"),
    [
        ("llama", SpoilsAnOldValue, "policy", (3, 0, "values", 1, 4)),
        ("llama", WrongOnSingleTokens, "steps", (0, 0, "keys", 0, 6)),
        ("mamba2", LeakyState, "policy", (1, 0, "state recurrent.0", 0, 10)),
        ("deepseek_v32", ShiftedStream, "policy", (0, 0, "index indexer", 0, 2)),
    ],
)
def test_a_fault_in_each_part(install, name, part, mode, expected):
    install(faulty=policy_for(part))
    assert place(kvplugins.diff(tiny(name), tokens(10, rows=2), "faulty", mode=mode)) == expected


def test_a_lossy_policy_is_said_to_be_expected_to_differ():
    within = kvplugins.diff(tiny("llama"), tokens(20), SMALL_KIVI, steps=2, tolerance=0.2)
    beyond = kvplugins.diff(tiny("llama"), tokens(20), SMALL_KIVI, tolerance=1e-5)
    assert within.divergence is None and place(beyond) == (1, 0, "keys", 0, 4)
    assert "expected to differ" in str(within) and "expected to differ" in str(beyond)


def test_a_loss_excuses_only_what_it_can_reach(monkeypatch):
    rotate = modeling_llama.apply_rotary_pos_emb

    def wrong_in_a_batch(queries, keys, cos, sin):
        queries, keys = rotate(queries, keys, cos, sin)
        return queries, keys * (1.002 if keys.shape[0] == 2 and keys.shape[2] == 1 else 1)

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", wrong_in_a_batch)
    ids, mask = left_padded([20, 15])  # their older tokens are quantized
    report = kvplugins.diff(tiny("llama"), ids, SMALL_KIVI, mode="batch", attention_mask=mask)
    assert place(report) == (1, 0, "keys", 0, 20) and "not expected" in report.expected


def test_eviction_excuses_no_difference_between_a_batch_and_its_rows():
    model, (ids, mask) = build("llama"), left_padded([12, 9])
    options = {"policy": "sliding(window=4)", "mode": "batch", "attention_mask": mask, "steps": 1}
    report = kvplugins.diff(model, ids, **options)
    assert report.divergence is None and report.expected is None

    def wrong_in_a_batched_step(module, inputs, keys):
        return keys * 1.01 if keys.shape[:2] == (2, 1) else keys

    model.model.layers[1].self_attn.k_proj.register_forward_hook(wrong_in_a_batched_step)
    report = kvplugins.diff(model, ids, **options)
    assert place(report) == (1, 1, "keys", 0, 12)  # layer 0 has evicted tokens by then
    assert "in a batch as alone: this difference is not expected" in report.expected


@pytest.mark.parametrize("policy", ["sliding(window=6, sinks=2)", "keynorm(budget=7)"])
def test_kept_tokens_are_compared_at_their_own_positions(install, policy):
    install(kvplugins_keynorm)
    ids, mask = left_padded([20, 14, 5])
    report = kvplugins.diff(tiny("llama"), ids, policy, attention_mask=mask)
    assert place(report) == (1, 1, "keys", 0, 20)  # the first that is computed from an attention that missed tokens
    assert report.errors[0] == {"keys": 0, "values": 0} and "once a token is evicted" in report.expected
    for mode in ("batch", "policy"):
        assert not kvplugins.diff(tiny("llama"), ids, policy, against=policy, mode=mode, attention_mask=mask).divergence


def test_the_reference_does_not_share_a_fault_of_the_kernel(monkeypatch):
    attend = cpu.attend
    monkeypatch.setattr(cpu, "attend", lambda *arguments: attend(*arguments) * 1.1)
    assert place(kvplugins.diff(tiny("llama"), tokens(130), steps=1)) == (1, 1, "keys", 0, 130)


def test_causes_that_lie_in_the_model_are_named():
    ids, mask = left_padded([9, 4])
    assert "single token" in kvplugins.diff(tiny("mamba2"), ids, mode="steps", attention_mask=mask).expected
    assert "model.eval()" in kvplugins.diff(build("gpt2", resid_pdrop=0.5).train(), ids[:1]).expected


@pytest.mark.parametrize("options", [{"mode": "rows"}, {"steps": -1}, {"attention_mask": torch.tensor([[1, 1, 0]])}])
def test_bad_arguments(options):
    with pytest.raises(kvplugins.KVPluginsError):
        kvplugins.diff(tiny("llama"), tokens(3), **options)


@pytest.mark.parametrize(
    "spec",
    [
        "h2o(keep=0.5, per_head='adaptive')",
        "tova(budget=8)",
        "quest(budget=8)",
        "sliding(window=6, sinks=2, reposition=True)",
    ],
)
def test_published_methods_differ_from_auto_as_expected_and_not_between_a_batch_and_its_rows(spec):
    model, (ids, mask) = tiny("llama"), left_padded([20, 13])
    report = kvplugins.diff(model, ids, spec, attention_mask=mask, steps=3)
    assert report.divergence.step == 1 and "are expected to differ" in str(report)
    assert kvplugins.diff(model, ids, spec, mode="batch", attention_mask=mask, steps=3).divergence is None
    assert kvplugins.diff(model, ids, spec, against=spec, attention_mask=mask, steps=3).divergence is None
