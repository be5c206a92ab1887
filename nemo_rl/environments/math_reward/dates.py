"""Read dates and times of day."""

import re
from typing import NamedTuple

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    spelling: number for number, name in enumerate(_MONTHS.split(), start=1) for spelling in (name, name[:3])
}
_MONTH = rf"(?P<month>{'|'.join(_MONTH_NUMBERS)})\b\.?"
_DAY = r"(?P<day>\d\d?) ?(?:st|nd|rd|th)?\b"
_YEAR = r"(?: ?,? ?(?P<year>\d{4}))?"
_DATES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<year>\d{4})(?P<mark>[-/])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        r"(?P<year>\d{4})年(?P<month>\d\d?)月(?P<day>\d\d?)日",
        rf"\b{_MONTH} {_DAY}{_YEAR}",
        rf"{_DAY} ?(?:of )?{_MONTH}{_YEAR}",
        r"(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)(?P<year>\d{4})",
    )
]
_TIME = re.compile(
    r"(?P<hour>\d\d?)(?: ?: ?(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?| o'clock|(?= ?[ap]\.?m\b))"
    r"(?: ?(?P<half>[ap])\.? ?m\b\.?)?",
    re.IGNORECASE,
)


class Date(NamedTuple):
    year: int | None
    month: int
    day: int
    is_ambiguous: bool = False  # `01/05/2024` may begin with the month or the day, so it equals only itself


class Time(NamedTuple):
    hour: int  # from 0 to 23 if `half_is_known`
    minute: int
    second: int
    half_is_known: bool  # whether it says, by am, pm or an hour above 12, which half of the day it is in


def find_date(text: str) -> tuple[Date, re.Match[str]] | None:
    """Return the first date in `text`, and where it is."""
    for pattern in _DATES:
        if (match := pattern.search(text)) and (date := _date(match.groupdict())):
            return date, match
    return None


def find_time(text: str) -> tuple[Time, re.Match[str]] | None:
    """Return the first time of day in `text`, and where it is."""
    match = _TIME.search(text)
    if not match:
        return None
    hour = int(match["hour"])
    if hour > 23 or (match["half"] and not 1 <= hour <= 12):
        return None
    half_is_known = bool(match["half"]) or not 1 <= hour <= 12
    if match["half"]:
        hour %= 12
        if match["half"].lower() == "p":
            hour += 12
    return Time(hour, int(match["minute"] or 0), int(match["second"] or 0), half_is_known), match


def _date(parts: dict[str, str]) -> Date | None:
    year = int(parts["year"]) if parts["year"] else None
    if "first" in parts:
        first = int(parts["first"])
        second = int(parts["second"])
        if max(first, second) <= 12:
            return Date(year, first, second, is_ambiguous=first != second)
        date = Date(year, month=min(first, second), day=max(first, second))
    else:
        month = _MONTH_NUMBERS.get(parts["month"].lower()) or int(parts["month"])
        date = Date(year, month, int(parts["day"]))
    return date if 1 <= date.month <= 12 and 1 <= date.day <= 31 else None
