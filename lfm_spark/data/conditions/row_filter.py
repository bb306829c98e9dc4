"""A condition as a function of Arrow rows, with SQL's three-valued logic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from lfm_spark.data.columns import decode_array, get_value_type
from lfm_spark.data.conditions.coercion import coerce_literals, find_common_type
from lfm_spark.data.conditions.syntax import create_unsupported_error, parse_column_path, parse_condition, parse_literal
from lfm_spark.errors import InputError

Rows: TypeAlias = pa.Table | pa.RecordBatch
Evaluator: TypeAlias = Callable[[Rows], pa.Array]
Comparison: TypeAlias = Callable[[pa.Array, pa.Array], pa.Array]


class RowFilter(NamedTuple):
    """`compute_mask` reads the top-level `columns`. It returns null where the condition is unknown."""

    columns: list[str]
    compute_mask: Evaluator


def compile_row_filter(where: str, schema: pa.Schema, remedy: str = "") -> RowFilter:
    """Compile the Spark SQL condition `where` for rows of `schema`, or raise `SparkRequiredError`.

    `remedy` is a sentence that ends the `InputError` for a missing column.
    """
    compiler = _Compiler(where, schema, remedy)
    compute_mask = compiler.compile_predicate(parse_condition(where))
    return RowFilter(list(dict.fromkeys(compiler.columns)), compute_mask)


def _compare(comparison: Comparison, left: pa.Array, right: pa.Array) -> pa.Array:
    """Apply `comparison` in Spark's order, in which NaN equals itself and is greater than any number."""
    result = comparison(left, right)
    if not pa.types.is_floating(left.type):
        return result
    is_nan = [pc.is_nan(left), pc.is_nan(right)]
    return pc.if_else(pc.or_(*is_nan), comparison(*is_nan), result)


def _is_not_distinct(left: pa.Array, right: pa.Array) -> pa.Array:
    return pc.coalesce(_compare(pc.equal, left, right), pc.and_(pc.is_null(left), pc.is_null(right)))


def _is_in(values: pa.Array, literals: pa.Array) -> pa.Array:
    """Return SQL's IN: null for a null value, and for a value that is not found if a literal is null."""
    if pa.types.is_floating(values.type):  # -0.0 + 0.0 is 0.0
        values = pc.add(values, 0.0)
        literals = pc.add(literals, 0.0)
    is_found = pc.is_in(values, literals, skip_nulls=True)
    return pc.if_else(is_found if literals.null_count else values.is_valid(), is_found, None)


_COMPARISONS: dict[type[exp.Expr], Comparison] = {
    exp.EQ: partial(_compare, pc.equal),
    exp.NEQ: partial(_compare, pc.not_equal),
    exp.LT: partial(_compare, pc.less),
    exp.LTE: partial(_compare, pc.less_equal),
    exp.GT: partial(_compare, pc.greater),
    exp.GTE: partial(_compare, pc.greater_equal),
    exp.NullSafeEQ: _is_not_distinct,
    exp.NullSafeNEQ: lambda left, right: pc.invert(_is_not_distinct(left, right)),
    exp.Is: _is_not_distinct,
}


class _Column(NamedTuple):
    """A column, or the field of it that the struct field indices in `indices` lead to."""

    name: str
    indices: list[int]
    type: pa.DataType

    def read_values(self, rows: Rows, data_type: pa.DataType | None = None) -> pa.Array:
        values = decode_array(rows.column(self.name))
        for index in self.indices:
            values = decode_array(pc.struct_field(values, [index]))
        return values if data_type is None else values.cast(data_type, safe=False)  # nanoseconds are truncated


@dataclass
class _Compiler:
    where: str
    schema: pa.Schema
    remedy: str
    columns: list[str] = field(default_factory=list)  # the top-level columns that have been resolved

    def compile_predicate(self, node: exp.Expr) -> Evaluator:
        match node:
            case exp.Paren():
                return self.compile_predicate(node.this)
            case exp.Not():
                evaluate = self.compile_predicate(node.this)
                return lambda rows: pc.invert(evaluate(rows))
            case exp.And() | exp.Or():
                combine = pc.and_kleene if isinstance(node, exp.And) else pc.or_kleene
                return _combine_predicates(combine, list(map(self.compile_predicate, node.flatten())))
            case exp.Between():
                lower_bound = self._compile_comparison(exp.GTE, node.this, node.args["low"])
                upper_bound = self._compile_comparison(exp.LTE, node.this, node.args["high"])
                return _combine_predicates(pc.and_kleene, [lower_bound, upper_bound])
            case exp.In():
                column = self._resolve_column(node.this)
                literals = coerce_literals(list(map(parse_literal, node.expressions)), column.type, is_list=True)
                return lambda rows: _is_in(column.read_values(rows, literals.type), literals)
            case exp.Is(expression=exp.Null()):
                column = self._resolve_column(node.this)
                return lambda rows: column.read_values(rows).is_null()
            case exp.Boolean():
                return lambda rows: pa.repeat(node.this, len(rows))
            case _ if type(node) in _COMPARISONS:
                return self._compile_comparison(type(node), node.this, node.expression)
        return self._compile_comparison(exp.EQ, node, exp.true())

    def _compile_comparison(self, operator: type[exp.Expr], left: exp.Expr, right: exp.Expr) -> Evaluator:
        compare = _COMPARISONS[operator]
        if parse_column_path(left) and parse_column_path(right):
            columns = [self._resolve_column(left), self._resolve_column(right)]
            data_type = find_common_type(columns[0].type, columns[1].type)
            return lambda rows: compare(*(column.read_values(rows, data_type) for column in columns))
        if left.is_int and right.is_int:  # as in 1 = 1, with which generated conditions start
            result = compare(*(pa.array([parse_literal(node)], pa.decimal128(38)) for node in (left, right)))[0]
            return lambda rows: pa.repeat(result, len(rows))
        is_column_first = parse_column_path(left) is not None
        column = self._resolve_column(left if is_column_first else right)
        (literal,) = coerce_literals([parse_literal(right if is_column_first else left)], column.type, is_list=False)

        def evaluate(rows: Rows) -> pa.Array:
            values = column.read_values(rows, literal.type)
            return compare(values, literal) if is_column_first else compare(literal, values)

        return evaluate

    def _resolve_column(self, node: exp.Expr) -> _Column:
        """Find a column as Spark does: ignoring case, and with `a.b` in back quotes as one name."""
        path = parse_column_path(node)
        if path is None:
            raise create_unsupported_error()
        if path[0].lower() not in ["user", *map(str.lower, self.schema.names)]:  # `user` is also a function of Spark
            raise InputError(
                f"input.where={self.where!r} uses the column {path[0]!r}, which the table does not have. "
                f"Its columns are: {', '.join(self.schema.names[:50])}. {self.remedy}".rstrip()
            )
        data_type = pa.struct(self.schema)
        indices = []
        for name in path:
            fields = data_type if pa.types.is_struct(data_type) else []
            matches = [index for index, child in enumerate(fields) if child.name.lower() == name.lower()]
            if len(matches) != 1:
                raise create_unsupported_error()
            indices += matches
            data_type = get_value_type(data_type[matches[0]].type)
        self.columns.append(self.schema.names[indices[0]])
        return _Column(self.columns[-1], indices[1:], data_type)


def _combine_predicates(combine: Comparison, predicates: list[Evaluator]) -> Evaluator:
    return lambda rows: reduce(combine, (evaluate(rows) for evaluate in predicates))
