"""The type in which Spark compares a column with literals, or with another column."""

import re
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal

import numpy as np
import pyarrow as pa

from lfm_spark.data.conditions.syntax import LiteralValue, create_unsupported_error, parse_date, parse_timestamp
from lfm_spark.temporal.jvm_zone import find_jvm_offset

_MAX_PRECISION = 38
_INTEGER_PRECISION = 20
_MAX_SEQUENTIAL_LIST = 10  # Spark looks up a longer IN list in a hash set, where -0.0 may differ from 0.0


def get_comparison_type(column_type: pa.DataType) -> pa.DataType:
    """Return the widest type of the same kind, with Spark's resolution of times."""
    if column_type == pa.uint64():
        return pa.decimal128(_INTEGER_PRECISION, 0)
    if pa.types.is_integer(column_type):
        return pa.int64()
    if pa.types.is_floating(column_type):
        return pa.float64()
    if pa.types.is_date(column_type):
        return pa.date32()
    if pa.types.is_timestamp(column_type):
        return pa.timestamp("us", "UTC" if column_type.tz else None)
    if pa.types.is_decimal128(column_type) or column_type in (pa.string(), pa.bool_(), pa.null()):
        return column_type
    raise create_unsupported_error()


def find_common_type(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    """Return the type in which two columns are compared."""
    types = {get_comparison_type(left), get_comparison_type(right)}
    if types == {pa.int64(), pa.float64()} and pa.float32() not in (left, right):
        return pa.float64()
    if len(types) > 1 or pa.null() in types:
        raise create_unsupported_error()
    return types.pop()


def coerce_literals(literals: Sequence[LiteralValue], column_type: pa.DataType, is_list: bool) -> pa.Array:
    """Return `literals` in the type to which the column is cast. `is_list` says that they are the list of an IN."""
    non_null = [literal for literal in literals if literal is not None]
    if column_type == pa.null():
        column_type = pa.scalar(non_null[0]).type if non_null else pa.bool_()
    data_type = get_comparison_type(column_type)
    if data_type != pa.float64() and len(set(map(type, non_null))) > 1:
        raise create_unsupported_error()
    values = [None if literal is None else _coerce_literal(literal, column_type, is_list) for literal in literals]
    if data_type == pa.float64() and len(values) > _MAX_SEQUENTIAL_LIST and 0 in values:
        raise create_unsupported_error()
    if data_type == pa.int64() or pa.types.is_decimal(data_type):
        return _create_exact_array(values, data_type)
    return pa.array(values, data_type)


def _coerce_literal(literal: LiteralValue, column_type: pa.DataType, is_list: bool) -> LiteralValue:
    """Return the Python value of `literal` for a column of `column_type`. An exact number is a Decimal."""
    data_type = get_comparison_type(column_type)
    match literal:
        case bool() if data_type == pa.bool_():
            return literal
        case str() if data_type == pa.string():
            return literal
        case Decimal() if pa.types.is_decimal(data_type):
            return literal
        # Spark folds a comparison with a number outside this range to true or false, also for null.
        case Decimal() if data_type == pa.int64() and -(2**63) <= literal <= 2**63 - 1:
            return literal
        case float() if data_type == pa.int64() and literal.is_integer() and abs(literal) < 2**53 and not is_list:
            return Decimal(literal)
        # Without ANSI mode, an IN list of strings is compared as text, so that '07' is not 7.
        case str() if data_type == pa.int64() and re.fullmatch(r"-?[0-9]{1,19}", literal):
            limits = np.iinfo(str(column_type))
            if limits.min <= int(literal) <= limits.max and (not is_list or str(int(literal)) == literal):
                return Decimal(literal)
        case Decimal() | float() if data_type == pa.float64():
            # Without ANSI mode, an integer is rounded to float32 for a column of that type.
            if column_type != pa.float32() or isinstance(literal, float) or abs(literal) <= 2**24:
                return float(literal)
        case str() if data_type == pa.date32():
            return parse_date(literal)
        case date() if data_type == pa.date32() and not isinstance(literal, datetime):
            return literal
        case str() | date() if pa.types.is_timestamp(data_type) and not is_list:
            return _coerce_timestamp(literal, has_zone=data_type.tz is not None)
    raise create_unsupported_error()


def _create_exact_array(numbers: list[LiteralValue], data_type: pa.DataType) -> pa.Array:
    """Return Decimals as int64 if that is `data_type` and they are integers, or else as wide enough decimals."""
    decimals = pa.array(numbers)
    if decimals.type == pa.null() or (data_type == pa.int64() and not decimals.type.scale):
        return decimals.cast(data_type)
    if data_type == pa.int64():
        data_type = pa.decimal128(_INTEGER_PRECISION, 0)
    scale = max(data_type.scale, decimals.type.scale)
    # An integer literal may count as a long, whatever its digits.
    integer_digits = max(data_type.precision - data_type.scale, _INTEGER_PRECISION)
    if integer_digits + scale > _MAX_PRECISION:  # Spark would round
        raise create_unsupported_error()
    return decimals.cast(pa.decimal128(_MAX_PRECISION, scale))


def _coerce_timestamp(literal: str | date, has_zone: bool) -> datetime:
    """Return the timestamp that `literal` means for a column of instants if `has_zone`, or else of local times."""
    if isinstance(literal, str):
        timestamp = parse_timestamp(literal)
    else:
        timestamp = literal if isinstance(literal, datetime) else datetime.combine(literal, time())
    if has_zone:
        return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=timezone(_get_session_offset(timestamp)))
    if timestamp.tzinfo:
        raise create_unsupported_error()
    # For TIMESTAMP '...', Spark converts the column to instants. That preserves its order except near a clock change.
    if isinstance(literal, datetime) and len({_get_session_offset(timestamp, days) for days in (-1, 0, 1)}) > 1:
        raise create_unsupported_error()
    return timestamp


def _get_session_offset(local_time: datetime, shift_days: int = 0) -> timedelta:
    """Return the offset from UTC that a new local SparkSession gives `local_time`, after a shift by `shift_days`."""
    # Time zone databases disagree before 1970.
    offset = find_jvm_offset(local_time + timedelta(shift_days)) if 1970 <= local_time.year < 9999 else None
    if offset is None:
        raise create_unsupported_error()
    return offset
