"""SVD from `scikit-surprise` at its defaults: 100 factors, biases, 20 epochs, one core."""

from surprise import SVD, Dataset, Reader, accuracy

from benchmarks.datasets import Split

COLUMNS = ["user_id", "item_id", "rating"]


def compute_rmse(split: Split, seed: int = 0) -> float:
    """Fit on `split.train`, and return the RMSE over every test row, including cold users and items.

    Predictions are clipped to the range of the training ratings.
    """
    train, test = (table.select(COLUMNS).to_pandas().astype({"rating": float}) for table in split)
    reader = Reader(rating_scale=(train["rating"].min(), train["rating"].max()))
    trainset = Dataset.load_from_df(train, reader).build_full_trainset()
    model = SVD(random_state=seed).fit(trainset)
    predictions = model.test(test.itertuples(index=False, name=None))
    return float(accuracy.rmse(predictions, verbose=False))
