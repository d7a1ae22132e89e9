"""Compares what a cache answered with the oracle. Each function raises an `AssertionError` that says what differs."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import kvplugins

from . import _oracle
from ._model import Answer
from ._oracle import Format, Oracle, Token, real_tokens
from ._subject import LONGEST, sealing

_REAL_SLACK = 3  # a tolerance is declared for noise, and a real model has channels that are far larger than the rest


def expect(holds: object, what: str, expected: object, found: object) -> None:
    if not holds:
        raise AssertionError(f"{what}: expected {expected}, got {found}")


def expect_equal(what: str, expected: object, found: object) -> None:
    expect(expected == found, what, expected, found)


def expect_close(what: str, expected: Tensor, found: Tensor, tolerance: float = 0.0) -> None:
    expect_equal(f"the shape of {what}", tuple(expected.shape), tuple(found.shape))
    difference = (found.detach().cpu().double() - expected.detach().cpu().double()).abs()
    largest = float(difference.max()) if difference.numel() else 0.0
    expect(largest <= tolerance, what, f"a difference of at most {tolerance:.2g}", f"{largest:.3g}")


def rounding(form: Format) -> float:
    """The relative difference between two computations of a policy that differ only in their shapes."""
    return 1e-4 if form.keys == form.values == "float32" else 2e-2


def _brief(tokens: list[Token]) -> str:
    return str(tokens) if len(tokens) <= 14 else f"{str(tokens[:6])[:-1]}, ..., {str(tokens[-6:])[1:]} ({len(tokens)})"


def _nearest(found: Tensor, row: list[Token], form: Format, head: int) -> list[Token]:
    """The tokens of `row` that `[tokens, key and value dims]` looks like."""
    if not len(found) or not row:
        return []
    candidates = torch.cat([x[head].float() for x in form.contents(row)], 1)
    return [row[index] for index in torch.cdist(found.nan_to_num(0, 0, 0), candidates).argmin(1).tolist()]


def _mix_up(found: Tensor, truth: Tensor, tokens: list[Token], row: list[Token], form: Format, head: int) -> str:
    """A line for a failure, if other tokens of the `row` came in place of `tokens`."""
    if len(row) > LONGEST:  # the search takes quadratic time and memory
        return ""
    seen, recognized = (_nearest(x, row, form, head) for x in (found, truth))
    if real_tokens(seen) != real_tokens(tokens) == real_tokens(recognized):
        return f"expected the tokens {_brief(tokens)}, got what looks like {_brief(seen)}\n"
    return ""


def check_shapes(answer: Answer, rows: int, form: Format) -> None:
    assert answer.kv is not None
    for x, role, dtype, dim in zip(
        answer.kv, ("keys", "values"), (form.keys, form.values), (form.key_dim, form.value_dim)
    ):
        shape = (rows, form.heads, answer.span[0], dim)
        expect_equal(f"the dtype of the {role}", f"torch.{dtype}", str(x.dtype))
        expect_equal(f"the shape of the {role}, given the mask sizes", shape, tuple(x.shape))


def check_kv(
    layer: Any, answer: Answer, oracle: Oracle, new: list[list[Token]], form: Format, fixed: bool
) -> list[Any]:
    """Check one update's keys and values. Return (row, head, tokens, which of them changed, contents)."""
    assert answer.kv is not None
    (length, offset), count = answer.span, len(new[0])
    check_shapes(answer, len(new), form)
    used = oracle.length + count - offset
    expect(
        used == length or (fixed and count <= used < length), "the mask's end", oracle.length + count, offset + length
    )
    found = torch.cat([x.detach().cpu().float() for x in answer.kv], 3)[:, :, :used]
    changed = []
    for row, (earlier, fresh) in enumerate(zip(oracle.rows, new)):
        if isinstance(layer.retention, kvplugins.Retention):
            most = layer.retention.budget + oracle.recorded
            expect(used - count <= most, "the tokens held", f"at most {most}", used - count)
            places = [None] * form.heads if answer.positions is None else answer.positions[row].tolist()
            heads = [_chosen(found[row, head], earlier, fresh, form, head, own) for head, own in enumerate(places)]
        else:
            heads = [_oracle.held(earlier, layer.retention) + fresh] * form.heads
        for head, tokens in enumerate(heads):
            if not head or tokens is not heads[0]:
                truths = torch.cat([x.float() for x in form.contents(tokens)], 2)
            truth = truths[head]
            try:
                lossy = check_tokens(layer, found[row, head], truth, tokens, earlier, oracle, form)
            except AssertionError as error:
                mix_up = _mix_up(found[row, head], truth, tokens, earlier + fresh, form, head)
                raise AssertionError(f"row {row}, head {head}: {mix_up}{error}") from None
            changed.append((row, head, tokens, lossy, found[row, head]))
    return changed


def _chosen(
    found: Tensor, earlier: list[Token], fresh: list[Token], form: Format, head: int, positions: list[int] | None
) -> list[Token]:
    """The tokens that a rule kept, which must be in order, and real unless the mask or their `positions` say not.

    Exact tokens are known by their contents. Those of a coarse codec are not, so the host's `positions` name them.
    """
    kept, real = len(found) - len(fresh), real_tokens(earlier)
    padding = max(kept - len(real), sum(not earlier[position].real for position in positions or ()))
    if positions is None:
        tokens = _nearest(found[padding:kept], real, form, head)
    else:
        tokens = real_tokens([earlier[position] for position in positions])
    places = {token: place for place, token in enumerate(real)}
    in_order = all(places[a] < places[b] for a, b in pairwise(tokens))
    expect(in_order, "the kept tokens", "distinct tokens in their order", _brief(tokens))
    return earlier[:padding] + tokens + fresh


def check_tokens(
    layer: Any, found: Tensor, truth: Tensor, tokens: list[Token], earlier: list[Token], oracle: Oracle, form: Format
) -> Tensor:
    """Check the `tokens` of one head, and return which of them are not exact."""
    expect_equal("the number of tokens", len(tokens), len(found))
    if found.equal(truth):
        return torch.zeros(len(tokens), dtype=torch.bool)
    expect(found.isfinite().all(), "the keys and values", "finite numbers", "NaN or infinity")
    lossy = (found != truth).any(1) & _oracle.mask_of([tokens], [[]])[0]
    if not lossy.any():
        return lossy
    may_differ = earlier if layer.tolerance else []
    if codec := sealing(layer):  # a crop can leave fewer than `residual` exact tokens
        may_differ = may_differ[: max(len(earlier) - codec.residual, oracle.cropped_to)]
        may_differ = real_tokens(may_differ)[codec.exact_first :]
    allowed = set(may_differ)
    if wrong := [token for token, differs in zip(tokens, lossy.tolist()) if differs and token not in allowed]:
        why = "they are new, first or latest tokens" if layer.tolerance else "the policy declares no tolerance"
        largest = float((found - truth)[lossy].abs().max())
        raise AssertionError(
            f"expected the tokens {_brief(wrong)} exact, as {why}; got differences up to {largest:.2g}"
        )
    # Few tokens scatter around the declared average, and what survives of a cut block may be encoded again.
    limit = layer.tolerance * (1 + 2 / int(lossy.sum()) ** 0.5) * (1 + oracle.crops) ** 0.5
    loudest = max(token.gain for token in earlier if token.real)
    if form.activations:
        limit, loudest = limit * _REAL_SLACK, 0.0
    found, truth = found[lossy], truth[lossy]
    for role, part in (("keys", slice(form.key_dim)), ("values", slice(form.key_dim, None))):
        a, b = found[:, part], truth[:, part]
        error = float((a - b).norm()) / max(float(b.norm()), loudest * b.numel() ** 0.5, 1e-6)
        expect(
            error <= limit, f"the relative error of the {role}", f"about {layer.tolerance:g} at most", f"{error:.3g}"
        )
    return lossy


def check_others(layer: Any, answer: Answer, earlier: list[list[Token]], new: list[list[Token]]) -> None:
    """Check recurrent state and index streams."""
    for name, found in answer.others.items():
        expect_equal(f"the rows and dtype of the {name}", (len(new), torch.float32), (len(found), found.dtype))
        for row, (old, fresh) in enumerate(zip(earlier, new)):
            tokens, actual = old + fresh, found[row]
            if name == "convolution inputs":
                before = _oracle.conv_state(old)[:, 0 if old else len(fresh) :]
                truth = torch.cat([before, _oracle.features(fresh).T], 1)
            elif name == "convolution state":
                truth = _oracle.conv_state(tokens)
            elif name == "recurrent state":
                truth = _oracle.recurrent_state(tokens)
            else:
                group = 1 if name == "indexer" else _oracle.GROUP
                expect_equal(f"the length of the {name} stream", -(-len(tokens) // group), len(actual))
                truth = _oracle.stream(tokens, group)
                actual = actual[: len(truth)]
            size = max(token.gain for token in [Token(0), *tokens] if token.real)
            expect_close(f"the {name} of row {row}", truth, actual, size * (1e-4 + 10 * layer.tolerance))


def read(layer: Any) -> list[Tensor]:
    """Copies of the keys and values that a layer of a cache says it holds."""
    return [x.clone() for x in layer.parts["kv"].read() or ()] if "kv" in layer.parts else []


def check_read(held: list[Tensor], answer: Answer, seen: int) -> None:
    """What `read` gave before an update must be what that update returned before its new tokens."""
    if answer.kv and seen:
        expect(held, "read()", "the held keys and values", "None")
        for role, found, returned in zip(("keys", "values"), held, answer.kv):
            expect_close(f"the {role} from read()", returned[:, :, : seen - answer.span[1]], found)


@contextmanager
def random_state_kept() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        before = torch.default_generator.manual_seed(271828).get_state()
        yield
        expect(torch.get_rng_state().equal(before), "torch's global random state", "no change", "another state")
