"""From a command's arguments in Python to a call of the native module."""

from __future__ import annotations

import functools
import json
import keyword
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from . import _native
from ._classes import Classes, Definition
from ._errors import InputError
from ._policy import Policy
from ._types import Using

P = ParamSpec("P")
R = TypeVar("R")

RunsJobs = Callable[[list[str], list[os.PathLike[str]]], Iterator[str]]
"""Takes jobs as JSON and the files that they read, and gives their outcomes in order."""


class Call(NamedTuple):
    """All that the native module reads of a call."""

    command: str
    scenario_file: str | None
    arguments: list[str]
    keywords: str
    definitions: list[Definition]
    loader: Callable[[str], Definition]
    cluster: RunsJobs | None


def parameter_name(key: str) -> str:
    """`class_` stands for the key `class`, which is a word of Python's."""
    return f"{key}_" if keyword.iskeyword(key) else key


def accepts_any_spelling(command: Callable[P, R]) -> Callable[P, R]:
    """Lets a command take keys as a scenario file does, and name the nearest to a wrong one."""

    @functools.wraps(command)
    def respelled(*arguments: Any, **keywords: Any) -> R:
        canonical: dict[str, Any] = {}
        for name, value in keywords.items():
            if name not in (command.__kwdefaults__ or {}):
                key = _native.canonical_key(command.__name__, name.removesuffix("_"))
                name = parameter_name(key)
            if name in canonical:
                raise InputError(f"`{name}` is set twice; remove one")
            canonical[name] = value
        return command(*arguments, **canonical)

    return respelled


def call(command: str, parameters: Mapping[str, Any]) -> _native.Report:
    """Runs `command`. `parameters` are those of its function, by name."""
    keywords = {name: value for name, value in parameters.items() if value is not None}
    classes = Classes()
    scenario_file = _path(keywords.pop("scenario")) if "scenario" in keywords else None
    arguments = _take_arguments(command, keywords, classes)
    cluster = _cluster(keywords.pop("executor", "local"), keywords, classes)
    plain = {name.removesuffix("_"): _plain(value, classes) for name, value in keywords.items()}
    return _native.call(
        Call(
            command=command,
            scenario_file=scenario_file,
            arguments=arguments,
            keywords=json.dumps(plain),
            definitions=classes.definitions,
            loader=classes.load,
            cluster=cluster,
        )
    )


def _take_arguments(command: str, keywords: dict[str, Any], classes: Classes) -> list[str]:
    """Removes the positional arguments that are no scenario file, and returns them as text."""
    match command:
        case "inspect":
            return [_path(file) for file in keywords.pop("files")]
        case "replay":
            return [_path(keywords.pop("case", None))]
        case "validate":
            return [_path(keywords.pop("points", None))]
        case "policies":
            return [classes.spec(name) for name in keywords.pop("names")]
        case _:
            return []


def _cluster(executor: object, keywords: Mapping[str, Any], classes: Classes) -> RunsJobs | None:
    if executor == "local":
        return None
    if executor != "ray":
        raise InputError(f'executor must be "local" or "ray", not {executor!r}')
    if "jobs" in keywords:
        raise InputError("`jobs` counts local threads; on Ray, the cluster's CPUs decide")
    from ._ray import Cluster

    return Cluster(classes)


def _path(file: object) -> str:
    if not isinstance(file, str | os.PathLike):
        raise InputError(f"{file!r} is no file name; give options by keyword, as in policy=...")
    return os.path.expanduser(file)


def _plain(value: object, classes: Classes) -> object:
    """`value` in the types of JSON. A class becomes its name, and is added to `classes`."""
    if isinstance(value, type | Using | Policy):
        return classes.spec(value)
    if isinstance(value, os.PathLike):
        return _path(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item, classes) for key, item in value.items()}
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return _plain(value.tolist(), classes)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(item, classes) for item in value]
    raise InputError(f"a {type(value).__name__} is no option's value; a trace is a file's name")
