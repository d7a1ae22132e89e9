"""A saved spec may name a folder to keep the cache in. It may be gone, and whoever made the file chose it."""

import os
import warnings
from dataclasses import replace

from .._format.paths import AnyPath, checked
from .._format.session import Saved
from .._spec import Term, parse

_DEFAULT = "the default place, $XDG_CACHE_HOME or else ~/.cache"


def with_usable_folders(saved: Saved, name: str, directory: AnyPath | None) -> Saved:
    """Put the caller's `directory` in place of the file's. Without one, say where the cache will go."""
    notes: dict[str, None] = {}

    def moved(term: Term) -> Term:
        if (folder := term.options.get("directory")) is None:
            return term
        if directory is not None:
            return Term(term.name, term.options | {"directory": str(checked(directory))})
        if _is_writable(folder):
            notes[f"{name} keeps its cache in the folder {folder!r}, which the file names."] = None
            return term
        notes[f"{name} names the folder {folder!r}, which is gone or read-only. Its cache goes to {_DEFAULT}."] = None
        options = {option: value for option, value in term.options.items() if option != "directory"}
        return Term(term.name, options | {"to": "disk"} if term.name == "offloaded" else options)

    def rewritten(spec: str) -> str:
        terms = parse(spec)
        others = [moved(term) for term in terms]
        return spec if others == terms else "+".join(map(str, others))

    overrides = {layers: rewritten(spec) for layers, spec in saved.overrides.items()}
    saved = replace(saved, spec=rewritten(saved.spec), overrides=overrides)
    for note in notes:
        warnings.warn(f"{note} Choose the folder with Session.load(..., directory=...).", stacklevel=3)
    return saved


def _is_writable(folder: object) -> bool:
    if not isinstance(folder, str) or "\0" in folder:
        return False
    path = os.path.expanduser(folder)
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)
