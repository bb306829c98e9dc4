"""Starting `lfm serve`, which needs no engine and publishes nothing."""

import importlib.util
import logging
from collections.abc import Sequence
from typing import Any

from lfm_spark.cli import terminal
from lfm_spark.config.loading import get_explicit_settings, load_settings
from lfm_spark.config.schema import list_flagged_keys
from lfm_spark.config.traits import Flag
from lfm_spark.errors import InputError

_RULE_KEYS = (*list_flagged_keys(Flag.REFRESH_RULE), *list_flagged_keys(Flag.TABLE_PATH))
_SETTABLE_KEYS = (*_RULE_KEYS, "recommend.n", "similar.by", "input.where")


def launch_server(assignments: Sequence[str], **options: Any) -> None:
    """Check the `--set` assignments and the extra, and serve until a signal. `options` are those of `ServerOptions`."""
    overrides = load_settings(None, assignments)
    for key in get_explicit_settings(overrides):
        if key not in _SETTABLE_KEYS:
            raise InputError(f"{key} does not apply to `lfm serve`. Remove it.")
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise InputError("FastAPI and uvicorn are missing. Install lfm-spark with its `serve` extra.")
    from lfm_spark.serving.http.server import ServerOptions, run_server

    with terminal.attach_log_handler(logging.getLogger("lfm")):
        run_server(ServerOptions(**options), overrides)
