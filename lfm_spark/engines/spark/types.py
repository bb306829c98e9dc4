"""Conversion between Spark and Arrow types. On Spark 3.5, PySpark's own conversions fail under Python 3.12."""

import pyarrow as pa
from pyspark.sql import types as T

from lfm_spark.data.columns import is_list
from lfm_spark.errors import InputError

_TO_ARROW: dict[T.DataType, pa.DataType] = {
    T.BooleanType(): pa.bool_(),
    T.ByteType(): pa.int8(),
    T.ShortType(): pa.int16(),
    T.IntegerType(): pa.int32(),
    T.LongType(): pa.int64(),
    T.FloatType(): pa.float32(),
    T.DoubleType(): pa.float64(),
    T.StringType(): pa.string(),
    T.BinaryType(): pa.binary(),
    T.DateType(): pa.date32(),
    T.TimestampType(): pa.timestamp("us", "UTC"),
    T.TimestampNTZType(): pa.timestamp("us"),
    T.DayTimeIntervalType(): pa.duration("us"),
    T.NullType(): pa.null(),
}
_FROM_ARROW: dict[pa.DataType, T.DataType] = {arrow: spark for spark, arrow in _TO_ARROW.items()} | {
    pa.uint8(): T.ShortType(),
    pa.uint16(): T.IntegerType(),
    pa.uint32(): T.LongType(),
    pa.uint64(): T.DecimalType(20, 0),
    pa.float16(): T.FloatType(),
    pa.large_string(): T.StringType(),
    pa.large_binary(): T.BinaryType(),
    pa.date64(): T.DateType(),
}


def to_arrow_type(data_type: T.DataType) -> pa.DataType:
    """Return the Arrow type in which Spark exports a column. Types that Arrow lacks are never read, and map to null."""
    if isinstance(data_type, T.UserDefinedType):
        return to_arrow_type(data_type.sqlType())
    if isinstance(data_type, T.StringType | T.CharType | T.VarcharType):
        return pa.string()
    if isinstance(data_type, T.DecimalType):
        return pa.decimal128(data_type.precision, data_type.scale)
    if isinstance(data_type, T.ArrayType):
        return pa.list_(to_arrow_type(data_type.elementType))
    if isinstance(data_type, T.MapType):
        return pa.map_(to_arrow_type(data_type.keyType), to_arrow_type(data_type.valueType))
    if isinstance(data_type, T.StructType):
        return pa.struct(to_arrow_schema(data_type))
    return _TO_ARROW.get(data_type, pa.null())


def to_arrow_schema(schema: T.StructType) -> pa.Schema:
    """Return the Arrow schema of a DataFrame, with each column's metadata as strings."""
    fields = []
    for field in schema:
        metadata = {key: str(value) for key, value in field.metadata.items()}
        fields.append(pa.field(field.name, to_arrow_type(field.dataType), metadata=metadata or None))
    return pa.schema(fields)


def to_spark_type(data_type: pa.DataType, name: str) -> T.DataType:
    """Return the type that Spark gives the column `name` when it reads it from Parquet."""
    if pa.types.is_dictionary(data_type):
        return to_spark_type(data_type.value_type, name)
    if pa.types.is_decimal(data_type):
        return T.DecimalType(data_type.precision, data_type.scale)
    if pa.types.is_timestamp(data_type):
        return T.TimestampType() if data_type.tz else T.TimestampNTZType()
    if pa.types.is_duration(data_type):
        return T.DayTimeIntervalType()
    if pa.types.is_fixed_size_binary(data_type):
        return T.BinaryType()
    if pa.types.is_map(data_type):
        return T.MapType(to_spark_type(data_type.key_type, name), to_spark_type(data_type.item_type, name))
    if is_list(data_type):
        return T.ArrayType(to_spark_type(data_type.value_type, name))
    if pa.types.is_struct(data_type):
        return to_spark_schema(pa.schema(list(data_type)))
    if isinstance(data_type, pa.BaseExtensionType):
        return to_spark_type(data_type.storage_type, name)
    if data_type not in _FROM_ARROW:
        raise InputError(f"Column {name!r} is of type {data_type}, which Spark cannot hold. Cast it, or drop it.")
    return _FROM_ARROW[data_type]


def to_spark_schema(schema: pa.Schema) -> T.StructType:
    """Return the schema of a DataFrame that holds a table with this Arrow schema."""
    fields = []
    for field in schema:
        metadata = {key.decode(): value.decode() for key, value in (field.metadata or {}).items()}
        fields.append(T.StructField(field.name, to_spark_type(field.type, field.name), metadata=metadata))
    return T.StructType(fields)
