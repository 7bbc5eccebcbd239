"""The commands. Each takes an optional scenario file, and that file's keys as keywords.

`dryserve COMMAND --help` lists the keys. A list repeats a flag, a dict gives `KEY=VALUE`s, and
None leaves a key unset.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from . import _native
from ._classes import Classes, Definition
from ._errors import InputError
from ._policy import Using
from ._results import Comparison, File, Result, Run

Executor = Literal["local", "ray"]


class Call(NamedTuple):
    """All that the native module reads of a call."""

    command: str
    files: list[str]
    keys: str
    definitions: list[Definition]
    remote: Callable[[list[str], list[os.PathLike[str]]], list[str]] | None


def run(scenario: File | None = None, /, **keys: object) -> Run:
    """Simulates one policy on a workload."""
    return Run(_call("run", [scenario], keys))


def compare(scenario: File | None = None, /, **keys: object) -> Comparison:
    """Simulates each of the policies in `policy` on the same requests."""
    return Comparison(_call("compare", [scenario], keys))


def sweep(
    scenario: File | None = None, /, *, executor: Executor = "local", **keys: object
) -> Result:
    """Simulates a grid of settings, such as `vary={"request_rate": [5, 10, 20]}`."""
    return Result(_call("sweep", [scenario], keys, executor))


def plan(
    scenario: File | None = None, /, *, executor: Executor = "local", **keys: object
) -> Result:
    """Finds the cheapest fleet that meets the targets in `slo`."""
    return Result(_call("plan", [scenario], keys, executor))


def check(scenario: File | None = None, /, **keys: object) -> Result:
    """Property-tests a policy's batches and shrinks a failure, or audits recorded `steps`."""
    return Result(_call("check", [scenario], keys))


def inspect(*files: File, **keys: object) -> Result:
    """Describes a trace, an engine's log, metrics scrapes or a benchmark's result."""
    return Result(_call("inspect", files, keys))


def _call(
    command: str,
    files: Iterable[object],
    keys: Mapping[str, object],
    executor: Executor = "local",
) -> _native.Answer:
    # `class_` stands for the key that is a Python keyword.
    keys = {key.removesuffix("_"): value for key, value in keys.items() if value is not None}
    classes, remote = Classes(), None
    if "policy" in keys:
        given = keys["policy"]
        several = isinstance(given, list | tuple) and not isinstance(given, Using)
        policies: Any = given if several else [given]
        keys["policy"] = [classes.spec(policy) for policy in policies]
    if executor == "ray":
        if "jobs" in keys:
            raise InputError("`jobs` counts local threads; on Ray, the cluster's CPUs decide")
        from ._ray import Cluster

        remote = Cluster(classes.definitions)
    elif executor != "local":
        raise InputError(f'executor must be "local" or "ray", not {executor!r}')
    paths = [_path(file) for file in files if file is not None]
    return _native.call(Call(command, paths, json.dumps(_plain(keys)), classes.definitions, remote))


def _path(file: object) -> str:
    if not isinstance(file, str | os.PathLike):
        raise InputError(f"{file!r} is no file name; give options by keyword, as in policy=...")
    return os.path.expanduser(file)


def _plain(value: object) -> object:
    """`value` in the types of JSON."""
    if isinstance(value, os.PathLike):
        return _path(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return _plain(value.tolist())
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    raise InputError(f"a {type(value).__name__} is no option's value; a trace is a file's name")
