"""Reads a column of times: numbers, dates or clock times.

`01/02/2024` and `1,250` each have two readings. Both are carried down the column until some row
rules one out, so no row is guessed on its own. dateutil reads the dates.
"""

import re
from array import array
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from math import isnan, nan
from typing import Any

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from loadtest.files.cells import number_readings
from loadtest.files.problems import at_line, shown
from loadtest.files.text import Source

NUMBER, DATE, ZONED_DATE, CLOCK = "a number", "a date", "a date with a time zone", "a clock time"

# A cell's kind; its value with a decimal point or the day first; and its value with a decimal comma
# or the month first. A reading that cannot be is NaN.
_Readings = tuple[str, float, float]
_ISO = "2024-01-31 18:15:46.5"
_DAY_S = 86_400
_LARGEST = 1e20  # beyond Unix time in nanoseconds
_EPOCH = datetime(1970, 1, 1)
_ZONED_EPOCH = _EPOCH.replace(tzinfo=UTC)
# The seconds are cut out, so that dateutil, at 50 µs a date, is asked only once for each minute.
_MOMENT = re.compile(
    r"(.{0,40}?)[T:_,\s]*(?<!\d)(\d\d?):(\d\d)(?::([0-6]\d(?:[.,]\d+)?))?(?!:)(\D.*)?"
)
_DAY_OR_MONTH_FIRST = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)\w*\W*)?(\d\d?)(\W+)(\d\d?)\W+\d+\.?", re.I
)


class TimeColumn:
    def __init__(self, file: Source, name: str, separator: str) -> None:
        self.kind = ""
        self._file, self._name, self._separator = file, name, separator
        self._usual, self._other = array("d"), array("d")
        self._usual_fits = self._other_fits = True  # every row so far
        self._first_doubt: tuple[int, object] | None = None

    def __len__(self) -> int:
        return len(self._usual)

    def add(self, value: object, line: int) -> None:
        kind, usual, other = self._read(value)
        if isnan(usual) and isnan(other):
            what = "empty" if value in (None, "") else shown(value)
            raise ValueError(f"{self._name} is {what}; write seconds, or a date such as {_ISO}")
        self.kind = self.kind or kind
        if kind != self.kind:
            raise ValueError(f"{self._name} is {kind}, but {self.kind} in the rows above")
        if kind == CLOCK and self._usual and abs(usual - self._usual[-1]) > _DAY_S / 2:
            raise ValueError(f"{self._name} may have passed midnight; write it as {_ISO}")
        self._usual_fits &= not isnan(usual)
        self._other_fits &= not isnan(other)
        if not (self._usual_fits or self._other_fits):
            raise ValueError(f"{self._name} is {shown(value)}, not spelt like the rows above")
        if other != usual and not self._first_doubt:
            self._first_doubt = line, value
        self._usual.append(usual)
        self._other.append(other)

    def values(self) -> NDArray[np.float64]:
        """Numbers as written; dates and clock times in seconds."""
        both = np.frombuffer(self._usual), np.frombuffer(self._other)
        readings = [one for one in both if not np.isnan(one).any()]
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
        if type(value) is str and ":" in value:
            return _moment(value)
        # Digits alone need no search for their mark, nor a point once the comma is ruled out.
        text = str(value)
        if (text if self._other_fits else text.replace(".", "", 1)).isdecimal():
            value = float(text)
        point, comma = (value, value) if type(value) in (int, float) else number_readings(text)
        return NUMBER, _in_range(point), _in_range(comma)


def _in_range(number: Any) -> float:
    return number if number is not None and abs(number) < _LARGEST else nan


def _moment(text: str) -> _Readings:
    if text[4:5] == "-":
        with suppress(ValueError):  # Most traces are in ISO's form, which Python reads far quicker.
            moment = datetime.fromisoformat(text)
            seconds = _seconds(moment)
            return ZONED_DATE if moment.tzinfo else DATE, seconds, seconds
    found = _MOMENT.fullmatch(text.strip())
    # Without its third part, 15:46 may be hours and minutes, or minutes and seconds.
    if not found or not (found[1] or found[4]):
        return DATE, nan, nan
    day, hour, minute, second, rest = found.groups("")
    kind, usual, other = _minute(day, int(hour), minute, rest)
    seconds = float(second.replace(",", ".") or 0)
    return kind, usual + seconds, other + seconds


@lru_cache(maxsize=4096)
def _minute(day: str, hour: int, minute: str, rest: str) -> _Readings:
    # A stopwatch runs past 24 hours.
    days, hour = (0, hour) if day else divmod(hour, 24)
    # dateutil would read GMT+0530 as POSIX does, five and a half hours west.
    rest = re.sub(r"(?i)(?:UTC|GMT)(?=[+-])", " ", rest).upper()
    numeric = _DAY_OR_MONTH_FIRST.fullmatch(day)
    try:
        moment = parser.parse(
            f"{day} {hour}:{minute}{rest}", default=_EPOCH, dayfirst=bool(numeric), tzinfos=_offset
        )
    except (ValueError, OverflowError):
        return DATE, nan, nan
    kind = CLOCK if not day else ZONED_DATE if moment.tzinfo else DATE
    if day and moment.year == _EPOCH.year and "70" not in day:  # it has no year
        return kind, nan, nan
    if numeric:
        first, mark, second = int(numeric[1]), numeric[2], int(numeric[3])
        # No country puts the month before a dot.
        return kind, _on(moment, first, second), nan if "." in mark else _on(moment, second, first)
    seconds = _seconds(moment) + days * _DAY_S
    return kind, seconds, seconds


def _on(moment: datetime, day: int, month: int) -> float:
    """NaN if there is no such day. dateutil would swap the two and say nothing."""
    try:
        return _seconds(moment.replace(day=day, month=month))
    except ValueError:
        return nan


def _offset(name: str | None, seconds: int | None) -> int | None:
    if name and seconds is None:
        raise ValueError("a zone's name, such as IST or CST, may stand for several offsets")
    return seconds


def _seconds(moment: datetime) -> float:
    return (moment - (_ZONED_EPOCH if moment.tzinfo else _EPOCH)).total_seconds()
