"""Models of the generated shop, fitted once for all tests that only read them."""

from functools import cache

from lfm_spark import LFM
from tests.support import data

SHOP_PAIRS = data.generate_shop().drop(["timestamp"])


@cache
def fit_plain_model():
    """Fit a model on `SHOP_PAIRS`. Without timestamps, it has no blend."""
    return LFM(factors=8, blocks=2, epochs=8).fit(SHOP_PAIRS)


@cache
def fit_blended_model():
    return LFM(factors=8).fit(data.generate_shop())


MODEL_FITTERS = [fit_plain_model, fit_blended_model]
