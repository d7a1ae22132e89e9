"""Compares what a cache answered with the oracle. Each function raises an `AssertionError` that says what differs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

import kvplugins

from . import _oracle
from ._model import Answer
from ._oracle import Format, Oracle, Rows, Token, real_tokens
from ._subject import LONGEST, sealing

_REAL_SLACK = 3  # a tolerance is declared for noise, and a real model has channels that are far larger than the rest


class ReturnedHead(NamedTuple):
    """What an update returned for one head of one row."""

    row: int
    head: int
    tokens: list[Token]
    contents: Tensor
    """`[tokens, key and value dims]`."""
    is_lossy: Tensor
    """Boolean `[tokens]`: which of them are not exact."""


def fail(what: str, expected: object, found: object) -> NoReturn:
    raise AssertionError(f"{what}: expected {expected}, got {found}")


@contextmanager
def failing_at(place: str) -> Iterator[None]:
    """Put `place` before the message of a failure."""
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{place}: {error}") from None


def expect(holds: object, what: str, expected: object, found: object) -> None:
    if not holds:
        fail(what, expected, found)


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
    if len(tokens) <= 14:
        return str(tokens)
    shown = ", ".join(map(str, [*tokens[:6], "...", *tokens[-6:]]))
    return f"[{shown}] ({len(tokens)})"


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
    seen = _nearest(found, row, form, head)
    can_tell_apart = real_tokens(_nearest(truth, row, form, head)) == real_tokens(tokens)
    if can_tell_apart and real_tokens(seen) != real_tokens(tokens):
        return f"expected the tokens {_brief(tokens)}, got what looks like {_brief(seen)}\n"
    return ""


def check_shapes(answer: Answer, rows: int, form: Format) -> None:
    assert answer.kv is not None
    keys, values = answer.kv
    length, _ = answer.span
    for role, x, dtype, dim in (
        ("keys", keys, form.keys, form.key_dim),
        ("values", values, form.values, form.value_dim),
    ):
        shape = (rows, form.heads, length, dim)
        expect_equal(f"the dtype of the {role}", f"torch.{dtype}", str(x.dtype))
        expect_equal(f"the shape of the {role}, given the mask sizes", shape, tuple(x.shape))


def check_kv(layer: Any, answer: Answer, oracle: Oracle, new: Rows, form: Format, is_fixed: bool) -> list[ReturnedHead]:
    """Check the keys and values that a layer without a score returned. A cache of fixed shapes has unused columns."""
    assert answer.kv is not None
    check_shapes(answer, len(new), form)
    length, offset = answer.span
    count = len(new[0])
    used = oracle.length + count - offset
    ends_right = used == length or (is_fixed and count <= used < length)
    expect(ends_right, "the mask's end", oracle.length + count, offset + length)

    found = torch.cat([x.detach().cpu().float() for x in answer.kv], 3)[:, :, :used]
    returned = []
    for row, (earlier, fresh) in enumerate(zip(oracle.rows, new)):
        if isinstance(layer.retention, kvplugins.Retention):
            most = layer.retention.budget + oracle.recorded
            expect(used - count <= most, "the tokens held", f"at most {most}", used - count)
            positions = [None] * form.heads if answer.positions is None else answer.positions[row].tolist()
            by_head = [_chosen(found[row, head], earlier, fresh, form, head, own) for head, own in enumerate(positions)]
        else:
            by_head = [_oracle.held(earlier, layer.retention) + fresh] * form.heads
        for head, tokens in enumerate(by_head):
            if head == 0 or tokens is not by_head[0]:  # the heads of a window share their tokens, and so this work
                truth = torch.cat([x.float() for x in form.contents(tokens)], 2)
            contents = found[row, head]
            try:
                is_lossy = check_tokens(layer, contents, truth[head], tokens, earlier, oracle, form)
            except AssertionError as error:
                mix_up = _mix_up(contents, truth[head], tokens, earlier + fresh, form, head)
                raise AssertionError(f"row {row}, head {head}: {mix_up}{error}") from None
            returned.append(ReturnedHead(row, head, tokens, contents, is_lossy))
    return returned


def _chosen(
    found: Tensor, earlier: list[Token], fresh: list[Token], form: Format, head: int, positions: list[int] | None
) -> list[Token]:
    """The tokens that a rule kept, which must be in order, and real unless the mask or their `positions` say not.

    Exact tokens are known by their contents. Those of a coarse codec are not, so the host's `positions` name them.
    """
    kept = len(found) - len(fresh)
    real = real_tokens(earlier)
    padding = max(kept - len(real), 0)
    if positions is None:
        tokens = _nearest(found[padding:kept], real, form, head)
    else:
        padding = max(padding, sum(not earlier[position].real for position in positions))
        tokens = real_tokens([earlier[position] for position in positions])
    places = {token: place for place, token in enumerate(real)}
    in_order = all(places[a] < places[b] for a, b in pairwise(tokens))
    expect(in_order, "the kept tokens", "distinct tokens in their order", _brief(tokens))
    return earlier[:padding] + tokens + fresh


def check_tokens(
    layer: Any, found: Tensor, truth: Tensor, tokens: list[Token], earlier: list[Token], oracle: Oracle, form: Format
) -> Tensor:
    """Check the `tokens` of one head, and return which of them are not exact.

    `found` and `truth` are `[tokens, key and value dims]`. `earlier` is the whole row before this update.
    """
    expect_equal("the number of tokens", len(tokens), len(found))
    if found.equal(truth):
        return torch.zeros(len(tokens), dtype=torch.bool)
    expect(found.isfinite().all(), "the keys and values", "finite numbers", "NaN or infinity")
    is_real = torch.tensor([token.real for token in tokens], device="cpu")
    is_lossy = (found != truth).any(1) & is_real
    if not is_lossy.any():
        return is_lossy

    allowed = _may_be_lossy(layer, earlier, oracle)
    wrong = [token for token, differs in zip(tokens, is_lossy.tolist()) if differs and token not in allowed]
    if wrong:
        why = "they are new, first or latest tokens" if layer.tolerance else "the policy declares no tolerance"
        largest = float((found - truth)[is_lossy].abs().max())
        raise AssertionError(
            f"expected the tokens {_brief(wrong)} exact, as {why}; got differences up to {largest:.2g}"
        )
    _check_error(layer, found[is_lossy], truth[is_lossy], earlier, oracle, form)
    return is_lossy


def _may_be_lossy(layer: Any, earlier: list[Token], oracle: Oracle) -> set[Token]:
    if not layer.tolerance:
        return set()
    codec = sealing(layer)
    if not codec:
        return set(earlier)
    sealed = max(len(earlier) - codec.residual, oracle.cropped_to)  # a crop can leave fewer than `residual` exact
    return set(real_tokens(earlier[:sealed])[codec.exact_first :])


def _check_error(layer: Any, found: Tensor, truth: Tensor, earlier: list[Token], oracle: Oracle, form: Format) -> None:
    """The lossy tokens of one head are within the layer's tolerance."""
    # Few tokens scatter around the declared average, and what survives of a cut block may be encoded again.
    limit = layer.tolerance * (1 + 2 / len(found) ** 0.5) * (1 + oracle.crops) ** 0.5
    if form.activations:
        limit *= _REAL_SLACK
        loudest = 0.0
    else:  # a small token may share its scale with the row's largest, so its error is relative to that
        loudest = max(token.gain for token in earlier if token.real)
    for role, channels in (("keys", slice(form.key_dim)), ("values", slice(form.key_dim, None))):
        exact = truth[:, channels]
        size = max(float(exact.norm()), loudest * exact.numel() ** 0.5, 1e-6)
        error = float((found[:, channels] - exact).norm()) / size
        expect(
            error <= limit, f"the relative error of the {role}", f"about {layer.tolerance:g} at most", f"{error:.3g}"
        )


def check_others(layer: Any, answer: Answer, earlier: Rows, new: Rows) -> None:
    """Check recurrent state and index streams."""
    for name, found in answer.others.items():
        expect_equal(f"the rows and dtype of the {name}", (len(new), torch.float32), (len(found), found.dtype))
        for row, (old, fresh) in enumerate(zip(earlier, new)):
            tokens = old + fresh
            actual = found[row]
            if name == "convolution inputs":
                before = _oracle.conv_state(old)
                if not old:  # the first update is only padded to the convolution's width
                    before = before[:, len(fresh) :]
                truth = torch.cat([before, _oracle.features(fresh).T], 1)
            elif name == "convolution state":
                truth = _oracle.conv_state(tokens)
            elif name == "recurrent state":
                truth = _oracle.recurrent_state(tokens)
            else:
                group = 1 if name == "indexer" else _oracle.GROUP
                expect_equal(f"the length of the {name} stream", math.ceil(len(tokens) / group), len(actual))
                truth = _oracle.stream(tokens, group)
                actual = actual[: len(truth)]  # the entries after a row's complete groups may hold anything
            size = max([1.0, *(token.gain for token in tokens if token.real)])
            expect_close(f"the {name} of row {row}", truth, actual, size * (1e-4 + 10 * layer.tolerance))


def read(layer: Any) -> list[Tensor]:
    """Copies of the keys and values that a layer of a cache says it holds."""
    held = layer.parts["kv"].read() if "kv" in layer.parts else None
    return [x.clone() for x in held] if held else []


def check_read(held: list[Tensor], answer: Answer, seen: int) -> None:
    """What `read` gave before an update must be what that update returned before its new tokens."""
    if answer.kv and seen:
        expect(held, "read()", "the held keys and values", "None")
        _, first_position = answer.span
        for role, found, returned in zip(("keys", "values"), held, answer.kv):
            expect_close(f"the {role} from read()", returned[:, :, : seen - first_position], found)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Expect the code inside neither to seed nor to draw from torch's global generator."""
    with torch.random.fork_rng(devices=[]):
        before = torch.default_generator.manual_seed(271828).get_state()
        yield
        expect(torch.get_rng_state().equal(before), "torch's global random state", "no change", "another state")
