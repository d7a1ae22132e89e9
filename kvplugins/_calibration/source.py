"""Gives the policies of a plan their calibrations, or says how to make those."""

import copy
import os
import shlex
import warnings
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from .._architecture import Architecture
from .._calibratable import ATTACHED, Calibratable
from .._errors import KVPluginsError
from .._format import calibration as calibration_format
from .._identity.likeness import Likeness, difference, likeness
from ..hf import shipped
from . import folders
from .measuring import author_of, name_of, of_noise
from .value import Calibration

DEFAULT_SPEC = "calibrated"


class Kept(NamedTuple):
    """As the option `calibration`: those of a saved session or an earlier plan. They go first, if they fit."""

    calibrations: tuple[Calibration, ...]


class Source:
    """For one plan of a model or a config. `given` is the caller's `calibration` option."""

    def __init__(self, model: Any, architecture: Architecture, given: object) -> None:
        self._model = model
        self._architecture = architecture
        self._given = given
        self.names_a_file = given is not None and not isinstance(given, Kept)
        """Whether the caller has named one. Then nothing else is tried."""
        self.found: dict[type[Calibratable], Calibration] = {}
        """Those that the plan has needed so far, by author."""
        self.has_stand_ins = False
        """Whether any of those was made from noise, for want of weights. That gives sizes, but no cache."""

    def attached(self, policy: Calibratable, spec: str) -> Calibratable:
        """A copy of `policy` that has its calibration. `spec` is one that leads to it, for the advice in errors."""
        author = author_of(type(policy))
        if author not in self.found:
            self.found[author] = self._find(author, spec)
        twin = copy.copy(policy)
        vars(twin)[ATTACHED] = self.found[author]
        return twin

    @cached_property
    def _likeness(self) -> Likeness:
        return likeness(self._model, self._architecture)

    def _find(self, author: type[Calibratable], spec: str) -> Calibration:
        if self._given is None and not self._likeness.weights:
            self.has_stand_ins = True
            return of_noise(author, self._architecture, self._likeness)
        name = name_of(author)
        obstacles: list[str] = []
        for where, calibrations in self._candidates(obstacles, spec):
            for calibration in calibrations:
                if calibration.policy != name:
                    continue
                if calibration.version == author.calibration_version:
                    if obstacles:
                        warnings.warn(" ".join([*obstacles, f"{where} is used instead."]), stacklevel=1)
                    return calibration
                obstacles.append(
                    f"{where} has version {calibration.version} of it, and the installed policy needs version "
                    f"{author.calibration_version}."
                )
        missing = f"The policy {name} needs a calibration of this model, and none was found."
        raise KVPluginsError(" ".join([missing, *obstacles, self._advice(spec)]))

    def _candidates(self, obstacles: list[str], spec: str) -> Iterator[tuple[str, tuple[Calibration, ...]]]:
        """The name of each place and what it has for this model, best first. Unusable files go in `obstacles`."""
        if isinstance(self._given, Kept):
            kept = self._given.calibrations
            yield "The session", tuple(x for x in kept if difference(x.model, self._likeness) is None)
        for path, is_cached in self._files():
            where = repr(os.fspath(path))
            try:
                reason = difference(_model_in(path, _stamp(path)), self._likeness)
            except KVPluginsError as error:
                obstacles.append(str(error))  # it may be any model's, so it must not hide the others
                continue
            if reason is None:
                yield where, self._read(path, spec)
            elif not is_cached:  # the cache folder is for all models
                obstacles.append(f"{where} was made for another model: {reason}.")

    def _files(self) -> Iterator[tuple[Path, bool]]:
        """Each with whether it lies in the cache folder. It is lazy, since the last may have to be downloaded."""
        if self.names_a_file:
            yield folders.named_file(self._given), False
            return
        cached = folders.cached_files(self._likeness.shape)
        for path in cached:
            yield path, True
        for path in folders.shipped_files(self._model):
            yield path, path in cached

    def _read(self, path: Path, spec: str) -> tuple[Calibration, ...]:
        try:
            return _calibrations_in(path, _stamp(path))
        except KVPluginsError as error:
            raise KVPluginsError(f"{error} {self._advice(spec)}") from error

    def _advice(self, spec: str) -> str:
        command = ["kvplugins", "calibrate", shipped.name_of(self._model) or "MODEL"]
        arguments = ["model", "tokenizer"]
        if spec.split("(")[0] != DEFAULT_SPEC:
            command += ["--policy", spec]
            arguments.append(repr(spec))
        if self.names_a_file:
            path = os.fspath(folders.named_file(self._given))
            command += ["--output", path]
            arguments.append(f"output={path!r}")
        return f"Run this once: {shlex.join(command)} (or in Python, kvplugins.calibrate({', '.join(arguments)}))."


def _stamp(path: Path) -> object:
    """It changes when the file does. The two functions below take it so that their caches notice that."""
    try:
        status = path.stat()
    except OSError:
        return object()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=64)
def _model_in(path: Path, stamp: object) -> Likeness:
    return calibration_format.read_model(path)


@lru_cache(maxsize=4)
def _calibrations_in(path: Path, stamp: object) -> tuple[Calibration, ...]:
    return calibration_format.read(path)
