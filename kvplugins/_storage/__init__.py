"""The storage engine: the part that holds a layer's keys and values, under any codec, retention and placement.

Start at `engine.py`. Each of these holds the next:

    Engine   the part that the cache calls; the order of a step
    History  the tokens with their positions: which stay, and which are padding
    Store    the tokens alone: sealed blocks, then exact tokens
    Chain    the blocks, or the exact tokens, as a list of pieces
    Piece    a run of a buffer, which a codec sees as a segment
    Buffer   memory that is written once

Beside the manual's words, the code has these:

    entry     one index along axis 2 of a stored tensor: a token, or a sealed block
    position  a token's index in the whole sequence, padding included
    rank      its index among the real tokens of its row; -1 for padding
    column    its index among the tokens that the layer holds, or that attention reads
    hole      a column with no token, in a head that keeps fewer than another; its position is -1
"""
