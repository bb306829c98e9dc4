"""Give the basket page half of each later basket, and score it on the other half.

python -m benchmarks.baskets
"""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy import sparse

from benchmarks import datasets
from benchmarks.baselines import LIST_LENGTH
from benchmarks.commands import run_lfm
from benchmarks.list_metrics import compute_ndcg, format_mean, format_mean_and_error
from benchmarks.results import publish_table
from lfm_spark import Recommender

DAY = 86_400
HALF_LIVES = [DAY * days for days in (7, 15, 30, 60, 120, np.inf)]
SIZE_EXPONENTS = (0, 0.5, 1)  # a basket's weight is its size to minus this power
VALIDATION_CASE_COUNT = 1000
LOGS = [("Complete Journey", "complete-journey", "basket_id", 7), ("Online Retail", "online-retail", "invoice_no", 14)]


class Case(NamedTuple):
    """One basket, split in two."""

    user: int
    cart: np.ndarray
    targets: np.ndarray


class Cut(NamedTuple):
    """The baskets up to a time, and the cases of the period after it."""

    train: pa.Table
    basket_items: sparse.csr_array  # (baskets, items) ones
    basket_users: np.ndarray
    basket_ages: np.ndarray  # seconds
    cases: list[Case]


Baseline = Callable[[Case], np.ndarray]  # returns (items,) scores


def load_orders(directory: str, basket_column: str) -> pa.Table:
    """Read the order lines, with the ids replaced by indices. Online Retail's lines need a user and a quantity."""
    orders = pq.read_table(datasets.DATA_DIRECTORY / directory / "orders.parquet")
    if directory == "online-retail":
        orders = orders.filter(pc.field("user_id").is_valid() & (pc.field("quantity") > 0))
    sources = {"user_id": "user_id", "item_id": "item_id", "basket_id": basket_column}
    ids = {name: orders[source].combine_chunks().dictionary_encode().indices for name, source in sources.items()}
    return pa.table(ids | {"timestamp": orders["timestamp"]})


def cut_orders(orders: pa.Table, cutoff: float, duration: float) -> Cut:
    """Split each basket of at least two items in the `duration` seconds after `cutoff` at random."""
    users, items, baskets, timestamps = (column.to_numpy() for column in orders.columns)
    matrix = sparse.csr_array((np.ones(len(items)), (baskets, items))).sign()
    _, first_rows = np.unique(baskets, return_index=True)
    basket_users = users[first_rows]
    ages = cutoff - timestamps[first_rows]
    rng = np.random.default_rng(0)
    cases = []
    for basket in rng.permutation(np.flatnonzero((ages < 0) & (ages >= -duration) & (np.diff(matrix.indptr) > 1))):
        shuffled = rng.permutation(matrix[[basket]].indices)
        cases.append(Case(int(basket_users[basket]), *np.split(shuffled, [len(shuffled) // 2])))
    is_train = ages >= 0
    return Cut(orders.filter(is_train[baskets]), matrix[is_train], basket_users[is_train], ages[is_train], cases)


def create_best_sellers(cut: Cut, half_life: float) -> Baseline:
    counts = np.exp2(-cut.basket_ages / half_life) @ cut.basket_items
    return lambda _: counts


def create_repeat_list(cut: Cut, half_life: float, size_exponent: float) -> Baseline:
    """Score the customer's own items by their decayed count of baskets."""
    weights = np.exp2(-cut.basket_ages / half_life) / np.diff(cut.basket_items.indptr) ** size_exponent
    shape = (cut.basket_users.max() + 1 + max(case.user for case in cut.cases), len(weights))
    counts = sparse.csr_array((weights, (cut.basket_users, np.arange(len(weights)))), shape) @ cut.basket_items
    return lambda case: counts[[case.user]].toarray()[0]


def create_cooccurrence(cut: Cut, size_exponent: float, is_cosine: bool, power: int) -> Baseline:
    """Sum over the cart a `power` of each item's conditional frequency, or of its shrunk cosine."""
    weights = np.diff(cut.basket_items.indptr) ** -float(size_exponent)
    item_baskets = (cut.basket_items * (weights * cut.basket_items.nnz / (weights @ cut.basket_items).sum())[:, None]).T
    item_baskets = item_baskets.tocsr()
    totals = item_baskets.sum(axis=1)

    def score_items(case: Case) -> np.ndarray:
        counts = (item_baskets[case.cart] @ cut.basket_items).tocoo()
        cart_totals = totals[case.cart][counts.row]
        denominators = (np.sqrt(cart_totals * totals[counts.col]) if is_cosine else cart_totals) + 5
        return np.bincount(counts.col, (counts.data / denominators) ** power, len(totals))

    return score_items


def evaluate_lists(cases: list[Case], lists: Iterator[list[int]]) -> np.ndarray:
    return compute_ndcg(dict(enumerate(lists)), {index: set(case.targets) for index, case in enumerate(cases)})


def evaluate_baseline(cut: Cut, baseline: Baseline) -> np.ndarray:
    """Return each case's NDCG without the cart's items. Best sellers break ties, and fill a short list."""
    best_sellers = np.exp2(-cut.basket_ages / HALF_LIVES[2]) @ cut.basket_items
    tie_breakers = 1e-12 * best_sellers / best_sellers.max()

    def select_items(case: Case) -> list[int]:
        scores = baseline(case) + tie_breakers
        scores[case.cart] = -1
        top_items = np.argpartition(-scores, LIST_LENGTH)[:LIST_LENGTH]
        return top_items[np.argsort(-scores[top_items])].tolist()

    return evaluate_lists(cut.cases, map(select_items, cut.cases))


def evaluate_tuned_baseline(create: Callable[..., Baseline], grid: list, cut: Cut, validation: Cut) -> np.ndarray:
    """Return each case's NDCG with the parameters of `grid` that are best on `validation`."""
    best = max(
        itertools.product(*grid), key=lambda values: evaluate_baseline(validation, create(validation, *values)).mean()
    )
    print(create.__name__, best, flush=True)
    return evaluate_baseline(cut, create(cut, *best))


def evaluate_basket_page(cut: Cut) -> tuple[np.ndarray, np.ndarray]:
    """Train with the default settings. Return each case's NDCG, and its request's CPU seconds."""
    with tempfile.TemporaryDirectory() as directory:
        pq.write_table(cut.train, input_path := Path(directory, "orders.parquet"))
        run_lfm(
            "train", "--input", input_path, "--output", Path(directory, "out"), settings=["columns.basket=basket_id"]
        )
        recommender = Recommender.load(Path(directory, "out", "model"))
    seconds = []

    def request_items(case: Case) -> list[int]:
        start_time = time.thread_time()
        rows = recommender.recommend(user=case.user, basket=case.cart.tolist())
        seconds.append(time.thread_time() - start_time)
        return [item for item, _ in rows]

    return evaluate_lists(cut.cases, map(request_items, cut.cases)), np.array(seconds)


def main() -> None:
    rows = []
    for title, directory, basket_column, days in LOGS:
        orders = load_orders(directory, basket_column)
        end = np.quantile(orders["timestamp"].to_numpy(), 0.995)
        cut, validation = (cut_orders(orders, end - step * days * DAY, days * DAY) for step in (1, 2))
        validation = validation._replace(cases=validation.cases[:VALIDATION_CASE_COUNT])
        baselines = [
            evaluate_tuned_baseline(create, grid, cut, validation)
            for create, grid in (
                (create_best_sellers, [HALF_LIVES]),
                (create_cooccurrence, [SIZE_EXPONENTS, (False, True), (1, 2)]),
                (create_repeat_list, [HALF_LIVES, SIZE_EXPONENTS]),
            )
        ]
        ndcg, seconds = evaluate_basket_page(cut)
        figures = [*map(format_mean, baselines), format_mean_and_error(ndcg), f"{1000 * np.median(seconds):.1f}"]
        rows.append([title, f"{len(ndcg):,}", *figures])
    header = ["Data", "Baskets", "Best sellers", "Co-occurrence", "Repeat list", "Basket page", "Median CPU ms"]
    publish_table("baskets", header, rows)


if __name__ == "__main__":
    main()
