"""Latency of `lfm serve` under a constant load, across a reload: `python -m benchmarks.http_load [DATA SET]`.

The load is open-loop. Requests leave at the times of a Poisson process, whether or not earlier ones have been answered,
and each latency is measured from the scheduled time.
"""

import asyncio
import gc
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np
import psutil
import pyarrow.parquet as pq

from benchmarks import datasets
from benchmarks.commands import run_lfm
from benchmarks.processes import REPOSITORY_ROOT
from benchmarks.results import publish_table

REQUESTS_PER_SECOND = 500
DURATION_SECONDS = 40
RELOAD_WINDOW_SECONDS = 10  # the new model is published at its start, which is half way through the load
TIMEOUT_SECONDS = 10
MAX_CONNECTIONS = 128  # the wait for one counts as latency


class Sample(NamedTuple):
    seconds: float
    run_id: str | None  # None if the request failed


@dataclass
class Client:
    """A minimal HTTP/1.1 client. It opens a connection whenever all of its keep-alive connections are busy."""

    port: int
    idle_connections: deque[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = field(default_factory=deque)
    connection_limit: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_CONNECTIONS))

    async def fetch_run_id(self, user: object) -> str | None:
        """Request the list of `user`, and return its run id, or None unless it is a full, personal list."""
        if self.idle_connections:
            reader, writer = self.idle_connections.popleft()
        else:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(f"GET /recommendations?{urlencode({'user': user})} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        body = json.loads(await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0])))
        self.idle_connections.append((reader, writer))
        is_valid = head.startswith(b"HTTP/1.1 200") and len(body["items"]) == 10
        return body["run_id"] if is_valid and body["items"][0]["source"] != "popular" else None

    async def measure_request(self, user: object, scheduled_time: float) -> Sample:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), self.connection_limit:
                run_id = await self.fetch_run_id(user)
        except (OSError, EOFError, ValueError):
            run_id = None
        return Sample(time.perf_counter() - scheduled_time, run_id)


async def generate_load(
    port: int, users: list[object], offsets: np.ndarray, source: Path, target: Path
) -> list[Sample]:
    """Request each of `users` at its offset in seconds, and half way through move the model `source` to `target`."""
    client = Client(port)
    asyncio.get_running_loop().call_later(DURATION_SECONDS / 2, source.rename, target)
    start_time = time.perf_counter()
    tasks = []
    for user, offset in zip(users, offsets.tolist(), strict=True):
        await asyncio.sleep(start_time + offset - time.perf_counter())
        tasks.append(asyncio.create_task(client.measure_request(user, start_time + offset)))
    return [await task for task in tasks]


@contextmanager
def start_server(model_path: Path) -> Iterator[tuple[psutil.Process, int]]:
    """Run `lfm serve` with its defaults, and yield its process and port."""
    argv = [sys.executable, "-m", "lfm_spark", "serve", "--model", str(model_path), "--port", "0"]
    with subprocess.Popen(argv, cwd=REPOSITORY_ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            if not (match := re.search(r"http://127.0.0.1:(\d+)", line)):
                raise RuntimeError(f"lfm serve did not start: {line}")
            yield psutil.Process(process.pid), int(match[1])
        finally:
            process.terminate()
            print(process.stderr.read(), end="", file=sys.stderr)


def get_cpu_seconds(process: psutil.Process) -> float:
    """Return the CPU time of `process` and its descendants."""
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children(recursive=True)))


def train_models(title: str, directory: Path) -> list[object]:
    """Train a default model on a data set for its last date and for the next one, and return the users."""
    rows = datasets.load_event_log(title)
    pq.write_table(rows, directory / "log.parquet")
    last_date = datetime.fromtimestamp(rows["timestamp"].to_numpy().max(), UTC).date()
    for run_date in (last_date, last_date + timedelta(days=1)):
        run_lfm("train", "--input", directory / "log.parquet", "--output", directory, "--run-date", run_date)
    return rows["user_id"].unique().to_pylist()


def benchmark_load(title: str = "Online Retail") -> None:
    rng = np.random.default_rng(0)
    offsets = np.sort(rng.uniform(0, DURATION_SECONDS, REQUESTS_PER_SECOND * DURATION_SECONDS))
    with tempfile.TemporaryDirectory() as directory:
        users = rng.choice(train_models(title, Path(directory)), len(offsets)).tolist()
        published_model = max(Path(directory, "model").glob("run_date=*"))
        staged_model = published_model.rename(Path(directory, "staged"))
        gc.disable()  # a collection in this process would count as the server's latency
        with start_server(published_model.parent) as (server, port):
            cpu_seconds = -get_cpu_seconds(server)
            samples = asyncio.run(generate_load(port, users, offsets, staged_model, published_model))
            cpu_seconds += get_cpu_seconds(server)
    milliseconds = np.array([sample.seconds for sample in samples]) * 1e3
    is_failed = np.array([sample.run_id is None for sample in samples])
    is_near_reload = (offsets >= DURATION_SECONDS / 2) & (offsets < DURATION_SECONDS / 2 + RELOAD_WINDOW_SECONDS)
    periods = {"All": np.ones(len(samples), bool), f"The {RELOAD_WINDOW_SECONDS} s after a new model": is_near_reload}
    rows = []
    for label, mask in periods.items():
        latencies = [f"{value:.1f} ms" for value in np.percentile(milliseconds[mask], [50, 99, 100])]
        rows.append([label, f"{mask.sum():,}", f"{is_failed[mask].sum():,}", *latencies])
    print(f"Server CPU time per request: {cpu_seconds / len(samples) * 1e3:.2f} ms")
    if len({sample.run_id for sample in samples if sample.run_id}) != 2:
        raise RuntimeError(f"The new model answered no request. The results were: {rows}")
    publish_table("http", [title, "Requests", "Failed", "Median", "99th percentile", "Maximum"], rows)


if __name__ == "__main__":
    benchmark_load(*sys.argv[1:])
