"""A worker process, and the pipes on which the server calls the methods of its `ModelService`."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from lfm_spark.errors import LFMError
from lfm_spark.serving.http.service import ModelService
from lfm_spark.serving.recommender import Recommender

T = TypeVar("T")
RecommenderLoader = Callable[[], Recommender]  # must be picklable

# A request releases the GIL dozens of times, and waits up to this long for it each time while a reload runs.
_SWITCH_INTERVAL_SECONDS = 0.0001


def _create_exit_error() -> LFMError:
    return LFMError("A worker process has exited. Check that there is enough memory, or lower --workers.")


async def _wait_until_readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    loop.add_reader(descriptor, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(descriptor)
        os.set_blocking(descriptor, True)  # uvloop has cleared it, and `Connection` needs it for large messages


def _convert_error(error: Exception) -> LFMError:
    """Return an error that can be pickled. An unexpected one loses its message, which may quote a user's id."""
    if isinstance(error, LFMError):
        return error
    if isinstance(error, OSError | MemoryError):
        return LFMError(repr(error))
    return LFMError(f"{type(error).__name__}, raised at\n{''.join(traceback.format_tb(error.__traceback__))}")


def _answer_calls(connection: Connection, service: ModelService) -> None:
    """Send the result or the error of each call that arrives, until the server closes the pipe or exits."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                result = method(service, *arguments)
            except Exception as error:
                result = _convert_error(error)
            connection.send(result)


def _run_worker(load_recommender: RecommenderLoader, requests: Connection, control: Connection) -> None:
    """Load the model, send its status or the error on `control`, and then answer both pipes."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # sent to the process group, before the server has drained
        signal.signal(signal_number, signal.SIG_IGN)
    from lfm_spark.kernels.jit import limit_blas_threads

    with limit_blas_threads():
        try:
            service = ModelService(load_recommender(), datetime.now(UTC))
        except Exception as error:
            control.send(_convert_error(error))
            return
        gc.collect()
        gc.freeze()  # a full collection of the imported modules would pause a request for 100 ms
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        control.send(service.get_status())
        threading.Thread(target=_answer_calls, args=(control, service), daemon=True).start()
        _answer_calls(requests, service)


@dataclass(frozen=True)
class Channel:
    """The server's end of a pipe to one thread of a worker. It carries one call at a time."""

    connection: Connection

    def receive_result(self) -> Any:
        """Block until the worker has answered, and return its result or raise its error."""
        try:
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            raise _create_exit_error() from None
        if isinstance(result, LFMError):
            raise result
        return result

    async def call_method(self, method: Callable[..., T], *arguments: Any) -> T:
        """Call a `method` of `ModelService` in the worker, without blocking the event loop while it runs."""
        with contextlib.suppress(ConnectionError):  # `receive_result` reports it
            self.connection.send((method, arguments))
        await _wait_until_readable(self.connection.fileno())
        return self.receive_result()


@dataclass(frozen=True)
class Worker:
    requests: Channel
    control: Channel  # its first message is the `LoadStatus` of the initial load
    sentinel: int  # a file descriptor that becomes readable when the process exits

    async def raise_on_exit(self) -> None:
        await _wait_until_readable(self.sentinel)
        raise _create_exit_error()


@contextlib.contextmanager
def start_worker(load_recommender: RecommenderLoader) -> Iterator[Worker]:
    """Run a worker process during the block. It is then killed, since it has nothing to save."""
    context = multiprocessing.get_context("spawn")  # Arrow's and BLAS's threads do not survive a fork
    requests, child_requests = context.Pipe()
    control, child_control = context.Pipe()
    process = context.Process(target=_run_worker, args=(load_recommender, child_requests, child_control))
    with requests, control:
        with child_requests, child_control:
            process.start()
        try:
            yield Worker(Channel(requests), Channel(control), process.sentinel)
        finally:
            process.kill()
            process.join()
