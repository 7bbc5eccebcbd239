"""Describes policies' classes to the native module, each under a name of its own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from . import _native
from ._errors import InputError
from ._imports import Origin, fingerprint, import_class, origin_of
from ._policy import Policy
from ._types import Using

OPTIONAL_HOOKS = ("prefilled", "idle", "output_room", "repeats", "skip")
VLLM_INTERFACE = "vllm.v1.core.sched.interface"


class Definition(NamedTuple):
    """All that the native module reads of a class."""

    name: str
    import_path: str
    absolute_import_path: str
    fingerprint: str
    is_vllm: bool
    factory: Callable[..., object]
    options: list[tuple[str, object]]
    trials: dict[str, list[str]]
    promises: list[str]
    max_idle: float
    admission_control: bool
    discards_preempted_output: bool
    hooks: list[str]
    needs_overlap: bool


class Classes:
    """The classes that one call names."""

    def __init__(self) -> None:
        self._known: dict[type, Definition] = {}

    @property
    def definitions(self) -> list[Definition]:
        return list(self._known.values())

    def spec(self, policy: object) -> str:
        """What `--policy` would be for a name, a class, or either with options."""
        if isinstance(policy, str):
            return policy
        if not isinstance(policy, Using):
            return self._definition(policy).name
        spec = self.spec(policy.policy)
        for key, value in policy.options.items():
            separator = "," if ":" in spec else ":"
            spec += f"{separator}{key}={_option_text(value)}"
        return spec

    def load(self, import_path: str) -> Definition:
        """Imports `module.Class`. The native module calls it wherever it meets such a name."""
        return self._definition(import_class(import_path))

    def _definition(self, cls: object) -> Definition:
        if not isinstance(cls, type):
            raise InputError(f"a policy is a name or a class, not the object {cls!r}")
        if cls not in self._known:
            self._known[cls] = _define(cls, self._free_name(cls.__name__))
        return self._known[cls]

    def _free_name(self, wanted: str) -> str:
        """Names ignore letter case, and a class must not hide a built-in policy or another."""
        taken = set(_native.built_in())
        taken.update(known.name.lower() for known in self._known.values())
        name = wanted
        number = 1
        while name.lower() in taken:
            number += 1
            name = f"{wanted}_{number}"
        return name


def _option_text(value: object) -> str:
    """Python's `None`, `True` and `False` are in lower case on the command line."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _define(cls: type, name: str) -> Definition:
    factory: Callable[..., object] = cls
    options: list[tuple[str, object]] = []
    hooks: list[str] = []
    needs_overlap = False
    if issubclass(cls, Policy):
        if cls.__abstractmethods__:
            raise InputError(f"`{name}` must define {', '.join(sorted(cls.__abstractmethods__))}")
        options = _options(cls)
        hooks = [hook for hook in OPTIONAL_HOOKS if getattr(cls, hook) is not getattr(Policy, hook)]
    elif any(base.__module__ == VLLM_INTERFACE for base in cls.__mro__):
        from . import _vllm

        factory = partial(_vllm.Driver, cls)
        needs_overlap = _vllm.is_async(cls)
    else:
        raise InputError(f"`{name}` must subclass dryserve.Policy or vLLM's Scheduler")

    def declared(attribute: str) -> Any:
        """A scheduler of vLLM's may have a policy's class attributes too."""
        return getattr(cls, attribute, getattr(Policy, attribute))

    promises = declared("promises")
    trials = {}
    for key, values in declared("trials").items():
        trials[key] = [_option_text(value) for value in values]
    origin = origin_of(cls) or Origin(name, name)
    return Definition(
        name=name,
        import_path=origin.import_path,
        absolute_import_path=origin.absolute_import_path,
        fingerprint=fingerprint(cls),
        is_vllm=not issubclass(cls, Policy),
        factory=factory,
        options=options,
        trials=trials,
        promises=[promises] if isinstance(promises, str) else list(promises),
        max_idle=declared("max_idle"),
        admission_control=declared("admission_control"),
        discards_preempted_output=declared("discards_preempted_output"),
        hooks=hooks,
        needs_overlap=needs_overlap,
    )


def _options(cls: type) -> list[tuple[str, object]]:
    """The arguments of `__init__` after the engine that have a plain default, with that default."""
    from inspect import signature

    options: list[tuple[str, object]] = []
    for argument in list(signature(cls).parameters.values())[1:]:
        if isinstance(argument.default, int | float | str):
            options.append((argument.name, argument.default))
    return options
