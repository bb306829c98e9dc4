"""The pipe between the server and a worker."""

import multiprocessing
import os

import pytest
import uvloop

from lfm_spark.errors import InputError
from lfm_spark.serving.http.worker import Channel, _convert_error


def test_pipe_stays_blocking_after_a_call():
    """Otherwise a message that arrives in several parts raises BlockingIOError."""
    connection, worker_connection = multiprocessing.Pipe()
    worker_connection.send("result")
    assert uvloop.run(Channel(connection).call_method(len)) == "result"
    assert os.get_blocking(connection.fileno())


def test_unexpected_error_loses_its_message():
    users = {}
    user = "ada"
    with pytest.raises(KeyError) as raised:
        users[user]
    error = _convert_error(raised.value)
    assert not isinstance(error, InputError)
    assert "KeyError" in str(error)
    assert "users[user]" in str(error)
    assert "ada" not in str(error)
