"""Output. Results go to stdout, progress and errors to stderr, and no text is ever read as markup."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def harmless(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def show(text: str, end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a model may write characters that the terminal lacks
    print(harmless(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def tell(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def show_json(value: Any) -> None:
    def valid(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: valid(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [valid(inner) for inner in item]
        return str(item) if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(valid(value), indent=2, default=str))


def show_table(headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[int] = ()) -> None:
    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(harmless(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 200, color_system=None)
    with console.capture() as captured:
        console.print(table)
    show("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Report stages of long work: beside a spinner on a terminal, and a line each elsewhere."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield tell
        return
    with console.status("") as status:
        yield lambda stage: status.update(Text(harmless(stage)))


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"
