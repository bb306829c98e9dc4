"""Logs whose users are sessions, and logs whose users return to their items."""

import numpy as np
import pytest

from lfm_spark import Recommender
from lfm_spark.features.split_choice import is_session_log
from tests.support import data
from tests.support.blends import build_history
from tests.support.commands import SHOP, read_model_json, run_on_table
from tests.support.evaluation import build_log_table

# Each session views three consecutive items modulo 60, and then returns to its first.
SESSIONS = [
    (session, (session * 7 + offset) % 60, session / 50 + step / 1000)
    for session in range(1500)
    for step, offset in enumerate([0, 1, 2, 0][: 2 + session // 60 % 3])
]


def test_session_log_is_fitted_for_the_next_item(lfm, tmp_path):
    log = run_on_table(
        lfm, tmp_path, build_log_table(*SESSIONS), sets=[*data.SMALL_MODEL, "recommend.exclude_seen=false"]
    )
    assert "the users are sessions" in log
    assert read_model_json(tmp_path / "out" / "model")["blend"]["split"] == "last"
    recommender = Recommender.load(tmp_path / "out" / "model")
    for history, expected in (([10], 11), ([10, 11], 12), ([10, 11, 12], 10)):
        assert recommender.recommend(history=history)[0][0] == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (SESSIONS, True),
        (SESSIONS + [(user, 0, 40) for user in range(150)], False),
        ([(user, step, (user + 40 * step) / 200) for user in range(100) for step in range(3)], False),
        ([(user, item, user) for user in range(100) for item in range(3)], False),
        ([(0, 0, None)], False),
    ],
    ids=["sessions", "a tenth return", "one day old", "single baskets", "no timestamp"],
)
def test_session_log_is_recognized(embedded, rows, expected):
    assert is_session_log(build_history(embedded, rows)) == expected


def test_log_and_report_state_the_cost_of_excluding_repeats(lfm, tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        (user, user % 50 if day % 2 else int(rng.integers(50)), day + user / 300)
        for user in range(300)
        for day in range(14)
    ]
    log = run_on_table(lfm, tmp_path, build_log_table(*rows), sets=["model.factors=8"])
    cost = read_model_json(tmp_path / "out" / "model")["validation"]["repeat_cost"]
    assert cost["repeat_fraction"] > 0.5
    assert cost["ndcg_with_repeats"] > 3 * cost["ndcg"]
    for text in (" ".join(log.split()), (tmp_path / "out" / "report.html").read_text()):
        assert f"against {cost['ndcg_with_repeats']:.4f} with recommend.exclude_seen=false" in text
    assert "exclude_seen" not in run_on_table(lfm, tmp_path / "no repeats", SHOP, sets=data.SMALL_MODEL)
