"""Tests that the tutorial runs, and that the links in the Markdown files resolve."""

import csv
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import data
from tests.support.paths import REPOSITORY_ROOT

PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *(REPOSITORY_ROOT / "docs").glob("*.md")])


@pytest.mark.slow
def test_tutorial_commands_produce_documented_results(tmp_path):
    script = "\n".join(re.findall(r"```sh\n(.*?)```", (REPOSITORY_ROOT / "docs" / "tutorial.md").read_text(), re.S))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = re.sub(r"\b8000\b", str(listener.getsockname()[1]), script)
    script = f"trap 'jobs -p | xargs -r kill' EXIT\n{script}"  # a failure must not leave the server running
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}
    result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("exit status 3\n2025-06-29\n")
    assert "engine: spark" not in result.stderr
    metrics = json.loads((tmp_path / "backtest" / "metrics.json").read_text())["metrics"]
    assert max(metrics, key=lambda name: metrics[name]["ndcg"]) == "LFM"
    lists = [row["recommendations"] for row in data.read_rows(tmp_path / "lake" / "by_category" / "recommendations")]
    assert {len(entries) for entries in lists} == {12}
    assert not {entry["sku"] for entries in lists for entry in entries} & {"0004", "0009"}
    assert len(data.read_rows(tmp_path / "lake" / "mailing" / "audiences")) == 200
    check_shop_pages(tmp_path)
    check_service_responses(result.stdout)


def check_shop_pages(directory):
    """Check that each table of the tutorial follows its rule, and that all follow the stores' assortments."""

    def read_pairs(name, partition=""):
        rows = data.read_rows(directory / "lake" / name / "recommendations" / partition)
        assert rows
        return {(row["customer"], row["sku"]) for row in rows}

    with (directory / "orders.csv").open() as file:
        purchases = {(row["customer"], row["sku"]) for row in csv.DictReader(file) if int(row["quantity"]) > 0}
    repeats = read_pairs("again")
    new_arrivals = read_pairs("new")
    first_email, second_email = (read_pairs("email", f"run_date=2025-06-{day}") for day in (22, 29))
    assert repeats <= purchases
    assert {sku for _, sku in new_arrivals} == {f"{k:04}" for k in range(160, 168)}
    assert not first_email & second_email
    assert {customer for customer, sku in second_email if sku >= "0160"} == {customer for customer, _ in second_email}
    for customer, sku in read_pairs("lfm") | repeats | new_arrivals | first_email | second_email:
        is_in_north = int(customer.removeprefix("C")) % 3 > 0
        assert int(sku) % 5 != (1 if is_in_north else 0)


def check_service_responses(output):
    _, *responses = (json.loads(line) for line in output.splitlines() if line.startswith('{"run_id"'))
    home, guest, basket, search, product = ({row["item"] for row in response["items"]} for response in responses)
    assert len(home) == len(guest) == len(basket) == len(product) == 3
    assert not basket & {"0123", "0127"}
    assert search == {"0120", "0122", "0124"}


def read_prose(page):
    """Return the text of `page` without fenced code blocks, whose comments would match as headings."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!http)(.*?)\)", read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        assert not anchor or anchor in read_anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_tables_are_not_empty(page):
    assert "-->\n<!-- end -->" not in page.read_text()
