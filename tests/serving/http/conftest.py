"""The environments with the oldest dependencies lack the `serve` extra, since FastAPI needs a newer pydantic."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("fastapi") else ["test_*.py"]
