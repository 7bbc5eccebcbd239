"""Does for one scheduler what vLLM's engine core and workers would. The native module calls it."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from .build import build
from .clock import Clock

POSITION_BITS = 32
"""A token's id is its segment's number and then its position, so equal text has equal ids."""

Entry = tuple[int, int, int, int, bool, Any]
"""A request's id, computed tokens, tokens, drafts, whether it is admitted, and its new pages."""


class Batch(NamedTuple):
    """A `SchedulerOutput`, with the state that it leaves."""

    entries: list[Entry]
    total_tokens: int
    finished: list[int]
    preempted: list[int]
    running: int
    waiting: int
    free_pages: int


class Driver:
    """One rank's scheduler."""

    def __init__(
        self, cls: type, settings: dict[str, str], pages: int, windows: list[int | None]
    ) -> None:
        self._clock = Clock(cls)
        with self._clock.at(0.0):
            self._scheduler, self._hasher = build(cls, settings, pages, windows)
        self._no_pages: list[list[int]] = [[] for _ in windows]
        # With async scheduling, the scheduler books drafts by itself.
        drafts = settings["async_scheduling"] == "false" and settings["spec_method"] != "none"
        self._drafts = int(settings["num_speculative_tokens"]) if drafts else 0
        self._in_flight: deque[Any] = deque()
        self._next_token: dict[str, int] = {}
        self._last_arrival = -math.inf

    def schedule(
        self, now: float, arrivals: list[dict[str, Any]], aborts: list[int]
    ) -> tuple[Batch, bool]:
        """Takes the news and chooses a batch. Also returns whether any work is left."""
        scheduler = self._scheduler
        with self._clock.at(now):
            for arrival in arrivals:
                scheduler.add_request(self._request(**arrival))
            for aborted in aborts:
                scheduler.finish_requests([str(aborted)], RequestStatus.FINISHED_ABORTED)
            output = scheduler.schedule()
        self._in_flight.append(output)
        for finished in output.finished_req_ids:
            self._next_token.pop(finished, None)
        running, waiting = scheduler.get_request_counts()
        has_work, free_pages = self._state()
        batch = Batch(
            entries=self._entries(output),
            total_tokens=output.total_num_scheduled_tokens,
            finished=sorted(map(int, output.finished_req_ids)),
            preempted=sorted(map(int, output.preempted_req_ids or ())),
            running=running,
            waiting=waiting,
            free_pages=free_pages,
        )
        return batch, has_work

    def update(self, now: float, samples: list[tuple[int, int, bool]]) -> tuple[bool, int]:
        """Applies the oldest batch, given who got how many tokens and whether the last stops."""
        scheduler, output = self._scheduler, self._in_flight.popleft()
        tokens = {str(id): self._sample(str(id), count, stops) for id, count, stops in samples}
        ids = list(output.num_scheduled_tokens)
        result = ModelRunnerOutput(
            req_ids=ids,
            req_id_to_index={id: index for index, id in enumerate(ids)},
            sampled_token_ids=[tokens.get(id, []) for id in ids],
        )
        with self._clock.at(now):
            scheduler.update_from_output(output, result)
            if self._drafts and ids:
                drafts = [[0] * self._drafts for _ in ids]
                scheduler.update_draft_token_ids(DraftTokenIds(ids, drafts))
        return self._state()

    def _state(self) -> tuple[bool, int]:
        pool = self._scheduler.kv_cache_manager.block_pool
        return bool(self._scheduler.has_requests()), pool.get_num_free_blocks()

    def _request(
        self,
        id: int,
        sent: float,
        prompt_len: int,
        max_tokens: int,
        priority: int,
        segments: list[tuple[int, int]],
    ) -> Any:
        prompt: list[int] = []
        for number, end in segments:
            base = number << POSITION_BITS
            prompt += range(base + len(prompt), base + min(end, prompt_len))
        self._next_token[str(id)] = (segments[-1][0] << POSITION_BITS) + prompt_len
        # vLLM orders by arrival time, and no real clock stamps two requests alike.
        self._last_arrival = max(sent, math.nextafter(self._last_arrival, math.inf))
        return Request(
            request_id=str(id),
            prompt_token_ids=prompt,
            sampling_params=SamplingParams(max_tokens=max_tokens),
            pooling_params=None,
            arrival_time=self._last_arrival,
            priority=priority,
            block_hasher=self._hasher,
        )

    def _sample(self, id: str, count: int, stops: bool) -> list[int]:
        first = self._next_token[id]
        self._next_token[id] = first + count
        request = self._scheduler.requests.get(id)
        if stops and request is not None:
            # Only now, so that the scheduler cannot read an answer's length off its stop token.
            request.sampling_params.stop_token_ids = [first + count - 1]
        return list(range(first, first + count))

    def _entries(self, output: Any) -> list[Entry]:
        cached, drafts = output.scheduled_cached_reqs, output.scheduled_spec_decode_tokens
        columns = zip(cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True)
        rows = {id: (start, id in cached.resumed_req_ids, pages) for id, start, pages in columns}
        for new in output.scheduled_new_reqs:
            rows[new.req_id] = (new.num_computed_tokens, True, new.block_ids)
        entries = []
        for id, tokens in output.num_scheduled_tokens.items():
            start, admitted, pages = rows[id]
            drafted = len(drafts.get(id, ()))
            entries.append((int(id), start, tokens, drafted, admitted, pages or self._no_pages))
        return entries
