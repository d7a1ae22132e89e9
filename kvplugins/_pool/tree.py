"""A radix tree of token sequences. Its work grows with the sequence in hand, and not with how many others it holds.

A *key* is a sequence of tokens as bytes. Lengths count tokens, and offsets count bytes.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

_TOKEN_BYTES = 8


def key_of(tokens: Tensor) -> bytes:
    """Of one row of int64 tokens on the CPU. Bytes compare and slice faster than tensors."""
    return tokens.numpy().tobytes()


def length_of(key: bytes) -> int:
    return len(key) // _TOKEN_BYTES


def shared_length(a: bytes, b: bytes) -> int:
    """How many leading tokens two keys have in common."""
    length = min(length_of(a), length_of(b))
    differing = np.flatnonzero(np.frombuffer(a, np.int64, length) != np.frombuffer(b, np.int64, length))
    return int(differing[0]) if len(differing) else length


class Item(Protocol):
    """A sequence of tokens whose cache is kept somewhere."""

    @property
    def key(self) -> bytes: ...

    @property
    def checkpoints(self) -> Sequence[int]: ...

    def can_return_to(self, length: int) -> bool: ...


T = TypeVar("T", bound=Item)


class Match(NamedTuple, Generic[T]):
    """The result of a lookup."""

    item: T | None = None
    length: int = 0
    """The tokens that `item` can give."""
    branch: int = 0
    """The length at which the sequence parts from longer ones in the tree. 0 if it only extends what is there."""


class _Node(Generic[T]):
    __slots__ = ("checkpointed", "children", "edge", "ending")

    def __init__(self, edge: bytes) -> None:
        self.edge = edge
        """The tokens since the parent."""
        self.children: dict[bytes, _Node[T]] = {}
        """By their first token."""
        self.ending: T | None = None
        """The item whose key ends here."""
        self.checkpointed: dict[T, None] = {}
        """The items that have a checkpoint here, oldest first."""

    def newest_child(self) -> "_Node[T]":
        return next(reversed(self.children.values()))


class Tree(Generic[T]):
    """No two items may have the same key."""

    def __init__(self) -> None:
        self._root: _Node[T] = _Node(b"")

    def __bool__(self) -> bool:
        return bool(self._root.children)

    def add(self, item: T) -> None:
        self._grow(item.key).ending = item
        for length in item.checkpoints:
            self._grow(item.key[: length * _TOKEN_BYTES]).checkpointed[item] = None

    def remove(self, item: T) -> None:
        path = [node for node, _ in self._path(item.key)]
        path[-1].ending = None
        for parent, node in reversed(list(pairwise(path))):
            node.checkpointed.pop(item, None)
            if node.ending is not None or node.checkpointed or len(node.children) > 1:
                continue
            if node.children:  # nothing is left to set the node apart from its only child
                (child,) = node.children.values()
                child.edge = node.edge + child.edge
                parent.children[node.edge[:_TOKEN_BYTES]] = child
            else:
                del parent.children[node.edge[:_TOKEN_BYTES]]

    def within(self, key: bytes) -> list[T]:
        """The items whose whole sequence is a beginning of `key`, shortest first."""
        return [node.ending for node, _ in self._path(key) if node.ending is not None]

    def match(self, key: bytes, limit: int | None = None) -> Match[T]:
        """The item that can give most of the first `limit` tokens of `key`."""
        if limit is not None:
            key = key[: limit * _TOKEN_BYTES]
        path = list(self._path(key))

        # First the last place on the way where an item ends or has a checkpoint.
        item, length = None, 0
        for node, offset in path:
            if node.ending is not None:
                item, length = node.ending, offset // _TOKEN_BYTES
            elif node.checkpointed:
                item, length = next(reversed(node.checkpointed)), offset // _TOKEN_BYTES

        # An item that goes on in another way may give more, if it can be cropped to the tokens in common.
        node, offset = path[-1]
        common = offset // _TOKEN_BYTES
        below = node.children.get(key[offset : offset + _TOKEN_BYTES])
        if below is not None:
            common += shared_length(below.edge, key[offset : offset + len(below.edge)])
        elif node.children and common:
            below = node.newest_child()
        else:
            return Match(item, length)
        while below.ending is None:  # any will do, since all of them have the tokens so far
            below = below.newest_child()
        if common > length and below.ending.can_return_to(common):
            item, length = below.ending, common
        return Match(item, length, common)

    def _path(self, key: bytes) -> Iterator[tuple[_Node[T], int]]:
        """From the root, the nodes that `key` passes whole, each with the bytes up to its end."""
        node, offset = self._root, 0
        while True:
            yield node, offset
            child = node.children.get(key[offset : offset + _TOKEN_BYTES])
            if child is None or not key.startswith(child.edge, offset):
                return
            node, offset = child, offset + len(child.edge)

    def _grow(self, key: bytes) -> _Node[T]:
        """The node at the end of `key`, which is made if need be."""
        node, offset = list(self._path(key))[-1]
        rest = key[offset:]
        other = node.children.get(rest[:_TOKEN_BYTES])
        if other is not None:  # it parts from `key` within its edge, which is cut in two there
            shared = shared_length(other.edge, rest) * _TOKEN_BYTES
            fork: _Node[T] = _Node(rest[:shared])
            node.children[rest[:_TOKEN_BYTES]] = fork
            other.edge = other.edge[shared:]
            fork.children[other.edge[:_TOKEN_BYTES]] = other
            node, rest = fork, rest[shared:]
        if rest:
            leaf: _Node[T] = _Node(rest)
            node.children[rest[:_TOKEN_BYTES]] = leaf
            node = leaf
        return node
