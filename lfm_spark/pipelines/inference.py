"""The commands that derive other tables than the lists from a stored model. Each imports only what it runs."""

from __future__ import annotations

from lfm_spark.data.id_columns import IdColumns
from lfm_spark.datasets.history import History
from lfm_spark.errors import InputError
from lfm_spark.monitoring.gate import Gate
from lfm_spark.monitoring.list_checks import check_row_count
from lfm_spark.pipelines.context import CommandContext
from lfm_spark.pipelines.staging import stage_table
from lfm_spark.ranking.model import TrainedModel


def _load_optional_history(context: CommandContext, model: TrainedModel) -> History | None:
    return context.load_history(context.read_input(), model) if context.input else None


def run_explain(context: CommandContext) -> None:
    from lfm_spark.ranking.explanations import explain_recommendations

    model = context.open_model(with_seen=True)
    rules = context.open_rules(model)
    output = context.open_output("explanations")
    history = _load_optional_history(context, model)
    with context.time_stage("explain"):
        tables, schema = explain_recommendations(model, history, rules, context.settings.recommend.reasons)
    stage_table(context, output, "explanations", tables, schema, "support")
    context.publish(output)


def run_predict(context: CommandContext) -> None:
    from lfm_spark.pipelines.erasure.prediction_filter import add_erasure_filter
    from lfm_spark.ranking.predictions import create_run_date_filter, predict_table

    settings = context.settings
    model = context.open_model(with_history=settings.blend.split != "none")
    input_table = context.read_input()
    output = context.open_output("predictions")
    ids = IdColumns.from_schema(input_table.schema, settings.columns.user, settings.columns.item)
    with context.time_stage("predict"):
        row_filter = create_run_date_filter(input_table, settings, context.run_date, model.metadata.input_profile)
        row_filter = add_erasure_filter(context, input_table, ids.user, row_filter)
        tables, schema = predict_table(model, input_table, ids, row_filter)
    if not stage_table(context, output, "predictions", tables, schema, "prediction"):
        raise InputError("The input has no rows to score. Check the path, input.where and --run-date.")
    context.publish(output)


def run_similar(context: CommandContext) -> None:
    from lfm_spark.ranking.similar_items import find_similar_items

    name = "similar_items"
    method = context.settings.similar.by
    model = context.open_model(with_history=method != "factors" and not context.input)
    rules = context.open_rules(model)
    if context.input and method == "factors":
        raise InputError("--input is the history for similar.by=together or basket. Set one, or leave --input out.")
    trained_basket = model.metadata.settings.get("columns.basket") or ""
    if method == "basket" and not context.input and (context.settings.columns.basket or "") != trained_basket:
        raise InputError(
            f"The model's history has the baskets of columns.basket={trained_basket!r}. "
            "To use another column, give --input, or train again."
        )
    output = context.open_output(name)
    history = _load_optional_history(context, model)
    with context.time_stage("similar"):
        tables, schema = find_similar_items(model, rules, method, history)
    row_count = stage_table(context, output, name, tables, schema, "score")
    metadata = check_row_count(Gate(context.settings.gate), row_count, rules.n, output.read_table_metadata(name))
    output.write_table_metadata(name, metadata)
    context.publish(output)


def run_audience(context: CommandContext) -> None:
    from lfm_spark.ranking.audiences import find_audiences

    model = context.open_model(with_history=not context.input, with_seen=bool(context.input))
    items = context.open_table(str(context.items))
    rules = context.open_rules(model)
    output = context.open_output("audiences")
    history = _load_optional_history(context, model)
    with context.time_stage("audience"):
        tables, schema = find_audiences(model, history, rules, items, context.settings.audience.n)
    stage_table(context, output, "audiences", tables, schema, "score")
    context.publish(output)


def run_export(context: CommandContext) -> None:
    from lfm_spark.ranking.vector_export import VECTOR_TABLE_NAMES, export_vectors

    model = context.open_model(with_history=not context.input)
    rules = context.open_rules(model)
    output = context.open_output(*VECTOR_TABLE_NAMES)
    history = _load_optional_history(context, model)
    with context.time_stage("export"):
        vector_tables = export_vectors(model, history, rules)
    for name, (tables, schema) in zip(VECTOR_TABLE_NAMES, vector_tables, strict=True):
        stage_table(context, output, name, tables, schema)
    context.publish(output)
