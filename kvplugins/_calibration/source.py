"""Gives the policies of a plan their calibrations, or says how to make those."""

import copy
import os
import shlex
import warnings
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import chain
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
    """Calibrations that were in use before. They go first, for as long as the model fits them."""

    calibrations: tuple[Calibration, ...]


class Source:
    """For one plan of a model or a config. `given` is the caller's `calibration` option."""

    def __init__(self, model: Any, architecture: Architecture, given: object) -> None:
        self._model, self._architecture, self._given = model, architecture, given
        self.found: dict[type[Calibratable], Calibration] = {}
        self.has_stand_ins = False
        """Whether any of those was made from noise, for want of weights. That gives sizes, but no cache."""

    def attached(self, policy: Calibratable, spec: str) -> Calibratable:
        """A copy of `policy` that has its calibration. `spec` is one that leads to it."""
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
                if calibration.policy == name and calibration.version == author.calibration_version:
                    if obstacles:
                        warnings.warn(" ".join([*obstacles, f"{where} is used instead."]), stacklevel=1)
                    return calibration
                if calibration.policy == name:
                    obstacles.append(
                        f"{where} has version {calibration.version} of it, and the installed policy needs version "
                        f"{author.calibration_version}."
                    )
        missing = f"The policy {name} needs a calibration of this model, and none was found."
        raise KVPluginsError(" ".join([missing, *obstacles, self._advice(spec)]))

    def _candidates(self, obstacles: list[str], spec: str) -> Iterator[tuple[str, tuple[Calibration, ...]]]:
        """What each place has for this model, best first. Notes in `obstacles` the files of other models."""
        given = self._given
        if isinstance(given, Kept):
            yield "The session", tuple(x for x in given.calibrations if not difference(x.model, self._likeness))
        if given is None or isinstance(given, Kept):
            cached = folders.cached_files(self._likeness.shape)
            files = chain(cached, folders.shipped_files(self._model))
        else:
            cached, files = [], chain([folders.named_file(given)])
        for path in files:
            where = repr(os.fspath(path))
            try:
                reason = difference(_model_in(path, _stamp(path)), self._likeness)
            except KVPluginsError as error:
                obstacles.append(str(error))  # it may be any model's, so it must not hide the others
                continue
            if reason is None:
                yield where, self._read(path, spec)
            elif path not in cached:  # the cache folder is for all models
                obstacles.append(f"{where} was made for another model: {reason}.")

    def _read(self, path: Path, spec: str) -> tuple[Calibration, ...]:
        try:
            return _calibrations_in(path, _stamp(path))
        except KVPluginsError as error:
            raise KVPluginsError(f"{error} {self._advice(spec)}") from error

    def _advice(self, spec: str) -> str:
        command, arguments = ["kvplugins", "calibrate", shipped.name_of(self._model) or "MODEL"], "model, tokenizer"
        if spec.split("(")[0] != DEFAULT_SPEC:
            command, arguments = [*command, "--policy", spec], f"{arguments}, {spec!r}"
        if not (self._given is None or isinstance(self._given, Kept)):
            path = os.fspath(folders.named_file(self._given))
            command, arguments = [*command, "--output", path], f"{arguments}, output={path!r}"
        return f"Run this once: {shlex.join(command)} (or in Python, kvplugins.calibrate({arguments}))."


def _stamp(path: Path) -> object:
    """It changes when the file does."""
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
