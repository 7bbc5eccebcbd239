"""Gives classes the names by which the native registry knows them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from . import _native
from ._errors import InputError
from ._policy import Policy, Using

HOOKS = ("prefilled", "idle", "output_room", "repeats", "skip")
VLLM_INTERFACE = "vllm.v1.core.sched.interface"


class Definition(NamedTuple):
    """All that the native module reads of a class."""

    name: str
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
        """What `--policy` would be for a name, a class, `module.Class`, or one with options."""
        if isinstance(policy, Using):
            spec = self.spec(policy.policy)
            options = ",".join(f"{key}={_text(value)}" for key, value in policy.options.items())
            return spec + (("," if ":" in spec else ":") + options if options else "")
        if isinstance(policy, str):
            name, colon, options = policy.partition(":")
            return self.spec(_import(name)) + colon + options if "." in name else policy
        if not isinstance(policy, type):
            raise InputError(f"a policy is a name or a class, not the object {policy!r}")
        if policy not in self._known:
            self._known[policy] = _define(policy, self._free_name(policy.__name__))
        return self._known[policy].name

    def _free_name(self, wanted: str) -> str:
        """Names ignore letter case, and a class must not hide a built-in policy or another."""
        taken = {*_native.built_in(), *(known.name.lower() for known in self._known.values())}
        names = (wanted, *(f"{wanted}_{number}" for number in range(2, len(taken) + 2)))
        return next(name for name in names if name.lower() not in taken)


def _text(value: object) -> str:
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _import(name: str) -> object:
    import pkgutil

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"the policy `{name}` cannot be imported: {error}") from error


def _define(cls: type, name: str) -> Definition:
    factory: Callable[..., object]
    if issubclass(cls, Policy):
        if cls.__abstractmethods__:
            raise InputError(f"`{name}` must define {', '.join(sorted(cls.__abstractmethods__))}")
        factory, options, needs_overlap = cls, _options(cls), False
        hooks = [hook for hook in HOOKS if getattr(cls, hook) is not getattr(Policy, hook)]
    elif any(base.__module__ == VLLM_INTERFACE for base in cls.__mro__):
        from . import _vllm

        factory, options, hooks = partial(_vllm.Driver, cls), [], []
        needs_overlap = _vllm.is_async(cls)
    else:
        raise InputError(f"`{name}` must subclass dryserve.Policy or vLLM's Scheduler")

    def declared(key: str) -> Any:
        return getattr(cls, key, getattr(Policy, key))

    promises = declared("promises")
    return Definition(
        name=name,
        is_vllm=not issubclass(cls, Policy),
        factory=factory,
        options=options,
        trials={key: list(map(_text, values)) for key, values in declared("trials").items()},
        promises=[promises] if isinstance(promises, str) else list(promises),
        max_idle=declared("max_idle"),
        admission_control=declared("admission_control"),
        discards_preempted_output=declared("discards_preempted_output"),
        hooks=hooks,
        needs_overlap=needs_overlap,
    )


def _options(cls: type) -> list[tuple[str, object]]:
    from inspect import signature

    arguments = list(signature(cls).parameters.values())[1:]
    return [(a.name, a.default) for a in arguments if isinstance(a.default, int | float | str)]
