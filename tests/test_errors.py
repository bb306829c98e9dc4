"""The diagnosis of storage errors from their text."""

import pytest

from lfm_spark.errors import InputError, LFMError, diagnose_storage_error


@pytest.mark.parametrize(
    ("text", "error_type", "expected"),
    [
        ("[Errno 28] No space left on device", LFMError, "disk is full"),
        ("[Errno 13] Permission denied: '/lake'", InputError, "Permission denied: '/lake'"),
        ("java.io.IOException: Mkdirs failed to create /lake", InputError, "Check the permissions"),
    ],
)
def test_known_storage_error_is_diagnosed(text, error_type, expected):
    error = diagnose_storage_error(text)
    assert type(error) is error_type
    assert expected in str(error)


def test_unknown_error_is_not_diagnosed():
    assert diagnose_storage_error("division by zero") is None
