"""The life cycle of `lfm serve`: check the address, load the model, listen, reload, and stop on a signal."""

from __future__ import annotations

import asyncio
import errno
import gc
import logging
import os
import signal
import socket
import sys
from dataclasses import dataclass
from functools import partial

import uvicorn

from lfm_spark.config.schema import Settings
from lfm_spark.errors import InputError
from lfm_spark.serving.http.app import create_app
from lfm_spark.serving.http.guard import TOKEN_VARIABLE, is_loopback
from lfm_spark.serving.http.pool import WorkerPool, start_pool
from lfm_spark.serving.recommender import load_recommender

log = logging.getLogger("lfm")

_KEEP_ALIVE_SECONDS = 75  # longer than the 60 after which load balancers commonly close an idle connection
_SHUTDOWN_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class ServerOptions:
    """The fields are named after the options of `lfm serve`."""

    model: str
    host: str
    port: int
    workers: int
    reload_seconds: float


def _read_token(host: str) -> bytes | None:
    """Return the bearer token from the environment. Only a loopback `host` may have none."""
    if TOKEN_VARIABLE not in os.environ:
        if is_loopback(host):
            return None
        raise InputError(
            f"--host {host!r} is not a loopback address, so requests need a bearer token. "
            f"Set the environment variable {TOKEN_VARIABLE} to a long random string."
        )
    if token := os.environ[TOKEN_VARIABLE].strip():
        return os.fsencode(token)
    raise InputError(f"The environment variable {TOKEN_VARIABLE} is empty. Set it to a long random string.")


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use. Stop the process that has it, or give another --port.") from None
        raise InputError(f"Cannot listen on {host!r}: {error.strerror}. Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


async def _serve_and_reload(
    server: uvicorn.Server, listener: socket.socket, pool: WorkerPool, reload_seconds: float
) -> None:
    """Serve until a signal arrives or a worker exits, and then finish the requests in progress."""
    background = asyncio.create_task(pool.run_workers(reload_seconds))
    background.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listener])
    background.result()  # reached only if no signal has ended the process


def run_server(options: ServerOptions, overrides: Settings) -> None:
    """Serve `options.model`, with `overrides` of its rules. SIGTERM and SIGINT exit with status 0."""
    token = _read_token(options.host)
    _open_listener(options.host, options.port).close()  # fail before the load, but accept no connection during it
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has drained
        signal.signal(signal_number, lambda *_: sys.exit(0))
    load_model = partial(load_recommender, options.model, overrides)
    with start_pool(load_model, options.workers) as pool, _open_listener(options.host, options.port) as listener:
        config = uvicorn.Config(
            create_app(pool, token),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,  # URLs contain user ids
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        gc.freeze()
        host = f"[{options.host}]" if ":" in options.host else options.host
        log.info(f"serving run {pool.status.run_id} on http://{host}:{listener.getsockname()[1]}")
        with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
            runner.run(_serve_and_reload(uvicorn.Server(config), listener, pool, options.reload_seconds))
