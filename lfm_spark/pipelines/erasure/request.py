"""The table of `--users`, and the checks that its ids are spelled as the stored ones are."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.columns import get_column, is_text
from lfm_spark.data.erased_users import ErasedUsers, convert_keys_to_bytes
from lfm_spark.data.id_columns import IdColumn
from lfm_spark.data.ids import find_indices
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.datasets.loading import collect_table
from lfm_spark.engines.base import Broadcast, Engine, InputTable
from lfm_spark.errors import InputError
from lfm_spark.pipelines.erasure.user_files import UserFile, map_concurrently, merge_request_indices, scan_user_column
from lfm_spark.rules.validation import check_item_spelling

log = logging.getLogger("lfm")

_TABLE_NAME = "The table of --users"


class ErasureRequest(NamedTuple):
    """The distinct ids to erase."""

    column: IdColumn
    keys: pa.Array
    requested: Broadcast[pa.Array]  # the keys as bytes, which match those of tables of any id type


def load_request(engine: Engine, table: InputTable, column_name: str) -> ErasureRequest:
    column = IdColumn.from_schema(table.schema, column_name, "columns.user", _TABLE_NAME)
    keys = column.encode_ids(collect_table(table, [column.name])[0])
    if keys.null_count == len(keys):
        raise InputError(f"{_TABLE_NAME} has no id in column {column.name!r}. Give the users to erase.")
    if keys.null_count:
        log.warning(f"{_TABLE_NAME} has {keys.null_count:,} rows with no user id, which are ignored")
    keys = keys.drop_null().unique()
    return ErasureRequest(column, keys, engine.broadcast(convert_keys_to_bytes(keys)))


def _check_id_type(request: ErasureRequest, files: Sequence[UserFile]) -> None:
    """Raise InputError unless the ids fit the type of some table. The dates of a model may have different types."""
    errors = []
    for stored_column in dict.fromkeys(file.column for file in files):
        try:
            request.column.match_type(stored_column, _TABLE_NAME).encode_ids(request.column.decode_keys(request.keys))
            return
        except InputError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _check_spelling(engine: Engine, request: ErasureRequest, unknown_keys: pa.Array, files: Sequence[UserFile]) -> None:
    """Raise InputError if one of `unknown_keys` equals a stored id but for case, padding or leading zeros."""
    requested = request.requested
    unknown = engine.broadcast(unknown_keys)

    def check_file(file: UserFile) -> None:
        column = file.column

        def check_batch(batch: pa.RecordBatch) -> None:
            keys = column.encode_ids(get_column(batch, column.name)).drop_null().unique()
            other_keys = keys.filter(pa.array(find_indices(convert_keys_to_bytes(keys), requested.value) < 0))
            check_item_spelling("--users", unknown.value.cast(pa.string()), other_keys.cast(pa.string()))

        key_types = (unknown_keys.type, column.key_type)
        if any(map(is_text, key_types)) and pa.binary() not in key_types:
            scan_user_column(file.table, column, check_batch)

    map_concurrently(engine, check_file, files)


def check_request(engine: Engine, request: ErasureRequest, files: Sequence[UserFile], erased: ErasedUsers) -> None:
    """Reject ids that cannot match those of `files`. Warn about ids that are neither stored nor already `erased`."""
    _check_id_type(request, files)
    is_unknown = erased.find_timestamps(request.keys) == NULL_TIMESTAMP
    is_unknown[merge_request_indices(files)] = False
    if unknown_count := np.count_nonzero(is_unknown):
        _check_spelling(engine, request, request.keys.filter(pa.array(is_unknown)), files)
        log.warning(
            f"{unknown_count:,} of the {len(request.keys):,} ids of --users match no stored user. They are recorded "
            "all the same. Check that they are ids of columns.user, and that --output is the right directory."
        )
