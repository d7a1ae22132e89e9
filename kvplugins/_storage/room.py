"""How much more than its entries a chain may allocate.

`Chain` follows these rules, and `peak_capacity` is the bound that follows from them. Change them together.
"""

MAX_PIECES = 16
WASTE_PER_SPARE = 2
"""A piece is copied out of its buffer once the unused part of that is over so many times the piece's `spare_for`."""

_SHORT_TOKENS = 64
_LEAST_SPARE_TOKENS = 32
_LARGE_BLOCK_TOKENS = 128


def short_length(tokens_per_entry: int) -> int:
    """Copying up to so many entries costs less than reading one more piece would."""
    return max(_SHORT_TOKENS // tokens_per_entry, 1)


def spare_for(entries: int, tokens_per_entry: int, layer_index: int) -> int:
    """Room to leave after `entries`: 3 to 6%. It differs by layer, so that layers do not all grow in one step."""
    spare = entries * (32 + layer_index % 32) // 1024
    if tokens_per_entry >= _LARGE_BLOCK_TOKENS:  # large blocks come seldom
        spare //= 3
    least = min(entries, max(_LEAST_SPARE_TOKENS // tokens_per_entry, 1))
    return max(least, spare)


def peak_capacity(entries: int, tokens_per_entry: int, layer_index: int, *, loses_oldest: bool, grows: bool) -> int:
    """The most entries that a chain has allocated while it holds up to `entries`.

    Its last piece has spare room. An earlier piece keeps the room that was too small for a step, and the first piece
    keeps the entries that it has lost, as far as `WASTE_PER_SPARE` allows.
    """

    def spare(count: int) -> int:
        return spare_for(count, tokens_per_entry, layer_index)

    short = short_length(tokens_per_entry)
    earlier_pieces = min(entries // (short + 1), MAX_PIECES - 1) if grows else 0
    lost = 0
    room = spare(entries)
    if loses_oldest:
        lost = WASTE_PER_SPARE * spare(entries)
        # Room is sized before the oldest entries go, for a step that may be as long as the chain.
        room = spare(2 * entries + lost)
    tolerated = WASTE_PER_SPARE * (spare(entries) + earlier_pieces * spare(short))
    return entries + room + min(lost + earlier_pieces * room, tolerated)
