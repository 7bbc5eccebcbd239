"""The base class of policies that are written in Python."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import ClassVar

from ._native import Engine, Sequence, Step


class Policy(ABC):
    """Chooses the batches of one rank, on vLLM's engine and KV cache manager.

    dryserve makes an instance for each rank of each run, and passes the rank's `Engine`. Further
    arguments of `__init__` whose defaults are numbers, switches or text are the policy's options.
    """

    promises: ClassVar[Collection[str]] = ()
    """What the checker also holds it to, such as "never-preempts" or "bounded-wait=2"."""
    trials: ClassVar[Mapping[str, Collection[object]]] = {}
    """Options that `check` should vary, each with the values to try beside its default."""
    max_idle: ClassVar[float] = 0.0
    """The seconds for which it may leave the GPU idle while requests wait."""
    admission_control: ClassVar[bool] = False
    """Whether it may drop or reject requests that it could serve. If not, `check` fails it."""
    discards_preempted_output: ClassVar[bool] = False
    """Whether a request that is preempted while in a batch in flight loses that batch's token."""

    def __init__(self, engine: Engine) -> None:
        """Starts the policy of one rank. A subclass need not call this."""
        self.engine = engine

    @abstractmethod
    def add(self, request: Sequence) -> None:
        """Queues a new request. It is called just before the next `schedule`."""

    @abstractmethod
    def remove(self, request: Sequence) -> None:
        """Forgets a request that has finished or was aborted. It may be running or waiting."""

    @abstractmethod
    def schedule(self, step: Step) -> None:
        """Builds the next batch, by calling the operations of `step` or of a `Batcher`."""

    def prefilled(self, request: Sequence) -> None:
        """A request's prefill is done, and its first token since admission has come."""

    def idle(self) -> None:
        """Called when the engine has no request left, and goes to sleep."""

    def output_room(self, prompt_len: int, room: int) -> int:
        """The most output tokens that such a prompt can be given.

        `room` is the most that the KV cache allows. A request with a longer output is rejected.
        """
        return room

    def repeats(self) -> float:
        """For how many more passes it would repeat its last batch, which holds only decodes.

        It may assume that pages last and that no request arrives or ends, and may answer
        `math.inf`. Those passes are then fast-forwarded, and `check` tests that nothing changes.
        """
        return 0

    def skip(self, passes: int) -> None:
        """Moves its own counters as that many repeats would."""
