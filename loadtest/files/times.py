"""Reads a column of times: numbers, dates or clock times.

`01/02/2024` and `1,250` each have two readings. Both are carried down the column until some row
rules one out, so no row is guessed on its own.
"""

import math
import re
from array import array
from datetime import UTC, date, datetime
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from loadtest.files.cells import number_readings
from loadtest.files.problems import at_line, shown
from loadtest.files.text import TextFile

NUMBER, DATE, ZONED_DATE, CLOCK = "a number", "a date", "a date with a time zone", "a clock time"

_Readings = tuple[str, float | None, float | None]
_ISO = "2024-01-31 18:15:46.5"
_DAY_S = 86_400
_EPOCH = datetime(1970, 1, 1)
_ZONED_EPOCH = _EPOCH.replace(tzinfo=UTC)
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_MOMENT = re.compile(
    r"(?:(?P<day>.{6,40}?)(?:,?\s+|[T:_]))??"
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?\s*(?P<half>[AP]M)?"
    r"\s*(?P<utc>Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?",
    re.IGNORECASE,
)


class TimeColumn:
    def __init__(self, file: TextFile, name: str, separator: str) -> None:
        self.kind = ""
        self._file, self._name, self._separator = file, name, separator
        # With a decimal point or the day first; and with a decimal comma or the month first.
        self._usual: array[float] | None = array("d")
        self._other: array[float] | None = array("d")
        self._first_doubt: tuple[int, object] | None = None

    def add(self, value: object, line: int) -> None:
        kind, usual, other = self._read(value)
        if usual is None and other is None:
            what = "empty" if value in (None, "") else shown(value)
            raise ValueError(f"{self._name} is {what}; write seconds, or a date such as {_ISO}")
        if kind != self.kind:
            if self.kind:
                raise ValueError(f"{self._name} is {kind}, but {self.kind} in the rows above")
            self.kind = kind
        if usual is None:
            self._usual = None
        elif self._usual is not None:
            if kind == CLOCK and self._usual and abs(usual - self._usual[-1]) > _DAY_S / 2:
                raise ValueError(f"{self._name} may have passed midnight; write it as {_ISO}")
            self._usual.append(usual)
        if other is None:
            self._other = None
        elif self._other is not None:
            self._other.append(other)
            if other != usual and not self._first_doubt:
                self._first_doubt = line, value
        if self._usual is None and self._other is None:
            raise ValueError(f"{self._name} is {shown(value)}, not spelt like the rows above")

    def values(self) -> NDArray[np.float64]:
        """Numbers as written; dates and clock times in seconds."""
        readings = [np.frombuffer(one) for one in (self._usual, self._other) if one is not None]
        # Both readings may give the same gaps, as when every row is on one day.
        if len(readings) == 1 or not self._first_doubt or np.ptp(readings[0] - readings[1]) < 1e-5:
            return readings[0]
        line, value = self._first_doubt
        if self.kind != NUMBER:
            cause = f"may have the day or the month first; write dates as {_ISO}"
        elif "," not in str(value) and self._separator != ";":
            return readings[0]
        elif len(rising := [one for one in readings if (np.diff(one) >= 0).all()]) == 1:
            mark = "point" if rising[0] is readings[0] else "comma"
            self._file.warn(
                f"{shown(value)} on line {line} is read with the {mark} as the decimal mark, "
                "because only then are the times in order"
            )
            return rising[0]
        else:
            cause = "may hold a decimal or a thousands mark; write whole milliseconds as `time_ms`"
        raise at_line(self._file.path, line, f"{self._name} is {shown(value)}, which {cause}")

    def _read(self, value: object) -> _Readings:
        if type(value) is int or type(value) is float:
            return (NUMBER, value, value) if abs(value) < 1e20 else (NUMBER, None, None)
        if type(value) is not str:
            return NUMBER, None, None
        if ":" in value:
            return _moment(value)
        if value.isdecimal() and len(value) < 20:
            return NUMBER, float(value), float(value)
        if self._other is None and value.replace(".", "", 1).isdecimal() and len(value) < 20:
            return NUMBER, float(value), None
        point, comma = number_readings(value)
        if not math.isfinite(point or 0) or not math.isfinite(comma or 0):
            return NUMBER, None, None
        return NUMBER, point, comma


def _moment(text: str) -> _Readings:
    if text[4:5] == "-":
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            pass
        else:
            zoned = moment.tzinfo is not None
            seconds = (moment - (_ZONED_EPOCH if zoned else _EPOCH)).total_seconds()
            return ZONED_DATE if zoned else DATE, seconds, seconds
    found = _MOMENT.fullmatch(text.strip())
    if not found:
        return DATE, None, None
    day, hour, minute, second, half, utc, sign, hours, minutes = found.groups()
    hour = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    seconds = hour * 3600 + int(minute) * 60 + float(second.replace(",", ".") if second else 0)
    if sign:
        seconds -= int(f"{sign}1") * (int(hours) * 3600 + int(minutes or 0) * 60)
    if not day:
        # Without its third part, 15:46 may be hours and minutes, or minutes and seconds.
        return (CLOCK, seconds, seconds) if second else (CLOCK, None, None)
    usual, other = _midnights(day) if hour < 24 else (None, None)
    return (
        ZONED_DATE if utc or sign else DATE,
        None if usual is None else usual + seconds,
        None if other is None else other + seconds,
    )


@lru_cache(maxsize=1024)
def _midnights(text: str) -> tuple[int | None, int | None]:
    """The day's start in seconds, with the day first and with the month first."""
    numbers = re.findall(r"\d+", text)
    words = [word[:3] for word in re.findall("[a-z]{3,}", text.lower())]
    months = [number for number, name in enumerate(_MONTHS.split(), 1) if name in words]
    if len(months) == 1 and len(numbers) == 2:
        day, year = sorted(numbers, key=len)
        return (_midnight(year, str(months[0]), day),) * 2
    if months or len(numbers) != 3:
        return None, None
    if len(numbers[0]) == 4:
        return (_midnight(*numbers),) * 2
    day, month, year = numbers
    # No country writes the month first with dots.
    return _midnight(year, month, day), None if "." in text else _midnight(year, day, month)


def _midnight(year: str, month: str, day: str) -> int | None:
    try:
        start = date(int(year) + (2000 if len(year) == 2 else 0), int(month), int(day))
    except (ValueError, OverflowError):
        return None
    return (start - _EPOCH.date()).days * _DAY_S
