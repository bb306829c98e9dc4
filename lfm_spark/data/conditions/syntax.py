"""The syntax of supported conditions, and the Python values of their literals."""

import contextlib
import functools
import re
from datetime import date, datetime
from decimal import Decimal

import sqlglot
from sqlglot import exp

from lfm_spark.errors import SparkRequiredError

# A number with an exponent is a float, and any other a Decimal. DATE '...' is a date, and TIMESTAMP '...' a datetime.
LiteralValue = bool | Decimal | float | str | date | datetime | None

# sqlglot also accepts text that Spark rejects, such as `IN (1,)`, or reads differently. These patterns exclude it.
_KEYWORD = r"(?:TABLE|VALUES|SESSION_USER|CURRENT_(?:CATALOG|DATABASE|DATE|PATH|SCHEMA|TIME|TIMESTAMP|USER))\b"
_NAME = rf"(?:`(?:[^`]|``)++`|(?!{_KEYWORD})[a-z_]\w*+)"
_NUMBER = r"-?\d{1,20}(?:\.\d{1,18})?(?:e[+-]?\d\d?)?\b"
_ESCAPE = r"""\\(?-i:[\\'"nrt%_]|u(?![dD][89a-fA-F])[0-9a-fA-F]{4})"""
_STRING = rf"""(?:'(?:[^'\\]|{_ESCAPE})*+'|"(?:[^"\\]|{_ESCAPE})*+")"""
_OPERAND = rf"\s*+(?>(?:(?:DATE|TIMESTAMP)\s*)?{_STRING}|{_NUMBER}|{_NAME}(?:\.{_NAME})*)\s*+"
_PREDICATE = (
    rf"{_OPERAND}(?:(?:<=>|<>|[<>=!]=|[<>=]|IS\s+(?:NOT\s+)?DISTINCT\s+FROM\b){_OPERAND}"
    rf"|(?:NOT\s+)?(?:IN\s*\({_OPERAND}(?:,{_OPERAND})*+\)|BETWEEN\b{_OPERAND}AND\b{_OPERAND})"
    r"|IS\s+(?:NOT\s+)?(?:NULL|TRUE|FALSE)\b)?"
)
_TERM = rf"(?:[\s(!]|NOT\b)*+(?>{_PREDICATE})[\s)]*+"
_CONDITION = re.compile(rf"{_TERM}(?:(?:AND|OR)\b{_TERM})*+", re.IGNORECASE | re.ASCII)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?(Z|[+-](0\d|1[0-7]):[0-5]\d)?)?)?", re.ASCII)


def create_unsupported_error() -> SparkRequiredError:
    return SparkRequiredError("input.where")


@functools.lru_cache(maxsize=16)
def parse_condition(where: str) -> exp.Expr:
    """Return the syntax tree of `where`, which the caller must not modify."""
    if _CONDITION.fullmatch(where) and "${" not in where:  # Spark substitutes variables, also inside strings
        with contextlib.suppress(sqlglot.errors.SqlglotError, RecursionError):
            return sqlglot.parse_one(where, dialect="spark", into=exp.Condition)
    raise create_unsupported_error()


def parse_column_path(node: exp.Expr) -> list[str] | None:
    """Return the names of a column and of its nested fields, or None if `node` is not a column."""
    if isinstance(node, exp.Dot) and (parent_path := parse_column_path(node.this)):
        return [*parent_path, node.name]
    return [part.name for part in node.parts] if isinstance(node, exp.Column) else None


def parse_literal(node: exp.Expr) -> LiteralValue:
    """Return the value of a literal."""
    match node:
        case exp.Null():
            return None
        case exp.Boolean() | exp.Literal(is_string=True):
            return node.this
        case exp.Literal() | exp.Neg(this=exp.Literal(is_string=False)):
            text = node.name if isinstance(node, exp.Literal) else f"-{node.this.name}"
            return float(text) if "e" in text.lower() else Decimal(text)
        case exp.Cast(this=exp.Literal(is_string=True)):
            return parse_date(node.this.name) if node.is_type("date") else parse_timestamp(node.this.name)
    raise create_unsupported_error()


def parse_timestamp(text: str) -> datetime:
    """Parse a date with an optional time and offset."""
    if _TIMESTAMP.fullmatch(text):
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(text)
    raise create_unsupported_error()


def parse_date(text: str) -> date:
    """Parse YYYY-MM-DD."""
    if len(text) != len("YYYY-MM-DD"):
        raise create_unsupported_error()
    return parse_timestamp(text).date()
