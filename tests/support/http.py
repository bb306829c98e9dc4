"""Running the real `lfm serve` on loopback."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.paths import REPOSITORY_ROOT

TIMEOUT_SECONDS = 120  # a first start compiles the kernels


def wait_until(condition):
    """Call `condition` until its result is true, and return that."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@dataclass
class Server:
    process: subprocess.Popen
    client: httpx.Client
    log_path: Path

    def get_health(self):
        return self.client.get("/health").raise_for_status().json()

    def get_items(self, path="/recommendations", **parameters):
        return self.client.get(path, params=parameters).raise_for_status().json()["items"]

    def post_items(self, **body):
        return self.client.post("/recommendations", json=body).raise_for_status().json()["items"]


@contextmanager
def start_server(model_path, log_path, *options, **variables):
    """Start a server on a free port, with the environment `variables`, and wait until it listens."""
    argv = [sys.executable, "-m", "lfm_spark", "serve", "--model", model_path, "--port", "0", *options]
    environment = {name: value for name, value in os.environ.items() if name != "LFM_SERVE_TOKEN"} | variables
    with log_path.open("w") as log:
        process = subprocess.Popen(argv, cwd=REPOSITORY_ROOT, env=environment, stdout=log, stderr=log, process_group=0)

    def find_url():
        assert process.poll() is None, log_path.read_text()
        return re.search(r"(http://127\.0\.0\.1:\d+)\n", log_path.read_text())

    try:
        with httpx.Client(base_url=wait_until(find_url)[1], timeout=TIMEOUT_SECONDS, trust_env=False) as client:
            yield Server(process, client, log_path)
    finally:
        process.terminate()
        process.wait(TIMEOUT_SECONDS)
