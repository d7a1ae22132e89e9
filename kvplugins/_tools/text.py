"""Reads text files as people save them."""

import codecs
from pathlib import Path

from .._errors import KVPluginsError

MAX_TEXT_BYTES = 256 * 2**20
_MARKS = (  # UTF-32 first: its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = frozenset(map(chr, range(32))) - frozenset("\t\n\v\f\r\x1b")


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with `\\n` line ends and without a byte-order mark."""
    name = repr(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise KVPluginsError(f"Cannot read {name}: {error.strerror}. Name a text file.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise KVPluginsError(f"{name} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB. Use a part of it.")
    encoding = _encoding(data)
    sample = data[:8192].decode(encoding, "replace").rstrip("\x1a")
    if "\0" in sample or sum(char in _CONTROLS for char in sample) > len(sample) // 100 or sample.startswith("%PDF-"):
        raise KVPluginsError(f"{name} is a binary file, not text. Export it as plain UTF-8 text.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise KVPluginsError(
            f"{name} is binary, or text in an encoding other than {encoding.upper()}: line {line} has the byte "
            f"0x{data[error.start]:02x}. Save it as UTF-8 text."
        ) from error
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise KVPluginsError(f"{name} is empty. Name a file with some text.")
    return text


def _encoding(data: bytes) -> str:
    if marked := next((name for mark, name in _MARKS if data.startswith(mark)), None):
        return marked
    # Without a mark, UTF-16 shows in spaces and Latin letters: zero bytes, nearly all in even or all in odd places.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(20 * min(even, odd), min(len(data), 4096) // 20):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
