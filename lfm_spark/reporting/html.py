"""The HTML report. The template draws the charts, since importing a plotting library would double a short run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lfm_spark.evaluation.metrics import get_primary_metric
from lfm_spark.evaluation.results import METHOD_LABELS, SPLIT_DESCRIPTIONS, EvaluationResult
from lfm_spark.evaluation.significance import compute_confidence_interval
from lfm_spark.kernels.jit import limit_blas_threads
from lfm_spark.reporting.summaries import (
    PopularityBands,
    UserSample,
    cluster_items,
    compute_popularity_bands,
    read_titles,
    sample_users,
)
from lfm_spark.storage.markers import SIGNATURE

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings
    from lfm_spark.datasets.history import History
    from lfm_spark.engines.base import InputTable, PartitionedCollection
    from lfm_spark.models.validation_result import ValidationResult
    from lfm_spark.ranking.model import TrainedModel
    from lfm_spark.reporting.overview import Overview
    from lfm_spark.retrieval.lists import RankedLists

REPORT_FILE_NAME = "report.html"
_MAX_TITLE_LENGTH = 100


@dataclass(frozen=True)
class ReportContent:
    """The variables of the template. A section whose value is None or empty is omitted."""

    history: History
    result: EvaluationResult | None = None
    overview: Overview | None = None
    model: TrainedModel | None = None
    popularity: PopularityBands | None = None
    clusters: list[list[Any]] = field(default_factory=list)  # the top item keys of each
    samples: list[UserSample] = field(default_factory=list)
    titles: dict[Any, str] = field(default_factory=dict)  # by item key


def _to_evaluation_result(validation: ValidationResult, n: int) -> EvaluationResult:
    baselines = {  # by their keys in `validation.errors`
        "baseline": (METHOD_LABELS[validation.baseline_name], validation.baseline),
        "previous": ("Previous model", validation.previous),
    }
    metrics = {METHOD_LABELS["lfm"]: validation.metrics}
    differences = {}
    for key, (label, baseline_metrics) in baselines.items():
        if baseline_metrics:
            metrics[label] = baseline_metrics
            difference = get_primary_metric(validation.metrics)[1] - get_primary_metric(baseline_metrics)[1]
            differences[label] = compute_confidence_interval(difference, validation.errors.get(key))
    description = (
        f"The fit held out {SPLIT_DESCRIPTIONS[validation.split]} for validation, and then trained on them too. "
        "Its weights were chosen on those rows, so use lfm evaluate for an independent figure."
    )
    return EvaluationResult(description, n, metrics, differences)


def describe_run(
    model: TrainedModel,
    lists: PartitionedCollection[RankedLists],
    settings: Settings,
    item_table: InputTable | None,
    history: History | None = None,
    overview: Overview | None = None,
) -> ReportContent:
    """Summarize `model` and `lists`, which were generated from `history`, or by default from the model's history."""
    history = history or model.history
    assert history
    items = model.factors.items
    validation = model.metadata.validation
    with limit_blas_threads():  # the matrix products are too small to gain from threads
        clusters = cluster_items(items)
    samples = sample_users(lists, history) if settings.output.report_users else []
    item_lists = [*clusters, *(sample.recent_items + sample.recommended_items for sample in samples)]
    if overview:
        item_lists.append([share.item for share in overview.top_items + overview.changed_items])
    displayed_items = {item for item_list in item_lists for item in item_list}
    return ReportContent(
        history,
        result=_to_evaluation_result(validation, settings.recommend.n) if validation else None,
        overview=overview,
        model=model,
        popularity=compute_popularity_bands(items, lists, history),
        clusters=clusters,
        samples=samples,
        titles=read_titles(item_table, history.ids.item, settings.items.title, displayed_items),
    )


def render_report(
    content: ReportContent, heading: str, run_id: str, allows_repeats: bool, stage_seconds: Mapping[str, float]
) -> str:
    """Return the page's HTML. `allows_repeats` selects the blend weights for lists that may contain seen items."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    def format_item(key: Any) -> str:
        title = content.titles.get(key, "").strip() or str(key.hex() if isinstance(key, bytes) else key)
        return title if len(title) <= _MAX_TITLE_LENGTH else f"{title[:_MAX_TITLE_LENGTH]}…"

    environment = Environment(loader=PackageLoader("lfm_spark.reporting"), autoescape=True, undefined=StrictUndefined)
    environment.filters["format_count"] = "{:,}".format
    environment.filters["format_item"] = format_item
    blend = content.model.blend if content.model else None
    weights = blend.select_weights(allows_repeats).weights if blend else {}
    second_stage = blend.get_second_stage(allows_repeats) if blend else None
    variables = vars(content) | {"weights": weights, "second_stage": second_stage, "stage_seconds": stage_seconds}
    return environment.get_template(REPORT_FILE_NAME).render(
        variables,
        signature=SIGNATURE,
        heading=heading,
        run_id=run_id,
    )
