"""The table of samples that `lfm negatives` writes and `lfm train --samples` reads: user, item, label."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from lfm_spark.config.loading import override_settings
from lfm_spark.data.column_resolver import SAMPLES_METADATA
from lfm_spark.data.columns import find_field
from lfm_spark.data.erased_users import ErasureFilter
from lfm_spark.data.events import Events
from lfm_spark.data.id_columns import IdColumns
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.history import Dataset, History
from lfm_spark.datasets.loading import load_samples
from lfm_spark.engines.base import Engine, InputTable, PartitionedCollection
from lfm_spark.engines.selection import require_spark
from lfm_spark.errors import InputError
from lfm_spark.models.defaults import resolve_hyperparameters

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

_EXPONENT_KEY = b"exponent"  # a key in the metadata of `label`; the popularity correction needs the draw's exponent


def draw_samples(data: Dataset, settings: Settings) -> tuple[PartitionedCollection[Interactions], pa.Schema]:
    """Return the cached samples, with labels as values, and the schema of their table."""
    from lfm_spark.training.join_negatives import draw_negatives

    engine = require_spark(data.engine, "The join draw")
    hyperparameters = resolve_hyperparameters(settings, data.summary)
    exponent = hyperparameters.exponent
    catalog = data.summary.catalog
    samples = draw_negatives(engine, data.pairs, catalog, hyperparameters.ratio, exponent, hyperparameters.seed, 0)
    label = pa.field("label", pa.int32(), metadata=SAMPLES_METADATA | {_EXPONENT_KEY: str(exponent).encode()})
    return samples, pa.schema([data.ids.user.field, data.ids.item.field, label])


def convert_samples_to_tables(
    samples: PartitionedCollection[Interactions], ids: IdColumns, schema: pa.Schema
) -> PartitionedCollection[pa.Table]:
    """Convert the result of `draw_samples` to tables with one row for each sample."""

    def to_table(pairs: Interactions) -> pa.Table:
        users = ids.user.decode_keys(pairs.users).take(pairs.user_indices)
        items = ids.item.decode_keys(pairs.items).take(pairs.item_indices)
        return pa.Table.from_arrays([users, items, np.asarray(pairs.values, np.int32)], schema=schema)

    return samples.map(to_table)


def apply_sample_exponent(settings: Settings, table: InputTable) -> Settings:
    """Return `settings` with the `negatives.exponent` in the table's metadata, if it has one."""
    label = find_field(table.schema, "label")
    if label is None or _EXPONENT_KEY not in (label.metadata or {}):
        return settings
    exponent = float(label.metadata[_EXPONENT_KEY])
    if settings.negatives.exponent not in (None, exponent):
        raise InputError(
            f"The samples were drawn with negatives.exponent={exponent:g}. Remove the setting, or draw again."
        )
    return override_settings(settings, {"negatives.exponent": exponent})


def load_samples_with_history(
    engine: Engine, table: InputTable, settings: Settings, erasure_filter: ErasureFilter | None = None
) -> tuple[Dataset, History]:
    """Return the samples, and their positives as a history that is valid until the samples are released."""

    def select_positives(pairs: Interactions) -> Events:
        positives = pairs.select_positive_labels()
        return Events(positives.partition, positives.users, positives.items, positives.indptr, positives.item_indices)

    samples = load_samples(engine, table, settings, erasure_filter)
    history = History(engine, samples.ids, samples.pairs.map(select_positives), versions=dict(table.versions))
    history.row_counts["read"] = samples.summary.pair_count
    if not history.training_data.summary.pair_count:
        samples.pairs.release()
        raise InputError("The samples table has no row with label 1. Create it with `lfm negatives`.")
    return samples, history
