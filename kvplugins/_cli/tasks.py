"""Finds the harness's tasks that `kvplugins eval` is asked for."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

from .._errors import KVPluginsError


def find_tasks(given: list[str], folder: Path | None, metadata: dict[str, Any]) -> tuple[Any, list[str]]:
    """The harness's task manager, and the names for it to load."""
    from lm_eval.tasks import TaskManager

    asked = [name.strip() for names in given for name in names.split(",") if name.strip()]
    if not asked:
        raise KVPluginsError("--tasks names no task. Write it like --tasks hellaswag,wikitext.")
    if folder is not None and not folder.is_dir():
        raise KVPluginsError(f"--include-path needs a folder of task files, and {str(folder)!r} is not a folder.")
    manager = TaskManager(include_path=folder, include_defaults=False, metadata=metadata)
    if not set(asked) <= set(manager.all_subtasks):  # only then add the harness's own, thousands of files
        manager = TaskManager(include_path=folder, metadata=metadata)
    found = [name for pattern in asked for name in _matches(pattern, manager)]
    return manager, list(dict.fromkeys(found))


def _matches(pattern: str, manager: Any) -> list[str]:
    if pattern.endswith(".yaml") and Path(pattern).is_file():
        return [pattern]
    if names := manager.match_tasks([pattern]):
        return names
    close = get_close_matches(pattern, manager.all_tasks, n=3)
    guess = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise KVPluginsError(
        f"Unknown task {pattern!r}.{guess} `lm-eval ls tasks` lists the harness's. For your own, give --include-path "
        "a folder with a valid .yaml file that has this name under task:."
    )
