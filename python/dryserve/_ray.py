"""Runs the jobs of a sweep or a plan on the Ray cluster that the user has joined."""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import chdir
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from . import _native
from ._classes import Classes, Definition
from ._errors import InputError

try:
    import ray
except ModuleNotFoundError as missing:
    raise InputError('executor="ray" needs Ray; install it with `pip install ray`') from missing

RETRIES = 5
"""How often a job is tried again after its worker dies."""
POLL_S = 0.1
"""How often the driver leaves Ray's wait, in which it cannot see Ctrl-C."""


class Study(NamedTuple):
    """What a worker must share with the driver for the same answers."""

    id: str
    version: str
    folder: str
    definitions: list[Definition]


class Cluster:
    """Sends each batch of one study's jobs to Ray."""

    def __init__(self, classes: Classes) -> None:
        if not ray.is_initialized():
            raise InputError('executor="ray" needs a cluster; call ray.init() first')
        self._classes = classes
        self._task: Any = ray.remote(num_cpus=1, max_retries=RETRIES)(run_job)
        self._digests: dict[str, str] = {}

    @cached_property
    def _study(self) -> Any:
        """It is made with the first batch, when a scenario file's classes have been imported."""
        definitions = self._classes.definitions
        return ray.put(Study(uuid.uuid4().hex, _native.VERSION, os.getcwd(), definitions))

    def __call__(self, jobs: list[str], inputs: list[os.PathLike[str]]) -> Iterator[str]:
        for name in {os.fspath(path) for path in inputs} - self._digests.keys():
            self._digests[name] = _digest(name)
        tasks = [self._task.remote(self._study, self._digests.copy(), job) for job in jobs]
        try:
            # In order, so that the first error is the one that a local run has.
            for task in tasks:
                yield _outcome(task)
        except BaseException:
            for task in tasks:
                ray.cancel(task)
            raise


def _outcome(task: Any) -> str:
    while not ray.wait([task], timeout=POLL_S)[0]:
        pass
    return str(ray.get(task))


def _digest(name: str) -> str:
    """A checksum of an input. A built-in model's or GPU's name is no file, and has none."""
    path = Path(name, "config.json") if os.path.isdir(name) else Path(name)
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class WorkerState(NamedTuple):
    """What a worker keeps between the jobs of one study."""

    worker: _native.Worker
    checked_inputs: set[str]


_latest: dict[str, WorkerState] = {}
"""This worker's state, by the id of its latest study."""


def run_job(study: Study, digests: dict[str, str], job: str) -> str:
    """Runs on a worker."""
    if study.version != _native.VERSION:
        raise InputError(f"a node has dryserve {_native.VERSION}; install {study.version} on all")
    if study.id not in _latest:
        _latest.clear()
        _latest[study.id] = WorkerState(_native.Worker(study.definitions), set())
    state = _latest[study.id]
    with chdir(study.folder if os.path.isdir(study.folder) else "."):
        for name in sorted(digests.keys() - state.checked_inputs):
            if _digest(name) != digests[name]:
                raise InputError(f"{name} is missing or differs on a node; all must see one file")
            state.checked_inputs.add(name)
        try:
            return state.worker.run(job)
        except KeyboardInterrupt:
            _latest.clear()
            raise
