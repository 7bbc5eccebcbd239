from os import PathLike
from typing import Literal, final

from ._classes import Definition
from ._commands import Call

__all__ = [
    "VERSION",
    "Answer",
    "Batcher",
    "Engine",
    "Sequence",
    "Served",
    "Step",
    "Worker",
    "built_in",
    "call",
    "main",
]

VERSION: str

@final
class Engine:
    """The limits of one rank. A policy that exceeds one fails `check`."""

    @property
    def max_num_seqs(self) -> int: ...
    @property
    def max_num_batched_tokens(self) -> int: ...
    @property
    def max_model_len(self) -> int: ...
    @property
    def page_size(self) -> int: ...
    @property
    def total_pages(self) -> int: ...
    @property
    def overlap(self) -> bool:
        """Whether the next batch is scheduled before the last one's tokens are known."""
    def step_time(
        self, *, prefill_tokens: int = 0, decodes: int = 0, mean_context: int = 0
    ) -> float:
        """The seconds of a step with one new prompt, and decodes with that mean context."""

@final
class Sequence:
    """All that a policy may know of a request. Its true output length is not here.

    A request is one object for life. Times are in seconds. The attributes from `generated` on are
    its progress, which can be read in `add`, `remove`, `prefilled` and `schedule`. Once it has
    ended, they stay as they were just before.
    """

    @property
    def id(self) -> int: ...
    @property
    def prompt_len(self) -> int: ...
    @property
    def max_tokens(self) -> int:
        """The output limit that it declared, or the load's longest if the load declares none."""
    @property
    def tenant(self) -> int: ...
    @property
    def priority(self) -> int:
        """Lower is more urgent."""
    @property
    def order(self) -> int:
        """Its place in the order of arrival at this replica."""
    @property
    def sent(self) -> float: ...
    @property
    def ttft_target(self) -> float | None: ...
    @property
    def tpot_target(self) -> float | None: ...
    @property
    def generated(self) -> int:
        """Output tokens delivered so far."""
    @property
    def computed(self) -> int:
        """Tokens that are in the KV cache or scheduled to be."""
    @property
    def in_flight(self) -> int:
        """The part of `computed` that is in batches whose results are not yet applied."""
    @property
    def tokens(self) -> int:
        """Its prompt and its output so far."""
    @property
    def pending(self) -> int:
        """Tokens that are known or promised, and not yet scheduled."""
    @property
    def remaining(self) -> int:
        """Output tokens that its limit still allows."""
    @property
    def first_token(self) -> float | None: ...
    @property
    def is_running(self) -> bool:
        """Whether it holds pages."""
    @property
    def status(self) -> Literal["new", "preempted", "prefilling", "decoding", "finished"]: ...

@final
class Step:
    """One rank's batch, while it is being built. An operation succeeds whole or changes nothing."""

    @property
    def now(self) -> float:
        """The time, in seconds."""
    @property
    def free_pages(self) -> int:
        """Pages that nobody holds, cached ones included."""
    @property
    def scheduled_tokens(self) -> int: ...
    @property
    def preemptions(self) -> int:
        """How many requests this step has preempted."""
    @property
    def batch(self) -> list[tuple[Sequence, int]]:
        """The requests so far, with their tokens."""
    def pages_for(self, tokens: int) -> int:
        """The pages that a context of so many tokens takes."""
    def lookup(self, request: Sequence) -> int:
        """The leading tokens that it need not compute: for a waiting request, its prefix hit."""
    def runnable_tokens(self, request: Sequence) -> int:
        """The most tokens that it could run now. It is 0 if a batch in flight must return first."""
    def schedule(self, request: Sequence, tokens: int) -> bool:
        """Puts its next tokens in the batch, admitting it if it waits. False if pages lack."""
    def schedule_decodes(self, requests: list[Sequence]) -> int:
        """Gives a token to each request up to the first that is no plain decode. Counts them."""
    def unschedule(self, request: Sequence) -> int:
        """Takes it back out of the batch, and returns its tokens."""
    def preempt(self, request: Sequence) -> None:
        """Takes away a running request's pages. It keeps its output, and computes all again."""
    def drop(self, request: Sequence) -> None:
        """Gives up on it. The policy must forget it, since `remove` is not called."""
    def pad_rows(self, width: int) -> None:
        """Pads every context chunk of the batch to so many tokens."""
    def wake_at(self, time: float) -> None:
        """Asks for another pass then, should this batch be empty and nothing arrive before."""

@final
class Batcher:
    """The running requests and a batch's limits. A policy built on it decides who comes next."""

    def __new__(cls, engine: Engine) -> Batcher: ...
    @property
    def running(self) -> list[Sequence]:
        """The running requests, in order of admission."""
    def remove(self, request: Sequence) -> bool:
        """Forgets a request, and returns whether it was running."""
    def room(self, step: Step) -> int:
        """The tokens that the batch still has room for."""
    def continue_all(self, step: Step) -> None:
        """Schedules the running requests, oldest first, each with as many tokens as fit."""
    def continue_decodes(self, step: Step) -> None:
        """Schedules only the running requests that are decoding."""
    def run(self, step: Step, request: Sequence, most: int | None = None) -> int:
        """Schedules up to `most` tokens of one request, and returns how many it got.

        A waiting request is admitted if a place and pages are free and this step has preempted
        nobody. A running one that lacks pages preempts the newest, which may be itself.
        """
    def take_preempted(self) -> list[Sequence]:
        """The requests that it has preempted, oldest first, which the policy must queue again."""

@final
class Served:
    def answer(self) -> Answer: ...
    def requests(self) -> dict[str, list[object]]: ...
    def steps(self) -> dict[str, list[object]]: ...

@final
class Answer:
    @property
    def json(self) -> str: ...
    @property
    def text(self) -> str: ...
    @property
    def ok(self) -> bool: ...
    @property
    def runs(self) -> list[Served]: ...
    def files(self) -> list[tuple[str, bytes]]: ...
    def save(self, folder: str | PathLike[str]) -> None: ...

@final
class Worker:
    def __new__(cls, definitions: list[Definition]) -> Worker: ...
    def run(self, job: str) -> str: ...

def built_in() -> list[str]: ...
def call(call: Call) -> Answer: ...
def main(args: list[str], definitions: list[Definition]) -> int: ...
