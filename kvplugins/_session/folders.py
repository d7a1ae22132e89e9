"""Decides where a loaded session's offloaded cache goes.

A saved spec may name a folder, as in `offloaded(directory=...)`. That may be gone, and whoever made the file chose it.
So it is never used without a word.
"""

import os
import warnings
from dataclasses import replace

from .._format.paths import AnyPath, checked
from .._format.session import Saved
from .._spec import Term, parse

_DEFAULT = "the default place, $XDG_CACHE_HOME or else ~/.cache"


def with_usable_folders(saved: Saved, name: str, directory: AnyPath | None) -> Saved:
    """Put the caller's `directory` in place of the file's. Without one, say where the cache will go.

    `name` is what the warnings call the file.
    """
    notes: list[str] = []

    def moved(term: Term) -> Term:
        if (folder := term.options.get("directory")) is None:
            return term
        if directory is not None:
            return Term(term.name, term.options | {"directory": str(checked(directory))})
        if _is_writable(folder):
            notes.append(f"{name} keeps its cache in the folder {folder!r}, which the file names.")
            return term
        notes.append(f"{name} names the folder {folder!r}, which is gone or read-only. Its cache goes to {_DEFAULT}.")
        options = {option: value for option, value in term.options.items() if option != "directory"}
        if term.name == "offloaded":
            options["to"] = "disk"  # which the folder had implied
        return Term(term.name, options)

    def rewritten(spec: str) -> str:
        terms = parse(spec)
        new_terms = [moved(term) for term in terms]
        return spec if new_terms == terms else "+".join(map(str, new_terms))

    overrides = {layers: rewritten(spec) for layers, spec in saved.overrides.items()}
    saved = replace(saved, spec=rewritten(saved.spec), overrides=overrides)
    for note in dict.fromkeys(notes):
        warnings.warn(f"{note} Choose the folder with Session.load(..., directory=...).", stacklevel=3)
    return saved


def _is_writable(folder: object) -> bool:
    if not isinstance(folder, str) or "\0" in folder:
        return False
    path = os.path.expanduser(folder)
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)
