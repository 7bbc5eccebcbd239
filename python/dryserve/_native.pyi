from collections.abc import Callable
from os import PathLike
from typing import Literal, final

from ._call import Call
from ._classes import Definition

__all__ = [
    "VERSION",
    "Batcher",
    "Engine",
    "Report",
    "Sequence",
    "Step",
    "Worker",
    "built_in",
    "call",
    "canonical_key",
    "main",
    "settings_json",
]

VERSION: str

@final
class Engine:
    """The limits of one rank. A policy that exceeds one fails `check`."""

    @property
    def max_num_seqs(self) -> int:
        """The most requests in one batch."""
    @property
    def max_num_batched_tokens(self) -> int:
        """The token budget of one batch."""
    @property
    def max_model_len(self) -> int:
        """The longest prompt plus output that is served, in tokens."""
    @property
    def page_size(self) -> int:
        """The tokens in one page (block) of KV cache."""
    @property
    def total_pages(self) -> int:
        """The pages of KV cache that requests can hold."""
    @property
    def overlap(self) -> bool:
        """Async scheduling: whether a batch is built before the last one's tokens are known."""
    @property
    def ttft_target(self) -> float | None:
        """The loosest TTFT target that `slo` sets, in seconds."""
    @property
    def tpot_target(self) -> float | None:
        """The loosest TPOT target that `slo` sets, in seconds."""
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
    def id(self) -> int:
        """Its row in `Run.requests`, counted from 0."""
    @property
    def prompt_len(self) -> int:
        """The tokens of its prompt."""
    @property
    def max_tokens(self) -> int:
        """The output limit that it declared, or the load's longest if the load declares none."""
    @property
    def tenant(self) -> int:
        """The number of the tenant that sent it, for fairness between tenants."""
    @property
    def priority(self) -> int:
        """Lower is more urgent."""
    @property
    def order(self) -> int:
        """Its place in the order of arrival at this replica."""
    @property
    def sent(self) -> float:
        """When its client sent it."""
    @property
    def ttft_target(self) -> float | None:
        """The TTFT target of its class, or else the loosest that `slo` sets."""
    @property
    def tpot_target(self) -> float | None:
        """The TPOT target of its class, or else the loosest that `slo` sets."""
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
    def first_token(self) -> float | None:
        """When its first output token came, if it has."""
    @property
    def is_running(self) -> bool:
        """Whether it holds pages."""
    @property
    def status(self) -> Literal["new", "preempted", "prefilling", "decoding", "finished"]:
        """Where it stands. A request that is "new" or "preempted" is waiting."""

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
    def scheduled_tokens(self) -> int:
        """The tokens in the batch so far."""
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
        """Pads every prefill chunk of the batch to so many tokens."""
    def wake_at(self, time: float) -> None:
        """Asks for another pass then, should this batch be empty and nothing arrive before."""

@final
class Batcher:
    """The running requests and a batch's limits. A policy built on it decides who comes next."""

    def __new__(cls, engine: Engine) -> Batcher:
        """Starts with no requests, and takes its limits from `engine`."""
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
class Report:
    @property
    def messages(self) -> list[str]: ...
    def json(self) -> str: ...
    def text(self) -> str: ...
    def passed(self) -> bool: ...
    def runs(self) -> list[Report]: ...
    def files(self) -> dict[str, bytes]: ...
    def save(self, folder: str | PathLike[str]) -> None: ...
    def requests(self) -> dict[str, list[object]]: ...
    def steps(self) -> dict[str, list[object]]: ...

@final
class Worker:
    def __new__(cls, definitions: list[Definition]) -> Worker: ...
    def run(self, job: str) -> str: ...

def built_in() -> list[str]: ...
def call(call: Call) -> Report: ...
def canonical_key(command: str, keyword: str) -> str: ...
def main(args: list[str], loader: Callable[[str], Definition]) -> int: ...
def settings_json(command: str) -> str: ...
