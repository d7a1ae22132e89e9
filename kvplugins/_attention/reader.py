"""Decides, for each update of a layer, whether attention gets plain tensors or handles."""

from torch import Tensor

from .._architecture import Layer
from .._policy import Codec
from .._selection.selector import Selector
from .._storage.entries import Entries
from .._storage.snapshot import Snapshot
from .._storage.store import Store
from .handles import Decoded, Lazy
from .step import Listener, Step

MAX_QUERIES = 8
"""The most new tokens that a codec's `attend` is asked about."""
MAX_QUERIES_ON_SEGMENTS = 64
"""The same if it understands segments, where declining costs a copy of the layer."""
MIN_FUSED_EXACT_TOKENS = 128  # below this, a plain view costs less than a handle can save


def attends(codec: Codec | None) -> bool:
    """Whether the codec has attention of its own."""
    return codec is not None and type(codec).attend is not Codec.attend


def understood_by(codec: Codec, layer: Layer) -> frozenset[str]:
    """What `codec.attend` may be given. A declaration that was written for a base class's `attend` does not count."""
    for cls in type(codec).__mro__:
        if "understands" in vars(cls):
            return frozenset(codec.understands(layer))
        if "attend" in vars(cls):
            break
    return frozenset()


class Reader:
    """It knows how a layer's codec attends, and so also how the engine should lay out the tokens."""

    def __init__(self, layer: Layer, codec: Codec | None) -> None:
        self._layer = layer
        self._attends = layer.fusable and attends(codec)
        self.understood: frozenset[str] = frozenset()
        if codec and self._attends:
            self.understood = understood_by(codec, layer)
        self._reads_segments = "segments" in self.understood
        self._max_queries = MAX_QUERIES_ON_SEGMENTS if self._reads_segments else MAX_QUERIES
        self.wants_joined_blocks = self._attends and not self._reads_segments
        self.last_step_was_decoded = False
        """If so, the next one will probably be too, as without a kernel. One piece then saves a copy in each step."""

    def wants_one_piece(self, store: Store, count: int) -> bool:
        """Whether the exact tokens should become one tensor before an update of `count`, which ends their sharing."""
        if count > MAX_QUERIES:  # one copy for this chunk costs little beside its attention, so sharing goes first
            return count > self._max_queries and not store.is_shared
        if not self._reads_segments:
            return True
        is_short = store.exact.length + count < MIN_FUSED_EXACT_TOKENS
        return (is_short or self.last_step_was_decoded) and not store.sealed.length

    def for_attention(
        self,
        snapshot: Snapshot,
        like: Entries,
        count: int,
        listeners: list[Listener] | None = None,
        selector: Selector | None = None,
        knows_count: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """The keys and values that an update of `count` tokens returns. `like` has their heads, dtypes and device.

        Without `knows_count`, any number of queries may come.
        """
        in_graph = snapshot.exact[-1].buffer.in_graph
        is_worthwhile = (
            bool(snapshot.sealed) or snapshot.first_columns is not None or snapshot.length >= MIN_FUSED_EXACT_TOKENS
        )
        follows_earlier_tokens = 0 < count < snapshot.seen
        can_fuse = self._layer.fusable and is_worthwhile and follows_earlier_tokens and not in_graph
        self.last_step_was_decoded = False
        if not (can_fuse or listeners or selector or self._may_need_its_own_mask(snapshot)):
            return snapshot.decoded("keys"), snapshot.decoded("values")
        is_decoding = count <= MAX_QUERIES
        offered = can_fuse and self._attends and count <= self._max_queries
        most_queries = None if knows_count else self._max_queries
        if listeners is None:
            listeners = []
        step = Step(snapshot, self, is_decoding, offered, listeners, selector, most_queries)
        if in_graph:
            return Decoded.of(step, "keys"), Decoded.of(step, "values")
        return Lazy.pair(step, like)

    def _may_need_its_own_mask(self, snapshot: Snapshot) -> bool:
        return self._layer.host_attends and not snapshot.is_whole
