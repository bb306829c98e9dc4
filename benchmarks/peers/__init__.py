"""Other libraries, each fitted with tuned settings on the same data and cores as lfm-spark."""

import json
import os
from pathlib import Path
from typing import Any

FACTOR_COUNT = 64
CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
SETTINGS_PATH = Path(__file__).resolve().parents[1] / "peer_settings.json"


def read_tuned_settings(peer: str, dataset: str) -> dict[str, Any]:
    """Return the keyword arguments that `tune_peers` chose for a peer's `fit_model` on a data set."""
    return dict(json.loads(SETTINGS_PATH.read_text())[peer][dataset]["settings"])
