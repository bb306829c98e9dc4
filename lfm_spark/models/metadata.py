"""The schema of `model.json`. The field names are stored."""

from typing import Any

from pydantic import BaseModel

from lfm_spark.data.profile import InputProfile
from lfm_spark.models.search_plan import SearchPlan
from lfm_spark.models.validation_result import ValidationResult

FORMAT_VERSION = 3


class IdColumnMetadata(BaseModel):
    name: str
    type: str  # as Spark's JSON schemas write it


class GateState(BaseModel):
    """The state that the quality gate carries from one published run to the next."""

    references: dict[str, int] = {}  # the decayed maximum of each count, and the timestamp of each accepted change
    validations: list[ValidationResult] = []  # of the runs before this one, oldest first
    last_new_row: float | None = None  # when a run first read the newest row, in Unix seconds
    user_count: int = 0  # in the whole history
    newest_user_timestamps: list[int] = []  # the last timestamp of each of the most recently active users, descending


class ModelMetadata(BaseModel):
    """Everything about a model except its tables."""

    format_version: int = FORMAT_VERSION
    run_id: str
    run_date: str | None = None
    warm_start_from: str | None = None  # the `run_id` of the initial model
    settings: dict[str, Any]  # only those that were set explicitly
    recipe: dict[str, Any]  # the fields of `Hyperparameters`
    grid: dict[str, int]  # the fields of `Grid`
    user: IdColumnMetadata
    item: IdColumnMetadata
    rating_range: tuple[float, float] | None
    rows: dict[str, int]  # row counts: "read", and the rows not trained on, by drop reason
    pairs: int  # the counts of distinct (user, item) pairs, users and items in the training data
    users: int
    items: int
    newest_timestamp: int | None  # Unix microseconds
    window_start: int | None = None  # rows before this timestamp were not trained on
    input_versions: dict[str, int] = {}  # of the Delta tables that were read
    input_profile: InputProfile = InputProfile()  # what loading inferred from the training input
    losses: list[float]  # the mean training loss of each epoch
    blend: dict[str, Any] | None = None  # the weights and parameters of the ranking features
    search_plan: SearchPlan | None = None  # of the lists that were published with the model
    validation: ValidationResult | None = None
    gate: GateState = GateState()
    files: dict[str, list[str]] = {}  # the names of each table's data files
