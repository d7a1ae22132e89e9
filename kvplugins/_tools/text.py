"""Reads text files as people save them."""

import codecs
from collections.abc import Callable
from pathlib import Path

from .._errors import KVPluginsError

MAX_TEXT_BYTES = 256 * 2**20
_MARKS = (  # UTF-32 first: its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = frozenset(map(chr, range(32))) - frozenset("\t\n\v\f\r\x1b")  # those that text does not have
_DOS_END = "\x1a"  # Ctrl-Z, which some Windows tools put at the end of a file


def read_text(path: Path, tell: Callable[[str], object] = lambda note: None) -> str:
    """The text of a Unicode or Windows-1252 file, with `\\n` line ends and without a byte-order mark.

    Nothing marks a file as Windows-1252, so `tell` gets a note when it is read as that.
    """
    name = repr(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise KVPluginsError(f"Cannot read {name}: {error.strerror}. Name a text file.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise KVPluginsError(f"{name} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB. Use a part of it.")
    encoding = _encoding(data)
    _check_is_text(name, data[:8192].decode(encoding, "replace").rstrip(_DOS_END))
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise KVPluginsError(
            f"{name} is binary, or text in an encoding other than {encoding.upper()}: line {line} has the byte "
            f"0x{data[error.start]:02x}. Save it as UTF-8 text."
        ) from error
    if encoding == "windows-1252":
        tell(f"{name} is not UTF-8, so it is read as Windows-1252.")
    text = _with_plain_line_ends(text.lstrip("\ufeff").rstrip(_DOS_END))
    if not text.strip():
        raise KVPluginsError(f"{name} is empty. Name a file with some text.")
    return text


def _check_is_text(name: str, beginning: str) -> None:
    if "\0" in beginning:
        line = _with_plain_line_ends(beginning.partition("\0")[0]).count("\n") + 1
        raise KVPluginsError(
            f"{name} is a binary file, or text with a NUL character in line {line}. Export it as plain UTF-8 text, "
            "without such characters."
        )
    controls = sum(char in _CONTROLS for char in beginning)
    if controls > len(beginning) // 100 or beginning.startswith("%PDF-"):
        raise KVPluginsError(f"{name} is a binary file, not text. Export it as plain UTF-8 text.")


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in spaces and Latin letters: zero bytes, nearly all in even or all in odd places.
    beginning = data[:4096]
    even, odd = beginning[0::2].count(0), beginning[1::2].count(0)
    most, fewest = max(even, odd), min(even, odd)
    if len(data) % 2 == 0 and most > 20 * fewest and most > len(beginning) // 20:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "windows-1252" if _is_western(data) else "utf-8"


def _is_western(data: bytes) -> bool:
    """Almost any bytes decode as Windows-1252, so rule out damaged UTF-8 and the encodings of other scripts."""
    as_utf8 = data.decode("utf-8", "ignore")
    invalid = len(data) - len(as_utf8.encode())
    beyond_ascii = len(data) - len(data.decode("ascii", "ignore"))
    return invalid > beyond_ascii / 2 and beyond_ascii <= max(len(data) / 3, 3)
