"""The first part of a run's report."""

import re
from collections import Counter

import pytest

from tests.support import data
from tests.support.monitoring import Shop, generate_orders, get_day_end


@pytest.fixture
def shop(lfm, tmp_path):
    titles = [f"<b>Book</b> {item}" for item in range(124)]
    items = data.write_parquet(tmp_path / "items.parquet", item_id=range(124), title=titles)
    return Shop(lfm, tmp_path, generate_orders(), (f"items.path={items}",))


def test_report_opens_with_trend_top_items_and_changes(shop):
    for day in (8, 9, 10):
        shop.run_night(day)
    page = shop.read_report(10)
    headings = re.findall("<h2>(.*?)</h2>", page)
    assert headings[:4] == [
        "What the lists achieved",
        "Most recommended items",
        "Since the last run",
        "The model on held-out rows",
    ]
    for row in shop.read_monitor():
        if row["method"] == "lfm":
            assert f"<title>Your lists, {row['run_date']}: {row['hit_rate']:.1%}</title>" in page
    lists = data.group_items_by_user(shop.output / "recommendations" / "run_date=2024-01-10")
    item, count = Counter(item for items in lists.values() for item in items).most_common(1)[0]
    assert f"&lt;b&gt;Book&lt;/b&gt; {item}</td><td>{count / len(lists):.1%}</td>" in page
    assert [
        text for text in ("not causal", "The previous lists, of 2024-01-09", "Value of listed") if text not in page
    ] == []


def test_trend_merges_refreshed_periods_and_omits_later_dates(shop):
    shop.run_night(8)
    shop.run_refresh(get_day_end(8) + 40_000)
    shop.run_night(9)
    rows = [row for row in shop.read_monitor() if row["method"] == "lfm"]
    user_count = sum(row["active_users"] for row in rows)
    hit_rate = sum(row["hit_rate"] * row["active_users"] for row in rows) / user_count
    shop.run_night(10)
    shop.run_night(9)
    assert len(rows) == 2
    assert f"After the lists of 2024-01-08, {hit_rate:.1%} of {user_count} active users" in shop.read_report(9)
    assert "Your lists, 2024-01-09" not in shop.read_report(9)


@pytest.mark.parametrize(("fraction", "expected"), [(0.4, "(95% interval"), (0.03, "there are too few users to tell")])
def test_report_gives_the_lift_with_a_control_group(shop, fraction, expected):
    for day in (8, 9):
        shop.run_night(day, f"experiment.control_fraction={fraction}")
    page = shop.read_report(9)
    assert expected in page
    assert ("Lift in value per user" in page) == ("interval" in expected)
    assert "not causal" not in page


def test_first_and_undated_runs_explain_the_missing_trend(shop, lfm, tmp_path):
    shop.run_night(8)
    assert [text for text in ("No lists have been scored", "no earlier lists") if text not in shop.read_report(8)] == []
    undated = Shop(lfm, tmp_path / "undated", shop.orders)
    undated.run_night(-8)
    undated.run_night(-9)
    page = (undated.output / "report.html").read_text()
    assert [text for text in ("<code>--run-date</code>", "of the recommendations are new") if text not in page] == []
