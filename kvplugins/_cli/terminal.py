"""Results, which go to stdout. No text is ever read as markup."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvplugins_cli.messages import harmless

_WIDTH_IN_A_FILE = 200


def show(text: str, end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a model may write characters that the terminal lacks
    print(harmless(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def show_json(value: Any) -> None:
    print(json.dumps(_with_valid_numbers(value), indent=2, default=str))


def _with_valid_numbers(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become strings."""
    if isinstance(value, dict):
        return {key: _with_valid_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_valid_numbers(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def show_table(headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[int] = ()) -> None:
    """`numeric` has the indices of the columns that are aligned on the right."""
    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(Text(harmless(header)), justify="right" if index in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(harmless(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_FILE, color_system=None)
    with console.capture() as captured:
        console.print(table)
    show("\n".join(line.rstrip() for line in captured.get().splitlines()))


def size(count: float) -> str:
    """A number of bytes, as in `1.5 MiB`."""
    if count < 2**10:
        return f"{count:.0f} B"
    if count < 2**20:
        return f"{count / 2**10:.1f} KiB"
    if count < 2**30:
        return f"{count / 2**20:.1f} MiB"
    return f"{count / 2**30:.2f} GiB"


def dtype_name(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")
