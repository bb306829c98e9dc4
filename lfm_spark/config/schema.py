"""Every setting, once. TOML files, `--set` and Python keywords all become a `Settings`.

A field's annotation holds its constraints and its traits: where it applies, and whether a model passes it on.
"""

from __future__ import annotations

import functools
import re
from datetime import date, datetime
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationInfo, field_validator, model_validator
from pydantic.fields import FieldInfo

from lfm_spark.config import conditions
from lfm_spark.config.conditions import (
    COMMANDS_WITHOUT_RULES,
    DERIVED_TABLE_COMMANDS,
    DSGD_ONLY,
    EVALUATION_COMMANDS,
    IMPLICIT_ONLY,
    NON_TRAINING_COMMANDS,
)
from lfm_spark.config.traits import (
    FIXED_BY_MODEL,
    INHERITED,
    TRAINING_ONLY,
    Flag,
    Inheritance,
    Requires,
    mark_unused_by,
)

T = TypeVar("T")

LossName = Literal["softmax", "squared", "logistic"]
MethodName = Literal["lfm", "popular", "trending", "buy_again", "recent", "usercf", "itemcf", "als"]
StrictDate = Annotated[date, Strict()]
StrictDatetime = Annotated[datetime, Strict()]
BlendSplit = Literal["time", "last", "random", "none"]

SOFTMAX_ONLY = Requires(
    lambda settings: settings.loss == "softmax", "to the {settings.loss} loss: remove it; it is for train.loss=softmax"
)
POINTWISE_ONLY = Requires(
    lambda settings: settings.loss != "softmax", "to the softmax loss: remove it, or set train.loss=squared"
)

# Traits that several fields share.
Inherited = Annotated[T, INHERITED]
Hyperparameter = Annotated[T, FIXED_BY_MODEL, Flag.SWEEPABLE]
GridDimension = Annotated[T, FIXED_BY_MODEL, DSGD_ONLY]
EarlyStoppingOption = Annotated[T, TRAINING_ONLY, mark_unused_by("tune"), conditions.UNUSED_WITHOUT_VALIDATION]
SplitOption = Annotated[T, mark_unused_by("tune"), conditions.UNUSED_WITH_TEST]
RuleOption = Annotated[T, INHERITED, Flag.REFRESH_RULE]
RuleTable = Annotated[RuleOption[str | None], Flag.TABLE_PATH, mark_unused_by(*COMMANDS_WITHOUT_RULES)]
ListConstraintOption = Annotated[
    RuleOption[T], mark_unused_by(*COMMANDS_WITHOUT_RULES, "similar", "audience", "export")
]
ItemRuleOption = Annotated[RuleOption[T], mark_unused_by(*COMMANDS_WITHOUT_RULES)]
UserRuleOption = Annotated[RuleOption[T], mark_unused_by(*COMMANDS_WITHOUT_RULES, "similar", "export")]
QualityFloor = Annotated[
    float,
    Field(ge=0),
    Flag.QUALITY_FLOOR,
    mark_unused_by(*NON_TRAINING_COMMANDS, *EVALUATION_COMMANDS, disabled_value=0),
]
MainTableOption = Annotated[T, mark_unused_by("train", "export", "monitor", *EVALUATION_COMMANDS)]
ListFormatOption = Annotated[T, Inheritance(lambda command: command == "recommend", can_override=True)]
CompareOption = Annotated[T, mark_unused_by("evaluate", "tune")]


class SettingsSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_misplaced_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """Pydantic would convert a boolean to 0 or 1."""
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError("this setting is not a boolean")
        return value


class ColumnSettings(SettingsSection):
    user: Inherited[str] = "user_id"
    item: Inherited[str] = "item_id"
    rating: Inherited[str] = "rating"  # implicit feedback does not train on rows at or below 0; "" ignores the column
    timestamp: Inherited[str] = "timestamp"  # "" ignores the column
    event: Annotated[str | None, INHERITED, IMPLICIT_ONLY] = None  # the type of each row, such as view or purchase
    weight: Annotated[str | None, INHERITED, IMPLICIT_ONLY] = None  # a count, quantity or duration
    value: Inherited[str | None] = None  # the revenue of a row, which the monitor sums
    basket: Inherited[str | None] = None  # the order or cart of a row; unset: a user's rows with one timestamp


class EventSettings(SettingsSection):
    weights: Inherited[dict[str, Annotated[float, Field(ge=0, le=1e6)]]] = {}  # by event type; 1 if not given
    seen: Inherited[list[str] | None] = None  # the event types that exclude an item from a list; unset means all


class InputSettings(SettingsSection):
    # A Spark SQL condition. The input of `lfm predict` is pairs to score, not the history that it was written for.
    where: Annotated[
        str | None,
        Inheritance(lambda command: command != "predict", can_override=True),
        conditions.UNUSED_WITHOUT_INPUT,
    ] = None
    # The days to train on, ending with the run date.
    window_days: Annotated[
        int | None,
        Field(ge=1, le=36_500),
        TRAINING_ONLY,
        mark_unused_by("predict"),
        conditions.UNUSED_WITH_SAMPLES,
        conditions.UNUSED_WITHOUT_INPUT,
    ] = None
    timezone: Inherited[str] = "UTC"  # of the run date, and of timestamps that carry no zone
    format: Inherited[Literal["parquet", "csv", "jsonl", ""] | None] = None  # unset or empty: by each file's extension
    delimiter: Inherited[str | None] = None  # unset: from the header line
    encoding: Inherited[str] = "utf-8"
    column_names: Inherited[list[str] | None] = None  # of text files that have no header
    null_values: Inherited[list[str] | None] = None  # unset: the usual markers, such as NULL and NA
    time_format: Inherited[str | None] = None  # a strptime format, for times whose spelling is ambiguous

    @field_validator("delimiter")
    @classmethod
    def _parse_delimiter(cls, value: str | None) -> str | None:
        if value is None:
            return None
        delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(value, value)
        if len(delimiter.encode()) > 4 or any(character.isalnum() or character in '"\r\n\0' for character in delimiter):
            raise ValueError("give tab, space, or up to 4 bytes such as ; or :: with no letter, digit or quote")
        return delimiter

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError("give a text encoding, such as utf-8, cp1252 or utf-16") from None
        return name or "utf-8"

    @field_validator("column_names")
    @classmethod
    def _check_column_names(cls, names: list[str] | None) -> list[str] | None:
        if names and len({name.lower() for name in names if name}) < len(names):
            raise ValueError("give each column a name of its own")
        return names

    @field_validator("time_format")
    @classmethod
    def _check_time_format(cls, time_format: str | None) -> str | None:
        from lfm_spark.temporal.formats import check_time_format

        if time_format:
            check_time_format(time_format)
        return time_format

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        from lfm_spark.temporal.zones import get_zone_names

        if name not in get_zone_names():
            raise ValueError("give an IANA time zone, such as Europe/Berlin")
        return name


class ModelSettings(SettingsSection):
    factors: Annotated[Hyperparameter[int], Field(ge=1, le=1024)] = 64
    biased: Annotated[Hyperparameter[bool | None], POINTWISE_ONLY] = None


class TrainSettings(SettingsSection):
    """`None` is filled in from the loss and the data, by `models.defaults` and `training.planning`."""

    loss: Hyperparameter[LossName | None] = None
    solver: Hyperparameter[Literal["dsgd", "lbfgs"]] = "dsgd"
    epochs: Annotated[Hyperparameter[int | None], Field(ge=1, le=10_000)] = None
    learning_rate: Annotated[Hyperparameter[float | None], Field(gt=0, le=1000), DSGD_ONLY] = None
    steps: Annotated[Hyperparameter[Literal["adaptive", "plain"] | None], POINTWISE_ONLY, DSGD_ONLY] = None
    # Multiplies the learning rate after each epoch.
    decay: Annotated[
        Hyperparameter[float | None], Field(gt=0, le=1), POINTWISE_ONLY, DSGD_ONLY, conditions.PLAIN_STEPS_ONLY
    ] = None
    user_reg: Annotated[Hyperparameter[float | None], Field(ge=0), POINTWISE_ONLY] = None
    item_reg: Annotated[Hyperparameter[float | None], Field(ge=0), POINTWISE_ONLY] = None
    # Regularization per vector, not per sample.
    shrinkage: Annotated[Hyperparameter[float | None], Field(ge=0), POINTWISE_ONLY, DSGD_ONLY] = None
    temperature: Annotated[Hyperparameter[float | None], Field(ge=0.04, le=10), SOFTMAX_ONLY] = None
    # The number of chunks that share one set of negatives.
    batch: Annotated[Hyperparameter[int | None], Field(ge=1, le=4096), SOFTMAX_ONLY] = None
    replicas: Annotated[GridDimension[int | None], Field(ge=1, le=1024)] = None  # copies of the item factors
    blocks: Annotated[GridDimension[int | None], Field(ge=1, le=256)] = None
    tiles: Annotated[GridDimension[int | None], Field(ge=1, le=64)] = None
    block_memory_gb: Annotated[Hyperparameter[float | None], Field(gt=0)] = None  # the limit for one training task
    # Start from the previous model in the output directory.
    warm_start: Annotated[bool, TRAINING_ONLY, mark_unused_by(*NON_TRAINING_COMMANDS, *EVALUATION_COMMANDS)] = False
    checkpoint_seconds: Annotated[Hyperparameter[float], Field(ge=0)] = 120


class NegativeSettings(SettingsSection):
    method: Annotated[Hyperparameter[Literal["block", "join"] | None], IMPLICIT_ONLY, POINTWISE_ONLY] = None
    ratio: Annotated[
        Hyperparameter[float | None], Field(gt=0, le=100), IMPLICIT_ONLY, POINTWISE_ONLY, conditions.UNUSED_WITH_SAMPLES
    ] = None
    exponent: Annotated[Hyperparameter[float | None], Field(ge=0, le=2), IMPLICIT_ONLY] = None
    per_batch: Annotated[Hyperparameter[int | None], Field(ge=1, le=16_384), SOFTMAX_ONLY] = None
    # The epochs between `join` draws. Unset draws once.
    redraw_every: Annotated[
        Hyperparameter[int | None],
        Field(ge=1),
        IMPLICIT_ONLY,
        POINTWISE_ONLY,
        conditions.JOIN_ONLY,
        mark_unused_by("negatives"),
    ] = None


def _parse_duration(text: str) -> int:
    """Return the microseconds of a duration such as `1h`."""
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([mhdw])", text)
    minutes = float(match[1]) * {"m": 1, "h": 60, "d": 1440, "w": 7 * 1440}[match[2]] if match else 0
    if not 1 <= minutes <= 365 * 1440:
        raise ValueError("give a duration from 1m to 365d, such as 30m, 1h, 7d or 2w")
    return round(minutes * 60 * 10**6)


class BlendSettings(SettingsSection):
    # The split that the weights are fitted on. Unset means "time", or "last" for a session log, if a blend is possible.
    split: Annotated[BlendSplit | None, FIXED_BY_MODEL] = None
    horizon: Annotated[str, FIXED_BY_MODEL] = "1d"  # how long a list is in use
    rerank: Inherited[bool] = True  # false ranks by the first stage alone

    @field_validator("horizon")
    @classmethod
    def check_horizon(cls, text: str) -> str:
        _parse_duration(text)
        return text

    @property
    def horizon_microseconds(self) -> int:
        return _parse_duration(self.horizon)


class ValidationSettings(SettingsSection):
    """The rows that are held out inside a fit, for early stopping, the gate and `lfm tune`."""

    split: Annotated[
        Literal["none", "random", "time", "last"], TRAINING_ONLY, mark_unused_by(*NON_TRAINING_COMMANDS)
    ] = "none"
    fraction: Annotated[float, Field(gt=0, lt=1), TRAINING_ONLY, conditions.UNUSED_WITHOUT_VALIDATION] = 0.1
    last_n: Annotated[int, Field(ge=1), TRAINING_ONLY, conditions.UNUSED_WITHOUT_LAST_N_VALIDATION] = 1
    every: Annotated[EarlyStoppingOption[int | None], Field(ge=1)] = None  # epochs between checks; unset: ten checks
    patience: Annotated[EarlyStoppingOption[int], Field(ge=1)] = 3  # checks without a new best before training stops


class EvaluateSettings(SettingsSection):
    split: SplitOption[Literal["random", "kfold", "time", "last"] | None] = None  # unset: time, or else random
    # The last dates or timestamps to train on.
    cuts: Annotated[SplitOption[list[StrictDate | StrictDatetime]], Field(max_length=50)] = []
    # The length of the test period after each cut.
    horizon_days: Annotated[SplitOption[float | None], Field(gt=0, le=36_500), conditions.TIME_SPLIT_ONLY] = None
    fraction: Annotated[SplitOption[float], Field(gt=0, lt=1), conditions.UNUSED_WITHOUT_FRACTION_SPLIT] = 0.125
    folds: Annotated[SplitOption[int], Field(ge=2, le=20), conditions.mark_unused_without_split("kfold")] = 5
    last_n: Annotated[SplitOption[int], Field(ge=1), conditions.mark_unused_without_split("last")] = 1
    # How test users without a given list are scored.
    missing_users: Annotated[Literal["zero", "skip"] | None, conditions.UNUSED_WITHOUT_LISTS] = None

    @field_validator("cuts", mode="before")
    @classmethod
    def _parse_cuts(cls, cuts: Any) -> Any:
        """Pydantic would parse a midnight timestamp as a date, and 20240131 as seconds."""
        texts = map(str, cuts if isinstance(cuts, list | tuple) else [cuts])
        return [(date if len(text) <= 10 else datetime).fromisoformat(text) for text in texts]


class RecommendSettings(SettingsSection):
    n: Annotated[int, Field(ge=1, le=1000), INHERITED, mark_unused_by("audience", "monitor")] = 10
    exclude_seen: Annotated[RuleOption[bool], mark_unused_by("predict", "similar", "monitor")] = True
    users: Annotated[str | None, INHERITED, Flag.TABLE_PATH, mark_unused_by(*COMMANDS_WITHOUT_RULES, "similar")] = None
    allowed_items: RuleTable = None
    blocked_items: RuleTable = None
    exclusions: Annotated[RuleTable, mark_unused_by("similar", "export")] = None
    # Trades accuracy for catalog coverage.
    novelty: Annotated[
        RuleOption[float], Field(ge=0, le=1), Flag.SWEEPABLE, mark_unused_by("predict", "similar", "audience")
    ] = 0
    only_changed: Annotated[bool, mark_unused_by(*COMMANDS_WITHOUT_RULES, "train", "similar")] = False
    reasons: Annotated[int, Field(ge=1, le=100), INHERITED] = 3  # for each row, in `lfm explain`
    per: ListConstraintOption[str | None] = None  # a column of items.path: n rows for each user and value
    cap_by: ListConstraintOption[str | None] = None  # a column of items.path: at most `cap` rows share a value
    cap: Annotated[ListConstraintOption[int | None], Field(ge=1, le=1000)] = None
    match: UserRuleOption[str | None] = None  # a column of users.path and items.path, in which they must share a value
    # A numeric column of items.path, which multiplies each item's odds.
    boost: Annotated[ItemRuleOption[str | None], mark_unused_by("similar", "audience")] = None
    only_seen: UserRuleOption[bool] = False
    cooldown_days: Annotated[UserRuleOption[int], Field(ge=0, le=366)] = 0  # in which a listed item is not listed again
    max_item_age_days: Annotated[ItemRuleOption[float], Field(ge=0)] = 0  # by items.published; 0 is no limit
    new_item_slots: Annotated[ListConstraintOption[int], Field(ge=0, le=1000)] = 0  # rows for items without a user

    @field_validator("cooldown_days", "max_item_age_days", "new_item_slots", mode="before")
    @classmethod
    def _parse_empty_as_zero(cls, value: Any) -> Any:
        """An empty value clears any inherited rule."""
        return 0 if value == "" else value

    @model_validator(mode="after")
    def _allow_seen_items(self) -> RecommendSettings:
        """Let `only_seen` change the default of `exclude_seen`, which a model does not store unless it was given."""
        if self.only_seen and self.exclude_seen:
            if "exclude_seen" in self.model_fields_set:
                raise ValueError("only_seen needs exclude_seen=false, which is its default")
            self.__dict__["exclude_seen"] = False
        return self


class ExperimentSettings(SettingsSection):
    control_fraction: Annotated[ListConstraintOption[float], Field(ge=0, le=1)] = 0  # of users, who get trending lists


class SimilarSettings(SettingsSection):
    by: Inherited[Literal["factors", "together", "basket"]] = "factors"


class AudienceSettings(SettingsSection):
    n: Annotated[int, Field(ge=1, le=1_000_000), INHERITED] = 1000  # users for each item


class ItemSettings(SettingsSection):
    path: Annotated[RuleOption[str | None], Flag.TABLE_PATH] = None  # a table with one row per item
    title: Inherited[str] = "title"
    # The columns that cold-start items are embedded by, and that the second stage compares.
    attributes: Annotated[RuleOption[list[str]], mark_unused_by("negatives", "predict", "tune")] = []
    separator: Annotated[RuleOption[str], Field(min_length=1)] = "|"  # between the values in a text attribute
    published: ItemRuleOption[str | None] = None  # its column of publication times


class UserSettings(SettingsSection):
    path: Annotated[UserRuleOption[str | None], Flag.TABLE_PATH] = None  # a table with a row per user


class GateSettings(SettingsSection):
    max_drop: Annotated[float, Field(ge=0, le=1)] = 0.3  # in any count, against its maximum in the recent runs
    # Of the newest row.
    max_age_days: Annotated[
        float,
        Field(gt=0),
        mark_unused_by("negatives", *DERIVED_TABLE_COMMANDS, *EVALUATION_COMMANDS),
        conditions.UNUSED_WITH_SAMPLES,
    ] = 30
    min_vs_popular: QualityFloor = 0.9
    min_vs_previous: QualityFloor = 0.8


class OutputSettings(SettingsSection):
    table: Annotated[MainTableOption[str | None], Field(pattern=r"^\w+(\.\w+){1,2}$")] = None  # a catalog name
    format: ListFormatOption[MainTableOption[Literal["parquet", "delta"]]] = "parquet"
    # "nested" has one row for each user.
    layout: Annotated[
        ListFormatOption[Literal["rows", "nested"]],
        mark_unused_by("negatives", *DERIVED_TABLE_COMMANDS, *EVALUATION_COMMANDS),
    ] = "rows"
    keep_runs: Annotated[
        int | None,
        Field(ge=1),
        mark_unused_by("erase", "monitor", *EVALUATION_COMMANDS),
        conditions.UNUSED_WITHOUT_RUN_DATE,
    ] = None
    report: bool = True
    report_users: bool = False  # show a few real users, with their ids and histories
    wait_minutes: Annotated[float, Field(ge=0)] = 60  # for another run on the same output directory


class CompareSettings(SettingsSection):
    methods: Annotated[CompareOption[list[MethodName]], Field(min_length=1)] = list(get_args(MethodName))
    user_neighbours: Annotated[CompareOption[int], Field(ge=1, le=1000)] = 80
    item_neighbours: Annotated[CompareOption[int], Field(ge=1, le=1000)] = 10
    als_reg: Annotated[CompareOption[float], Field(gt=0)] = 0.1
    als_alpha: Annotated[CompareOption[float], Field(gt=0)] = 1


class TuneSettings(SettingsSection):
    trials: Annotated[int, Field(ge=1, le=10_000), conditions.UNUSED_WITH_SWEEP] = 20


class Settings(SettingsSection):
    engine: Literal["auto", "embedded", "spark"] = "auto"
    feedback: Literal["implicit", "explicit"] = "implicit"
    seed: Annotated[Hyperparameter[int], Field(ge=0, lt=2**31)] = 42
    columns: ColumnSettings = ColumnSettings()
    events: EventSettings = EventSettings()
    input: InputSettings = InputSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    negatives: NegativeSettings = NegativeSettings()
    blend: BlendSettings = BlendSettings()
    validation: ValidationSettings = ValidationSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    recommend: RecommendSettings = RecommendSettings()
    similar: SimilarSettings = SimilarSettings()
    audience: AudienceSettings = AudienceSettings()
    items: ItemSettings = ItemSettings()
    users: UserSettings = UserSettings()
    experiment: ExperimentSettings = ExperimentSettings()
    gate: GateSettings = GateSettings()
    output: OutputSettings = OutputSettings()
    compare: CompareSettings = CompareSettings()
    tune: TuneSettings = TuneSettings()

    @property
    def explicit(self) -> bool:
        return self.feedback == "explicit"

    @property
    def loss(self) -> LossName:
        uses_sampled_pairs = self.negatives.method == "join" or self.negatives.ratio is not None
        return self.train.loss or ("squared" if self.explicit or uses_sampled_pairs else "softmax")

    @property
    def allows_blend(self) -> bool:
        """Whether the loss supports a blend, and `blend.split` does not turn it off."""
        return self.loss == "softmax" and self.blend.split != "none"

    @property
    def allows_samples(self) -> bool:
        """Whether no setting rules out training on a table of labeled samples."""
        return not (self.explicit or self.train.loss == "softmax" or self.negatives.method == "block")

    def get_value(self, key: str) -> Any:
        """Return the value of a dotted `key`."""
        section, _, name = key.rpartition(".")
        return getattr(getattr(self, section) if section else self, name)

    @model_validator(mode="after")
    def _check_consistency(self) -> Settings:
        """Raise ValueError if a setting contradicts another, or would be ignored because of it."""
        if self.explicit and self.loss != "squared":
            raise ValueError(f"train.loss={self.loss} needs feedback=implicit; ratings use the squared loss")
        if self.loss != "softmax" and self.blend.split not in (None, "none"):
            raise ValueError(f"blend.split={self.blend.split} needs the softmax loss: remove one of the two settings")
        if (self.events.weights or self.events.seen is not None) and not self.columns.event:
            raise ValueError("events.weights and events.seen need columns.event, the column of event types")
        if self.evaluate.cuts and self.evaluate.split not in (None, "time"):
            raise ValueError(f"evaluate.cuts does not apply to evaluate.split={self.evaluate.split}: remove one")
        if self.output.keep_runs and self.output.keep_runs <= self.recommend.cooldown_days:
            raise ValueError(
                f"output.keep_runs={self.output.keep_runs} would delete lists that recommend.cooldown_days needs: "
                f"set it to at least {self.recommend.cooldown_days + 1}"
            )
        if self.train.solver == "lbfgs":
            if not self.explicit:
                raise ValueError("train.solver=lbfgs fits ratings only: set feedback=explicit, or remove it")
            if self.train.warm_start or self.validation.split != "none":
                raise ValueError("train.warm_start and validation.split need train.solver=dsgd")
        for key, requirement in _list_requirements():
            if self.get_value(key) is not None and not requirement.is_met(self):
                raise ValueError(f"{key} does not apply {requirement.reason.format(settings=self)}")
        return self


def _collect_fields(section: type[BaseModel], prefix: str = "") -> dict[str, FieldInfo]:
    fields: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, SettingsSection):
            fields |= _collect_fields(type(field.default), f"{name}.")
        else:
            fields[prefix + name] = field
    return fields


FIELDS_BY_KEY = _collect_fields(Settings)
EVENT_WEIGHTS_KEY = "events.weights"  # the one setting with keys that the user names: events.weights.<event>


def get_traits(key: str, kind: type[T]) -> list[T]:
    """Return the traits of the class `kind` that the field of a dotted `key` declares."""
    field = FIELDS_BY_KEY.get(EVENT_WEIGHTS_KEY if key.startswith(EVENT_WEIGHTS_KEY) else key)
    return [trait for trait in field.metadata if isinstance(trait, kind)] if field else []


def list_flagged_keys(flag: Flag) -> list[str]:
    """Return the dotted keys of the settings that declare `flag`."""
    return [key for key in FIELDS_BY_KEY if flag in get_traits(key, Flag)]


@functools.cache
def _list_requirements() -> list[tuple[str, Requires]]:
    return [(key, requirement) for key in FIELDS_BY_KEY for requirement in get_traits(key, Requires)]
