"""Taking a running request back to its last good token, at the cost of computing that one again.

vLLM's preemption does most of the work: it discards the steps in flight, and has the workers
forget the request. But it also frees the KV blocks, and gpt-oss's sliding-window layers are then
lost. So a rewound request keeps its blocks, and also its place among the running ones. There it
waits for no memory or admission, and an abort, a cache reset or a real preemption finds it like
any other. Only the workers must meet it anew.
"""

import time
from collections.abc import Callable
from typing import Any

from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.compat.engine import (
    EngineCoreEventType,
    NewRequestData,
    Request,
    RequestStatus,
    Scheduler,
    SchedulerOutput,
)


class Rewinder:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._rewound: set[Request] = set()
        """Those that have not been scheduled since."""
        compat.wrap(scheduler, "schedule", self._schedule)

    def rewind(self, request: Request) -> None:
        """Its next step will sample the token after the last one that the scheduler has."""
        if request.status != RequestStatus.RUNNING:  # Preempted for memory while its step ran.
            request.drop_stale_output = True
            return
        scheduler = self._scheduler
        vars(scheduler).update(_free_request_blocks=lambda request: None)
        try:
            scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
        finally:
            del vars(scheduler)["_free_request_blocks"]
        scheduler.waiting.remove_request(request)
        request.status = RequestStatus.RUNNING
        request.num_computed_tokens = request.num_tokens - 1
        if request.events:  # Statistics are on, and would count it as waiting from here on.
            request.record_event(EngineCoreEventType.SCHEDULED)
        self._rewound.add(request)

    def _schedule(
        self, stock: Callable[..., SchedulerOutput], *args: Any, **kwargs: Any
    ) -> SchedulerOutput:
        if not self._rewound:
            return stock(*args, **kwargs)
        for request in self._rewound:
            request.spec_token_ids = []  # They were drafted to follow the illegal token.
        step = stock(*args, **kwargs)
        for request in sorted(self._rewound):  # In one order on every rank.
            if request.request_id in step.scheduled_cached_reqs.req_ids:
                self._send_as_new(request, step)
            if request.request_id in step.num_scheduled_tokens or request.is_finished():
                self._rewound.remove(request)
        return step

    def _send_as_new(self, request: Request, step: SchedulerOutput) -> None:
        cached = step.scheduled_cached_reqs
        row = cached.req_ids.index(request.request_id)
        blocks = self._scheduler.kv_cache_manager.get_block_ids(request.request_id)
        new = NewRequestData.from_request(request, blocks, request._all_token_ids)
        new.num_computed_tokens = cached.num_computed_tokens[row]  # The request's has moved on.
        step.scheduled_new_reqs.append(new)
        for column in vars(cached).values():
            if isinstance(column, list):
                del column[row : row + 1]
