"""Dispatching requests to idle workers, and reloading the workers' models."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from lfm_spark.errors import LFMError
from lfm_spark.serving.http.service import LoadStatus, ModelService, Parameters
from lfm_spark.serving.http.worker import RecommenderLoader, Worker, start_worker

log = logging.getLogger("lfm")

_MAX_BATCH_SIZE = 32

# A method of `ModelService` that answers a list of requests.
Handler = Callable[[ModelService, list[Parameters]], list[bytes]]


class _PendingRequest(NamedTuple):
    handler: Handler
    parameters: Parameters
    response: asyncio.Future[bytes]


async def _answer_batch(worker: Worker, batch: list[_PendingRequest]) -> None:
    """Resolve each response. If a batch fails, retry its requests singly, so that only the invalid ones fail."""
    try:
        bodies = await worker.requests.call_method(batch[0].handler, [request.parameters for request in batch])
    except LFMError as error:
        if len(batch) == 1:
            batch[0].response.set_exception(error)
            return
        for request in batch:
            await _answer_batch(worker, [request])
    else:
        for request, body in zip(batch, bodies, strict=True):
            request.response.set_result(body)


@dataclass
class WorkerPool:
    """An idle worker takes all waiting requests as one batch. None waits for a batch to fill."""

    workers: list[Worker]
    status: LoadStatus  # of the worker that loaded least recently
    reload_error: str | None = None
    queue: asyncio.Queue[_PendingRequest] = field(default_factory=asyncio.Queue)

    async def submit_request(self, handler: Handler, parameters: Parameters) -> bytes:
        """Return the body of the response, or raise the worker's error."""
        response = asyncio.get_running_loop().create_future()
        self.queue.put_nowait(_PendingRequest(handler, parameters, response))
        return await response

    async def _dispatch_requests(self, worker: Worker) -> None:
        while True:
            requests = [await self.queue.get()]
            requests += [self.queue.get_nowait() for _ in range(min(self.queue.qsize(), _MAX_BATCH_SIZE - 1))]
            for handler in {request.handler for request in requests}:
                await _answer_batch(worker, [request for request in requests if request.handler is handler])

    async def _reload_models(self) -> None:
        """Reload what has changed, in one worker at a time, which bounds the memory and CPU that a reload takes."""
        try:
            statuses = [await worker.control.call_method(ModelService.reload_model) for worker in self.workers]
        except LFMError as error:
            if str(error) != self.reload_error:
                log.warning(f"reload failed, so run {self.status.run_id} stays in use: {error}")
            self.reload_error = str(error)
            return
        self.reload_error = None
        if (status := min(statuses)) != self.status:
            self.status = status
            log.info(f"reloaded run {status.run_id}")

    async def _reload_periodically(self, interval_seconds: float) -> None:
        while True:
            await asyncio.sleep(interval_seconds)
            await self._reload_models()

    async def run_workers(self, reload_seconds: float) -> None:
        """Dispatch requests and reloads until this is cancelled. Raise LFMError if a worker exits."""
        await asyncio.gather(
            self._reload_periodically(reload_seconds),
            *(self._dispatch_requests(worker) for worker in self.workers),
            *(worker.raise_on_exit() for worker in self.workers),
        )


@contextmanager
def start_pool(load_recommender: RecommenderLoader, worker_count: int) -> Iterator[WorkerPool]:
    """Start the workers and wait until each has loaded the model. Raise the error of one that cannot."""
    with ExitStack() as exit_stack:
        workers = [exit_stack.enter_context(start_worker(load_recommender)) for _ in range(worker_count)]
        yield WorkerPool(workers, min(worker.control.receive_result() for worker in workers))
