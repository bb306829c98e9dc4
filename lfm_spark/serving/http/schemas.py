"""The requests and responses of the HTTP API. Their docstrings appear on the OpenAPI page."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    GetPydanticSchema,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    Tag,
)
from pydantic_core.core_schema import custom_error_schema

from lfm_spark.serving.arguments import MAX_LIST_LENGTH, MAX_N

UNION_TAG_PREFIX = "form:"  # marks the parts of an error's location that are not in the request
_LIST_LIMIT = Field(max_length=MAX_LIST_LENGTH)


def _merge_union_errors(message: str) -> GetPydanticSchema:
    """Return an annotation that reports one `message` in place of an error for each member of a union."""
    return GetPydanticSchema(
        lambda source, handler: custom_error_schema(handler(source), "union_type", custom_error_message=message)
    )


def _get_values_tag(values: Any) -> str:
    return "form:list" if isinstance(values, list) else "form:value"


def _get_history_tag(history: Any) -> str:
    if isinstance(history, dict):
        return "form:ratings"
    return "form:rows" if isinstance(history, list) and history and isinstance(history[0], dict) else "form:items"


Id = Annotated[StrictStr | StrictInt | StrictFloat, _merge_union_errors("Input should be a string or a number")]
Ids = Annotated[list[Id], _LIST_LIMIT]
Scalar = Annotated[Id | StrictBool, _merge_union_errors("Input should be a string, a number or a boolean")]
Values = Annotated[
    Annotated[Scalar, Tag("form:value")] | Annotated[list[Scalar], _LIST_LIMIT, Tag("form:list")],
    Discriminator(_get_values_tag),
]
History = Annotated[
    Annotated[Ids, Tag("form:items")]
    | Annotated[dict[str, StrictFloat], _LIST_LIMIT, Tag("form:ratings")]
    | Annotated[list[dict[str, Scalar | None]], _LIST_LIMIT, Tag("form:rows")],
    Discriminator(_get_history_tag),
]


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class _ListQuery(_Message):
    n: Annotated[int, Field(ge=1, le=MAX_N)] | None = None
    """The length of the list. The default is the model's."""


class RecommendationQuery(_ListQuery):
    user: str | None = None
    """An unknown or omitted user gets the trending or popular items."""
    shelf: Annotated[list[str], _LIST_LIMIT] | None = None
    """A value of the column `recommend.per`. Repeatable. The default is all shelves."""
    match: Annotated[list[str], _LIST_LIMIT] | None = None
    """A value of the column `recommend.match`, such as a store, instead of the user's. Repeatable."""


class SimilarQuery(_ListQuery):
    item: str
    """The item to find neighbors of."""


class RecommendationBody(_Message):
    model_config = ConfigDict(json_schema_extra={"examples": [{"user": "7", "n": 5, "exclude": ["12"]}]})

    user: Id | None = None
    """An unknown or omitted user, with no history, gets the trending or popular items."""
    n: Annotated[StrictInt, Field(ge=1, le=MAX_N)] | None = None
    """The length of each list. The default is the model's."""
    shelf: Values | None = None
    """One or more values of the column `recommend.per`. The default is all shelves."""
    match: Values | None = None
    """One or more values of the column `recommend.match`, such as a store, instead of the user's."""
    history: History | None = None
    """Replaces the stored history: item ids, oldest first; `{item: rating}`; or rows with the input's columns."""
    candidates: Ids | None = None
    """Rank only these items, such as a page of search results."""
    exclude: Ids | None = None
    """Items that must not be listed."""
    basket: Ids | None = None
    """The items in the cart, for a list of what goes with them."""


class ScoredItem(_Message):
    item: str
    score: float


class RecommendedItem(ScoredItem):
    source: str
    """As in the table of recommendations."""
    shelf: str | None
    """Null unless the model has `recommend.per`."""


class Recommendations(_Message):
    run_id: str
    items: list[RecommendedItem]
    """Best first within each shelf."""


class SimilarItems(_Message):
    run_id: str
    items: list[ScoredItem]
    """Best first."""


class Health(_Message):
    run_id: str
    """The run that trained the model in use."""
    loaded_at: datetime
    """When the model, its refresh and its rule tables were last loaded."""
    reload_failed: bool
    """Whether the last reload failed, so that the previous model is still in use. The log has the cause."""


class ErrorBody(_Message):
    detail: str
