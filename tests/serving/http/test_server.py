"""Starting, reloading and stopping `lfm serve`."""

import http.client
import json
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import data
from tests.support.commands import read_model_json
from tests.support.http import TIMEOUT_SECONDS, start_server, wait_until

TOKEN = "correct-token"


@pytest.fixture(autouse=True)
def restore_process_state(monkeypatch):
    """Undo the signal handlers that a server started in this process installs."""
    monkeypatch.delenv("LFM_SERVE_TOKEN", raising=False)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def requested_addresses(monkeypatch):
    """The addresses that the server tries to listen on. No socket is opened."""
    addresses = []

    def record_address(address, **options):
        addresses.append(address)
        raise OSError(0, "mocked")

    monkeypatch.setattr(socket, "create_server", record_address)
    return addresses


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "localhost.shop.test"])
def test_other_host_than_loopback_needs_token(lfm, requested_addresses, monkeypatch, host):
    arguments = ("serve", "--model", "model", "--host", host)
    assert "need a bearer token" in lfm(*arguments, status=2)
    monkeypatch.setenv("LFM_SERVE_TOKEN", " ")
    assert "LFM_SERVE_TOKEN is empty" in lfm(*arguments, status=2)
    assert not requested_addresses
    monkeypatch.setenv("LFM_SERVE_TOKEN", TOKEN)
    assert "Cannot listen" in lfm(*arguments, status=2)
    assert requested_addresses == [(host, 8000)]


def test_default_host_is_loopback(lfm, requested_addresses):
    lfm("serve", "--model", "model", status=2)
    assert requested_addresses == [("127.0.0.1", 8000)]


def test_port_in_use_is_an_input_error(lfm):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "another --port" in lfm("serve", "--model", "model", "--port", listener.getsockname()[1], status=2)


def test_missing_extra_is_an_input_error(lfm, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "`serve` extra" in lfm("serve", "--model", "model", status=2)


def test_setting_that_is_no_rule_is_an_input_error(lfm):
    assert "does not apply to `lfm serve`" in lfm("serve", "--model", "model", sets=["model.factors=8"], status=2)


@pytest.mark.slow
def test_missing_model_is_an_input_error(lfm, tmp_path):
    assert "There is no model" in lfm("serve", "--model", tmp_path / "model", "--port", 0, "--workers", 1, status=2)


def replace_file(path, text):
    path.with_suffix(".tmp").write_text(text)
    path.with_suffix(".tmp").rename(path)


@pytest.mark.slow
def test_no_request_fails_across_reloads(lfm, out, shop_file, tmp_path):
    block_list = tmp_path / "blocked.csv"
    replace_file(block_list, "item_id\n1\n")
    options = ("--reload-seconds", "0.1", "--set", f"recommend.blocked_items={block_list}")
    is_done = threading.Event()
    with start_server(out / "model", tmp_path / "log", *options) as server, ThreadPoolExecutor() as executor:

        def request_until_done():
            run_ids = set()
            while not is_done.wait(0.01):
                run_ids.add(server.client.get("/recommendations?user=5").raise_for_status().json()["run_id"])
            return run_ids

        def get_blocked_items():
            return set(range(80)) - {int(row["item"]) for row in server.get_items(n=80)}

        def wait_for_reload(health):
            wait_until(lambda: server.get_health()["loaded_at"] != health["loaded_at"])
            return server.get_health()

        first_health = server.get_health()
        clients = [executor.submit(request_until_done) for _ in range(3)]
        try:
            lfm("run", "--input", shop_file, "--output", out, sets=data.SMALL_MODEL)
            health = wait_for_reload(first_health)
            assert health["run_id"] == read_model_json(out / "model")["run_id"] != first_health["run_id"]

            replace_file(block_list, "sku\n2\n")
            wait_until(lambda: server.get_health()["reload_failed"])
            assert get_blocked_items() == {1}
            replace_file(block_list, "item_id\n2\n")
            health = wait_for_reload(health)
            assert not health["reload_failed"]
            assert get_blocked_items() == {2}

            newer = data.write_parquet(
                tmp_path / "newer.parquet", user_id=[999], item_id=[3], timestamp=[data.START_TIMESTAMP + 900_000]
            )
            lfm("recommend", "--model", out / "model", "--input", shop_file, "--input", newer, "--output", out)
            wait_until(lambda: server.get_items(user=999)[0]["source"] == "fold_in")
        finally:
            is_done.set()
        assert set().union(*(client.result() for client in clients)) == {first_health["run_id"], health["run_id"]}
    assert "'item_id'" in server.log_path.read_text().partition("reload failed")[2]


@pytest.mark.slow
def test_server_with_token_authenticates_and_drains_on_sigterm(published, tmp_path):
    variables = {"LFM_SERVE_TOKEN": f"{TOKEN}\n", "PYTHONPROFILEIMPORTTIME": "1"}
    with start_server(published / "model", tmp_path / "log", "--workers", "1", **variables) as server:
        for authorization in (b"", b"Bearer", b"Bearer correct", b"Bearer \xff", f"Basic {TOKEN}"):
            for path in ("/recommendations", "/similar?item=1"):
                assert server.client.get(path, headers={"Authorization": authorization}).status_code == 401
        assert server.client.post("/recommendations", json={}).status_code == 401
        assert "HTTPBearer" in server.client.get("/openapi.json").json()["components"]["securitySchemes"]

        connection = http.client.HTTPConnection("127.0.0.1", server.client.base_url.port, timeout=TIMEOUT_SECONDS)
        headers = {"Authorization": f"Bearer {TOKEN}", "Host": "shop.test", "Content-Type": "application/json"}
        connection.request("POST", "/recommendations", headers=headers | {"Content-Length": "2"})
        assert server.get_health()["run_id"]  # the server has now read those headers
        main_process = psutil.Process(server.process.pid)
        children = main_process.children()
        os.killpg(server.process.pid, signal.SIGTERM)  # to the workers too, as systemd does
        wait_until(lambda: all(entry.status != psutil.CONN_LISTEN for entry in main_process.net_connections()))
        connection.send(b"{}")
        assert len(json.load(connection.getresponse())["items"]) == 10
        connection.close()
        assert server.process.wait(TIMEOUT_SECONDS) == 0
    wait_for_exit(children)
    log = server.log_path.read_text()
    assert "lfm_spark.serving.recommender" in log
    assert not [text for text in ("pyspark", "Traceback", TOKEN) if text in log]


def wait_for_exit(processes):
    """Wait until each process is gone, or is a zombie that no parent has collected."""

    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, processes)))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["server", "worker"])
def test_all_processes_exit_when_one_is_killed(published, tmp_path, victim):
    with start_server(published / "model", tmp_path / "log", "--workers", "1") as server:
        children = psutil.Process(server.process.pid).children()
        if victim == "server":
            server.process.kill()
        else:
            next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
            assert server.process.wait(TIMEOUT_SECONDS) == 1
            assert "A worker process has exited" in server.log_path.read_text()
        wait_for_exit(children)
