"""Conditions that Arrow evaluates give Spark's result, and all others are left to Spark."""

import contextlib
import math
import random
import time
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from lfm_spark.data.columns import decode_array
from lfm_spark.data.conditions.row_filter import compile_row_filter
from lfm_spark.engines.spark.jvm import override_sql_settings
from lfm_spark.errors import InputError, SparkRequiredError

ROW_COUNT = 120
ZONE = "America/New_York"
NUMBERS = ["0", "-0.0", "1", "-1", "007", "0.1", "1.50", "-2.5", "300", "16777216", "16777217", "1e0", "1E-1", "-0e0"]
NUMBERS += ["9007199254740992", "9007199254740993", "9223372036854775807", "-9223372036854775808", "1.7e9"]
NUMBERS += ["9223372036854775808", "0.100000001490116119", "'1'", "'07'", "'-1'", "'300'", "'1.5'"]
STRINGS = [
    "''",
    "'a'",
    '"A"',
    "'a '",
    "'é'",
    r"'\u00e9'",
    "'😀'",
    r"'\uFFFD'",
    r"'it\'s'",
    '"it\'s"',
    r'"\"q\""',
    "'7'",
]
STRINGS += [r"'a\\b'", r"'a\nb'", r"'\t\r'", r"'5\%\_'", r"'\\n'", "'a -- b /* c */'", "'2024-03-10'", "'`{{ a }}`'"]
TEXTS = ["", "a", "A", "a ", "é", "😀", "\ufffd", "it's", '"q"', "7", "a\\b", "a\nb", "\t\r", "5\\%\\_", "5%_", "\\n"]
TEXTS += ["a -- b /* c */", "2024-03-10", "`{{ a }}`"]
DATES = ["'2024-03-10'", "DATE '2024-03-10'", "date'2024-11-03'", "'1969-12-31'", "'0001-01-01'", '"2024-06-01"']
TIMES = [*DATES, "'2024-03-10 02:30:00'", "'2024-11-03T01:30'", "'2024-06-01 04:00:00.000001'", "'2050-06-01 00:00'"]
TIMES += ["'2024-06-01T04:00:00Z'", "'2024-06-01 09:30:00+05:30'", "TIMESTAMP '2024-06-01 00:00:00'"]
TIMES += ["TIMESTAMP '2024-03-10 03:15:00'", "timestamp '2024-06-01 04:00:00Z'", "'1969-12-31 23:59:59.999999'"]
DATETIMES = [datetime(2024, 3, 10, hour, 30) for hour in (2, 3, 6, 7)] + [datetime(2050, 6, 1, 4)]
DATETIMES += [datetime(2024, 11, 3, hour, 30) for hour in (1, 5, 6)] + [datetime(2024, 3, 10), datetime(2024, 3, 10, 5)]
DATETIMES += [datetime(2024, 6, 1), datetime(2024, 6, 1, 4), datetime(2024, 6, 1, 4, 0, 0, 1)]
NANOSECONDS = [-1, -1001, *(value + 999 for value in pa.array(DATETIMES, pa.timestamp("ns")).cast("int64").to_pylist())]
FLOATS = [0.0, -0.0, 1.0, 0.1, 1.5, -2.5, 16777216.0, 2.0**53, math.nan, -math.nan, math.inf, -math.inf]
# Each column's type, its values besides null, and the literals to compare it with.
COLUMNS = {
    "tiny": (pa.int8(), [0, 1, -1, 7, 44, 127], NUMBERS),
    "unsigned": (pa.uint32(), [0, 1, 7, 300, 2**32 - 1], NUMBERS),
    "Long": (pa.int64(), [0, 1, -1, 7, 300, 1_700_000_000, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)], NUMBERS),
    "huge": (pa.uint64(), [0, 1, 2**53 + 1, 2**63, 2**64 - 1], NUMBERS),
    "single": (pa.float32(), FLOATS, NUMBERS),
    "double": (pa.float64(), FLOATS, NUMBERS),
    "price": (pa.decimal128(10, 2), list(map(Decimal, ["0", "0.1", "1", "1.5", "-2.5", "300"])), NUMBERS),
    "wide": (pa.decimal128(38, 18), list(map(Decimal, ["0", "0.1", "0.100000001490116119", "1"])), NUMBERS),
    "user": (pa.string(), TEXTS, [*STRINGS, "7"]),
    "a.b `c`": (pa.dictionary(pa.int32(), pa.string()), TEXTS, STRINGS),
    "flag": (pa.bool_(), [True, False], ["TRUE", "false", "1", "'true'"]),
    "date": (pa.date32(), [date(2024, 3, 10), date(2024, 11, 3), date(1969, 12, 31), date(1, 1, 1)], TIMES),
    "timestamp": (pa.timestamp("us", "Asia/Tokyo"), DATETIMES, TIMES),
    "local": (pa.timestamp("us"), DATETIMES, TIMES),
    "nanos": (pa.timestamp("ns"), NANOSECONDS, TIMES),
    "nothing": (pa.null(), [], ["1", "1.5", "'a'", "TRUE", "DATE '2024-03-10'"]),
}
NESTED_COLUMNS = {"ctx.long": "Long", "`CTX`.Inner.user": "user", "ctx.inner.`date`": "date"}
OPERATORS = ["=", "==", "!=", "<>", "<", "<=", ">", ">=", "<=>", "IS DISTINCT FROM", "is not distinct from"]


def generate_rows():
    generator = random.Random(0)

    def nest(**children):
        is_null = pa.array([generator.random() < 0.2 for _ in range(ROW_COUNT)])
        return pa.StructArray.from_arrays(list(children.values()), list(children), mask=is_null)

    arrays = {}
    for name, (data_type, values, _) in COLUMNS.items():
        column = [*values, *generator.choices([*values, None, None], k=ROW_COUNT - len(values))]
        generator.shuffle(column)
        arrays[name] = pa.array(column, data_type)
    ctx = nest(Long=arrays["Long"], inner=nest(user=arrays["user"], date=arrays["date"]))
    return pa.table(arrays | {"ctx": ctx, "index": range(ROW_COUNT)})


ROWS = generate_rows()
REFERENCES = {"`a.b ``c```" if " " in name else name: name for name in COLUMNS} | NESTED_COLUMNS


def generate_predicate(generator):
    reference = generator.choice(list(REFERENCES))
    column = generator.choice([reference, reference.upper()])
    literals = [*COLUMNS[REFERENCES[reference]][2], "NULL"]
    first, second = generator.choices(literals, k=2)
    operator = generator.choice(OPERATORS)
    negation = generator.choice(["", "NOT "])
    list_literals = generator.sample(literals, 2) + generator.choice([[], ["null"]])
    forms = [
        f"{column} {operator} {first}",
        f"{first} {operator} {column}",
        f"{column} {operator} {generator.choice(list(REFERENCES))}",
        f"{column} {negation}BETWEEN {first} AND {second}",
        f"{column} {negation}IN ({', '.join(generator.choices(list_literals, k=generator.choice([1, 3, 12])))})",
        f"{column} IS {negation}{generator.choice(['NULL', 'TRUE', 'FALSE'])}",
        generator.choice([column, "flag", "true", "FALSE", "1=1", "2 < -1"]),
    ]
    return generator.choice(forms)


def generate_condition(generator, predicates, depth):
    if not depth:
        return generator.choice(["", "", "NOT ", "!"]) + generator.choice(predicates)
    left, right = (generate_condition(generator, predicates, generator.randrange(depth)) for _ in range(2))
    return generator.choice(["{} AND {}", "{} or {}", "({} OR {})", "NOT({} and\n{})"]).format(left, right)


def evaluate_supported(conditions, rows=ROWS):
    """Return the result for each row, null included, of each of `conditions` that does not need Spark."""
    results = {}
    for condition in conditions:
        with contextlib.suppress(SparkRequiredError):
            results[condition] = compile_row_filter(condition, rows.schema).compute_mask(rows).to_pylist()
    return results


def generate_results(seed, predicate_count):
    """Evaluate each column against each of its literals, random predicates, and random combinations of those."""
    generator = random.Random(seed)
    results = evaluate_supported(generate_predicate(generator) for _ in range(predicate_count))
    combinations = [generate_condition(generator, list(results), 3) for _ in range(predicate_count // 10)]
    combined_results = evaluate_supported(combinations)
    assert len(combined_results) == len(set(combinations))
    comparisons = [
        f"{reference} {operator} {literal}"
        for reference, name in REFERENCES.items()
        for literal in COLUMNS[name][2]
        for operator in ("<", "=")
    ]
    return results | combined_results | evaluate_supported(comparisons)


def find_mismatches(spark_engine, results, rows=ROWS):
    """Evaluate all conditions in one query, and return those for which Spark's result differs from `results`."""
    table = pa.table({name: decode_array(rows[name]) for name in rows.column_names})
    df = spark_engine.to_dataframe(spark_engine.parallelize([table]), table.schema)
    codegen_settings = {"spark.sql.codegen.wholeStage": "false", "spark.sql.codegen.factoryMode": "NO_CODEGEN"}
    with override_sql_settings(spark_engine.spark, codegen_settings):
        spark_rows = df.selectExpr(f"array({', '.join(f'({condition})' for condition in results)})").collect()
    spark_results = zip(*(row[0] for row in spark_rows), strict=True)
    return [where for where, expected in zip(results, spark_results, strict=True) if results[where] != list(expected)]


@pytest.fixture
def local_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", ZONE)
        time.tzset()
        yield
    time.tzset()


@pytest.mark.end_to_end
@pytest.mark.parametrize(("seed", "is_ansi"), [(0, "true"), (1, "false")])
def test_generated_conditions_give_the_result_of_spark(spark_engine, local_zone, seed, is_ansi):
    results = generate_results(seed, predicate_count=1500)
    assert len(results) > 1000
    settings = {"spark.sql.ansi.enabled": is_ansi, "spark.sql.session.timeZone": ZONE}
    with override_sql_settings(spark_engine.spark, settings):
        assert find_mismatches(spark_engine, results) == []


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("n NOT IN (1, NULL)", [False, None, None]),
        ("n NOT IN (1)", [False, True, None]),
        ("n <=> NULL OR N = '2'", [False, True, True]),
        ("n > 1 AND x > 1e30", [False, True, False]),
        ("x = 0.1", [False, False, False]),
        ("NOT n BETWEEN 1.5 AND 2", [True, False, None]),
        ("t >= '2024-06-01'", [False, True, None]),
        ("t >= '2024-06-01 00:00:00Z'", [True, True, None]),
    ],
)
def test_condition_is_evaluated_without_spark(local_zone, where, expected):
    times = pa.array([datetime(2024, 6, 1, 3), datetime(2024, 6, 1, 4), None], pa.timestamp("s", "UTC"))
    rows = pa.table({"n": [1, 2, None], "x": pa.array([0.1, math.nan, 0], pa.float32()), "t": times})
    assert evaluate_supported([where], rows) == {where: expected}


UNSUPPORTED_CONDITIONS = [
    *("abs(long) > 1", "long + 1 > 2", "user LIKE 'a%'", "long IN (SELECT 1)", "date < current_date", "long = 1L"),
    *("current_path = 'a'", "(values IS NULL)", "long > 9223372036854775808"),
    *("long IN (1,)", "long IN ()", "long IN [1]", "long BETWEEN 1 2", "long ISNULL", "long NOT NULL", "long >", " "),
    *("flag; DROP TABLE x", "flag -- comment", "flag) OR (flag", "(flag", "long = 1 = flag", "long = 1or flag"),
    *("user = 'it''s'", r"user = '\d'", r"user = '\uD83D'", r"user = r'\n'", "user = '${env:HOME}'"),
    *("user = 7", "user > DATE '2024-01-01'", "flag = 1", "long", "NULL", "single = 16777217", "single = long"),
    *("tiny = '300'", "long = '1.5'", "long IN ('07')", "long IN (1, '2')", "price = 1e0", "ctx = ctx", "ctx.no = 1"),
    *("date = '2024-02-30'", "date = '2024-1-1'", "date < timestamp", "local IN ('2024-01-01')"),
    *("local < '2024-01-01 00:00:00Z'", "local < TIMESTAMP '2024-03-10 03:15:00'", "timestamp > '1900-01-01'"),
    "(" * 2000 + "flag" + ")" * 2000,
]


def test_other_conditions_are_left_to_spark(local_zone):
    assert evaluate_supported(UNSUPPORTED_CONDITIONS) == {}
    assert evaluate_supported(["a = 1"], pa.table({"a": [1], "A": [1]})) == {}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TZ", "GMT+5"),
        ("JAVA_TOOL_OPTIONS", "-Duser.timezone=UTC"),
        ("PYSPARK_SUBMIT_ARGS", "--conf spark.sql.session.timeZone=UTC pyspark-shell"),
        ("SPARK_CONF_DIR", "."),
    ],
)
def test_time_without_offset_is_left_to_spark_if_its_zone_is_uncertain(monkeypatch, tmp_path, name, value):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spark-defaults.conf").write_text("spark.sql.session.timeZone UTC\n")
    monkeypatch.setenv(name, value)
    with_offset = "timestamp > '2024-06-01 00:00:00Z'"
    assert list(evaluate_supported(["timestamp > '2024-06-01'", with_offset])) == [with_offset]


def test_missing_column_is_rejected_with_the_column_names():
    with pytest.raises(InputError, match=r"uses the column 'consent'.* columns are: tiny, unsigned"):
        compile_row_filter("flag AND consent", ROWS.schema)
