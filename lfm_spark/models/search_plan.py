"""How much of the catalog top-n selection may skip. The field names are stored."""

from pydantic import BaseModel, ConfigDict


class SearchPlan(BaseModel):
    """An approximation that was measured on a sample of the users. None stands for no limit."""

    model_config = ConfigDict(frozen=True)

    n: int  # longer lists are exact
    bias_scale: float  # the weight of an item's bias against its factors, in clustering
    margin: float | None = None  # of a cluster's estimated best score; a larger one scans more clusters
    score_gap: float | None = None  # below the first stage's n-th best score, from which the second stage scores items
    trending_count: int | None = None  # of the most trending items, which the second stage scores
    recall: float = 1  # the fraction of the exact rows that the sample's lists had
