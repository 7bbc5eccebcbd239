"""Makes the `time` module tell simulated time, to the one thread that runs a real scheduler."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

_NAMES = [name + unit for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")]
_REAL: dict[str, Callable[[], float]] = {name: getattr(time, name) for name in _NAMES}
_lock = threading.RLock()
_thread = threading.local()


def _stand_in(name: str) -> Callable[[], float]:
    def read() -> float:
        now: float | None = getattr(_thread, "now", None)
        if now is None:
            return _REAL[name]()
        return round(now * 1e9) if name.endswith("_ns") else now

    return read


_SIMULATED = {name: _stand_in(name) for name in _NAMES}


class Binding(NamedTuple):
    """A module's variable `alias`, which holds the function `name` of `time`."""

    namespace: dict[str, Any]
    alias: str
    name: str


class Clock:
    """The clocks that a class can reach: `time`'s own, and those that its modules imported."""

    def __init__(self, cls: type) -> None:
        modules = {sys.modules.get(base.__module__) for base in cls.__mro__} | {time}
        self._bindings: list[Binding] = []
        for module in filter(None, modules):
            for alias, value in vars(module).items():
                for name in _NAMES:
                    if value is _REAL[name] or value is _SIMULATED[name]:
                        self._bindings.append(Binding(vars(module), alias, name))

    @contextmanager
    def at(self, now: float) -> Iterator[None]:
        """While this lasts, they all read `now` on this thread."""
        with _lock:
            _thread.now = now
            self._bind(_SIMULATED)
            try:
                yield
            finally:
                self._bind(_REAL)
                _thread.now = None

    def _bind(self, clocks: dict[str, Callable[[], float]]) -> None:
        for namespace, alias, name in self._bindings:
            namespace[alias] = clocks[name]
