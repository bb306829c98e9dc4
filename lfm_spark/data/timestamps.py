"""Parsing of time columns of any Arrow type to int64 microseconds since 1970."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.columns import get_value_type, has_metadata, is_number, is_temporal, is_text, reject_values, to_mask
from lfm_spark.data.date_order import DateOrderEvidence
from lfm_spark.data.interactions import NULL_TIMESTAMP
from lfm_spark.data.values import NUMBER_PATTERN, create_type_error, trim_text
from lfm_spark.errors import InputError
from lfm_spark.temporal.formats import parse_formatted_times
from lfm_spark.temporal.zones import convert_local_to_utc, get_zone_names, load_zone

SECOND = 10**6
DAY = 86_400 * SECOND
MIXED_ZONES = {b"lfm.mixed_zones": b"true"}  # field metadata: files without a time zone were read as UTC
YEAR_1980 = 315_532_800 * SECOND

_INVALID_TIMESTAMP = (
    "which is not a timestamp. Use ISO 8601, such as 2024-03-31T18:30:00Z, or epoch numbers, "
    'or give the format in input.time_format, or set columns.timestamp to "" to use no times'
)
_UNKNOWN_ZONE = "whose time zone is not known. Give it as an offset, like +01:00"
_MONTH = np.timedelta64(1, "M")
_YEAR_1000 = -30_610_224_000 * SECOND
_UNIT_LIMITS = (10**11, 10**14, 10**17)  # an epoch number below the first is in seconds, then in ms, then in µs
# The digit counts of dates from 20240131 to 20240131093000123, each with its range of accepted years.
_DIGIT_YEARS = {8: (1900, 2100), 10: (2000, 2100), 12: (1900, 2100), 14: (1900, 2100), 17: (1900, 2100)}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_BEFORE_YEAR = r"\d\d?[/.-]\d\d?[/.-]|\d\d?[ /-][A-Za-z]{3,}[ /-]"
# Substitutions that give the field order of ISO 8601. They read 01/02/2024 day first, which `_order_dates` corrects.
_NORMALIZATIONS = (
    (rf"^({_BEFORE_YEAR})(69|[7-9]\d)($|[ ,T])", r"\119\2\3"),
    (rf"^({_BEFORE_YEAR})(\d\d)($|[ ,T])", r"\120\2\3"),
    (r"^(\d{4})(\d\d)(\d\d)[T ](\d\d):?(\d\d):?(\d\d)", r"\1-\2-\3T\4:\5:\6"),
    (r"^(\d\d?)[/.-](\d\d?)[/.-](\d{4}),?", r"\3-\2-\1"),
    (r"^(?:[A-Za-z]{3}, )?(\d\d?)[ /-]([A-Za-z]{3})[a-z]*[ /-](\d{4})[:,]? ?", r"\3-\2-\1 "),
    (r"^([A-Za-z]{3})[a-z]* (\d\d?),? (\d{4}),?", r"\3-\1-\2"),
)
_EITHER_ORDER = r"^\d\d?[/-]\d\d?[/-]"  # with dots, the day is always first
_SHORT_YEAR = r"^(?P<first>\d\d?)[/.-](?P<middle>\d\d?)[/.-](?P<last>\d\d)(?:$|[ ,T])"
_OFFSET_OUT_OF_RANGE = r"[+-](?:(?:2[4-9]|[3-9]\d)(?::?\d\d)?|\d\d:?[6-9]\d)$"
_INVALID_OFFSET = "whose offset from UTC is out of range. Correct it, or leave it out with input.where"
_ISO = (
    r"^(?P<year>\d{4})[-/.](?P<month>\d\d?|[A-Za-z]{3})(?:[-/.](?P<day>\d\d?)"
    r"(?:(?:T| +)(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:[.,](?P<fraction>\d*))?)?)?"
    r" *(?P<meridiem>[AaPp][Mm]\b)? *(?P<zone>Etc/GMT[+-]?\d\d?|[A-Za-z](?:[A-Za-z_/]|[\d-][A-Za-z])*)?"
    r"(?:(?P<sign>[+-])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?(?: [A-Z]+|\[.+\])?)?)?)? *$"
)


def check_timestamp_column(column: pa.Field, zone: str) -> None:
    """Reject a column that `TimestampParser` cannot read in `zone`."""
    data_type = get_value_type(column.type)
    if not (is_number(data_type) or is_text(data_type) or is_temporal(data_type) or data_type == pa.null()):
        raise create_type_error(column, "timestamps", "columns.timestamp")
    if zone != "UTC" and has_metadata(column, MIXED_ZONES):
        raise InputError(
            f"Column {column.name!r} has a time zone in some files and none in others, so input.timezone cannot "
            "be applied. Rewrite the files with one type."
        )


def get_window_bounds(run_date: date, days: int | None, zone: str) -> tuple[int | None, int]:
    """Return [start, end) in microseconds of the `days` that end with `run_date`. Without `days`, start is None."""

    def get_midnight(offset: int) -> int:
        return int(datetime.combine(run_date + timedelta(offset), time(), load_zone(zone)).timestamp()) * SECOND

    return None if days is None else get_midnight(1 - days), get_midnight(1)


def _to_micros(timestamps: pa.Array) -> np.ndarray:
    return np.asarray(timestamps.view(pa.int64()).fill_null(NULL_TIMESTAMP).to_numpy())


def _convert_to_utc(micros: np.ndarray, zone: str) -> np.ndarray:
    """Convert local times in `zone` to UTC as `convert_local_to_utc` does, keeping NULL_TIMESTAMP."""
    if zone == "UTC":
        return micros
    is_missing = micros == NULL_TIMESTAMP
    return np.where(is_missing, NULL_TIMESTAMP, convert_local_to_utc(np.where(is_missing, 0, micros), zone))


def _combine_fields(fields: Sequence[np.ndarray]) -> np.ndarray:
    """Convert arrays of year, month, day, hour, minute and second to local microseconds, or NULL_TIMESTAMP."""
    year, month, day, hour, minute, second = fields
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    first_day = months.astype("datetime64[D]").astype(np.int64)
    next_first_day = (months + _MONTH).astype("datetime64[D]").astype(np.int64)
    is_valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= next_first_day - first_day)
    is_valid &= (hour < 24) & (minute < 60) & (second <= 60)
    micros = (first_day + day - 1) * DAY + ((hour * 60 + minute) * 60 + second) * SECOND
    return np.where(is_valid, micros, NULL_TIMESTAMP)


def _parse_month(name: str) -> int:
    """Return the number of a month given in digits or in three letters, or 0 for an unknown name."""
    if name.isdigit():
        return int(name)
    return _MONTHS.index(name.lower()) + 1 if name.lower() in _MONTHS else 0


def _decode_digit_dates(numbers: np.ndarray, digit_count: int) -> np.ndarray:
    """Convert numbers such as 202401311830 to local microseconds, with NULL_TIMESTAMP for an invalid date."""
    padded = numbers * 10 ** (17 - digit_count)
    fields = [padded // 10**13, *(padded // 10**power % 100 for power in (11, 9, 7, 5, 3))]
    micros = _combine_fields(fields)
    return np.where(micros == NULL_TIMESTAMP, NULL_TIMESTAMP, micros + padded % 1000 * 1000)


def _convert_epoch_numbers(numbers: np.ndarray) -> np.ndarray:
    """Convert epoch numbers to int64 microseconds. Each one's magnitude gives its unit: s, ms, µs or ns."""
    if numbers.min(initial=0) >= 0 and numbers.max(initial=0) < _UNIT_LIMITS[0]:
        micros = numbers * SECOND
    else:
        magnitudes = np.abs(numbers)
        is_in_unit = [magnitudes < limit for limit in _UNIT_LIMITS]
        micros = np.select(is_in_unit, [numbers * SECOND, numbers * 1000, numbers], numbers // 1000)
    return micros if micros.dtype == np.int64 else np.rint(micros).astype(np.int64)


@dataclass(frozen=True)
class DigitDateCounts:
    """The counts of valid and invalid dates among numbers that start with a year, such as 20240131."""

    valid_count: int = 0
    invalid_count: int = 0
    invalid_example: str = ""

    def __add__(self, other: DigitDateCounts) -> DigitDateCounts:
        return DigitDateCounts(
            self.valid_count + other.valid_count,
            self.invalid_count + other.invalid_count,
            max(self.invalid_example, other.invalid_example),
        )

    def is_coincidental(self, column_name: str) -> bool:
        """Return whether most numbers are invalid dates, as in a counter. Raise if only up to half of them are."""
        if 0 < self.invalid_count <= self.valid_count:
            raise InputError(
                f"Column {column_name!r} holds dates written as digits, but also '{self.invalid_example}', which is "
                "not a date. Correct such rows, or leave them out with input.where."
            )
        return 0 < self.valid_count < self.invalid_count


@dataclass
class TimestampParser:
    """Parses each value independently, so that the result does not depend on batch boundaries."""

    name: str  # of the column
    zone: str  # of the values that have none
    parses_digit_dates: bool = True  # whether a number such as 20240131 is a date
    requires_calendar: bool = False  # whether times are compared with a date, so that a counter is rejected
    time_format: str | None = None  # that all text must match
    day_first: bool | None = None  # the order for dates that are valid in both; None reads them day first
    digit_date_counts: DigitDateCounts = field(default_factory=DigitDateCounts)
    date_order: DateOrderEvidence = field(default_factory=DateOrderEvidence)

    def parse_values(self, values: pa.Array) -> np.ndarray:
        """Return int64 microseconds, with NULL_TIMESTAMP for null, NaN and blank values. Reject invalid values."""
        if values.null_count == len(values):
            return np.full(len(values), NULL_TIMESTAMP)
        if is_temporal(values.type):
            zone = getattr(values.type, "tz", None)
            micros = _to_micros(values.cast(pa.timestamp("us", zone), safe=False))
            return micros if zone else _convert_to_utc(micros, self.zone)
        if self.time_format and is_text(values.type):
            return self._parse_formatted(trim_text(values), self.time_format)
        if self.time_format and (digits := f"{datetime(2000, 1, 1):{self.time_format}}").isdigit():
            text = pc.ascii_lpad(values.cast(pa.string()), len(digits), "0")  # a number has lost its leading zeros
            return self._parse_formatted(text, self.time_format)
        return self._parse_text(trim_text(values)) if is_text(values.type) else self._parse_numbers(values)

    def _parse_formatted(self, text: pa.Array, time_format: str) -> np.ndarray:
        """Parse `text` with `time_format`. A year below 1000 is a mismatch: %Y has matched a two-digit year."""
        micros = _to_micros(parse_formatted_times(text, time_format))
        reason = f"which does not match input.time_format={time_format!r}. Correct the value or the format"
        reject_values(self.name, text, to_mask(text.is_valid()) & (micros < _YEAR_1000), reason)
        if "%z" not in time_format:
            return _convert_to_utc(micros, self.zone)
        reject_values(self.name, text, to_mask(pc.match_substring_regex(text, _OFFSET_OUT_OF_RANGE)), _INVALID_OFFSET)
        return micros

    def _parse_numbers(self, values: pa.Array) -> np.ndarray:
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values), None, values)
        try:
            converted = values.cast(pa.int64())
        except pa.ArrowInvalid:
            converted = values.cast(pa.float64(), safe=False)
        is_present = to_mask(converted.is_valid())
        numbers = converted.drop_null().to_numpy()
        values = values.drop_null()
        if numbers.dtype != np.int64:
            reject_values(self.name, values, ~(np.abs(numbers) < 1e21), _INVALID_TIMESTAMP)
        micros = _convert_epoch_numbers(numbers)
        is_date = self._apply_digit_dates(numbers, micros)
        if self.requires_calendar:
            reject_values(self.name, values, (micros < YEAR_1980) & ~is_date, _INVALID_TIMESTAMP)
        if len(micros) == len(is_present):
            return micros
        timestamps = np.full(len(is_present), NULL_TIMESTAMP)
        timestamps[is_present] = micros
        return timestamps

    def _apply_digit_dates(self, numbers: np.ndarray, micros: np.ndarray) -> np.ndarray:
        """Overwrite `micros` where the number is a date written as digits, and return the mask of those rows."""
        is_date = np.zeros(len(numbers), bool)
        if not (self.parses_digit_dates and len(numbers)):
            return is_date
        min_number = numbers.min()
        max_number = numbers.max()
        for digit_count, years in _DIGIT_YEARS.items():
            low, high = (year * 10 ** (digit_count - 4) for year in years)
            if max_number < low or min_number >= high:
                continue
            rows = np.flatnonzero((numbers >= low) & (numbers < high))
            local = _decode_digit_dates(numbers[rows].astype(np.int64), digit_count)
            is_valid = (local != NULL_TIMESTAMP) & (numbers[rows] % 1 == 0)
            micros[rows[is_valid]] = _convert_to_utc(local[is_valid], self.zone)
            is_date[rows[is_valid]] = True
            invalid_numbers = numbers[rows[~is_valid]]
            example = str(invalid_numbers[0]) if len(invalid_numbers) else ""
            self.digit_date_counts += DigitDateCounts(int(is_valid.sum()), len(invalid_numbers), example)
        return is_date

    def _parse_text(self, text: pa.Array) -> np.ndarray:
        for zone in ("UTC", None):  # Arrow's own parser is several times faster, if it accepts every value
            with contextlib.suppress(pa.ArrowInvalid):
                text[:100].cast(pa.timestamp("us", zone))
                return self.parse_values(text.cast(pa.timestamp("us", zone)))
        micros = np.full(len(text), NULL_TIMESTAMP)
        is_integer = to_mask(pc.match_substring_regex(text, r"^-?\d{1,18}$"))
        is_float = to_mask(pc.match_substring_regex(text, NUMBER_PATTERN)) & ~is_integer
        micros[is_integer] = self._parse_numbers(text.filter(pa.array(is_integer)).cast(pa.int64()))
        floats = pc.ascii_ltrim(text.filter(pa.array(is_float)), "+").cast(pa.float64())
        micros[is_float] = self._parse_numbers(floats)
        is_date_text = to_mask(text.is_valid()) & ~is_integer & ~is_float
        micros[is_date_text] = self._parse_date_text(text.filter(pa.array(is_date_text)))
        return micros

    def _parse_date_text(self, text: pa.Array) -> np.ndarray:
        """Parse text in the date formats of ISO 8601, of SQL and of server logs."""
        match = pc.extract_regex(text, _ISO)
        normalized = text
        if is_normalized := match.null_count > 0:
            for pattern, replacement in _NORMALIZATIONS:
                if to_mask(pc.match_substring_regex(normalized, pattern)).any():  # much faster than a replacement
                    normalized = pc.replace_substring_regex(normalized, pattern, replacement)
            match = pc.extract_regex(normalized, _ISO)
        reject_values(self.name, text, to_mask(match.is_null()), _INVALID_TIMESTAMP)
        fields = _extract_fields(match)
        micros = self._order_dates(text, fields) if is_normalized else _combine_fields(fields)
        reject_values(self.name, text, micros == NULL_TIMESTAMP, _INVALID_TIMESTAMP)
        fraction = pc.utf8_slice_codeunits(pc.ascii_rpad(match.field("fraction"), 6, "0"), 0, 6)
        micros += fraction.cast(pa.int64()).to_numpy()
        return self._apply_zones(text, match, micros)

    def _apply_zones(self, text: pa.Array, match: pa.StructArray, micros: np.ndarray) -> np.ndarray:
        """Convert the local `micros` to UTC in place, by each value's offset, else its zone name, else `zone`."""
        is_east, is_west = (to_mask(pc.equal(match.field("sign"), sign)) for sign in "+-")
        zone_hour = _parse_group(match, "zone_hour")
        zone_minute = _parse_group(match, "zone_minute")
        reject_values(self.name, text, (zone_hour > 23) | (zone_minute > 59), _INVALID_OFFSET)
        micros -= (is_east.astype(np.int64) - is_west) * (zone_hour * 60 + zone_minute) * 60 * SECOND
        for zone in pc.unique(match.field("zone")).to_pylist():
            is_in_zone = to_mask(pc.equal(match.field("zone"), zone)) & ~is_east & ~is_west
            if zone.upper() not in ("Z", "UT", "UTC", "GMT") and is_in_zone.any():
                if zone and zone not in get_zone_names():
                    reject_values(self.name, text, is_in_zone, _UNKNOWN_ZONE)
                micros[is_in_zone] = _convert_to_utc(micros[is_in_zone], zone or self.zone)
        return micros

    def _order_dates(self, text: pa.Array, fields: Sequence[np.ndarray]) -> np.ndarray:
        """Return the local times of `fields`, which read `text` day first, and add to `date_order`.

        The day and the month are swapped where only that gives a date, or where both do and `day_first` is False.
        """
        year, month, day, *time_fields = fields
        is_swappable = to_mask(pc.match_substring_regex(text, _EITHER_ORDER))
        day_first = _combine_fields(fields)
        month_first = np.where(is_swappable, _combine_fields([year, day, month, *time_fields]), NULL_TIMESTAMP)
        is_day_first = day_first != NULL_TIMESTAMP
        is_month_first = month_first != NULL_TIMESTAMP
        self.date_order += _collect_year_evidence(text) + DateOrderEvidence(
            day_first=_get_example(text, is_swappable & is_day_first & ~is_month_first),
            month_first=_get_example(text, is_month_first & ~is_day_first),
            ambiguous=_get_example(text, is_day_first & is_month_first & (day != month)),
        )
        return np.where(is_month_first if self.day_first is False else ~is_day_first, month_first, day_first)


def _parse_group(match: pa.StructArray, group_name: str, default: str = "0") -> np.ndarray:
    """Return a regex group's digits as int64, with `default` where the group is empty."""
    digits = pc.if_else(pc.equal(match.field(group_name), ""), default, match.field(group_name))
    return np.asarray(digits.cast(pa.int64()).to_numpy())


def _extract_fields(match: pa.StructArray) -> list[np.ndarray]:
    """Return the int64 year, month, day, hour (of 24), minute and second of each match of `_ISO`."""
    meridiem = pc.ascii_lower(match.field("meridiem"))
    hour = _parse_group(match, "hour")
    hour = np.where(to_mask(pc.equal(meridiem, "")), hour, hour % 12 + 12 * to_mask(pc.equal(meridiem, "pm")))
    encoded_months = match.field("month").dictionary_encode()
    month_numbers = np.array([_parse_month(name) for name in encoded_months.dictionary.to_pylist()], np.int64)
    return [
        _parse_group(match, "year"),
        month_numbers[encoded_months.indices.to_numpy()],
        _parse_group(match, "day", "1"),
        hour,
        _parse_group(match, "minute"),
        _parse_group(match, "second"),
    ]


def _get_example(text: pa.Array, mask: np.ndarray) -> str:
    return str(text[int(mask.argmax())].as_py())[:80] if mask.any() else ""


def _collect_year_evidence(text: pa.Array) -> DateOrderEvidence:
    """Collect the evidence of values such as 15/01/24 on whether their first number is the year."""
    matches = pc.match_substring_regex(text, _SHORT_YEAR)
    numbers = pc.extract_regex(text.filter(matches), _SHORT_YEAR)
    first, middle, last = (numbers.field(index).cast(pa.int64()).to_numpy() for index in range(3))
    zeros = np.zeros_like(first)
    is_invalid = _combine_fields([2000 + first, middle, last, zeros, zeros, zeros]) == NULL_TIMESTAMP
    has_one_digit = to_mask(pc.equal(pc.utf8_length(numbers.field("first")), 1))
    return DateOrderEvidence(
        short_year=_get_example(text, to_mask(matches)),
        first_numbers=frozenset(np.unique(first).tolist()),
        last_numbers=frozenset(np.unique(last).tolist()),
        excludes_year_first=bool((is_invalid | has_one_digit).any()),
    )
