"""What one value means, whichever type a reader of files gave it."""

import contextlib
import datetime
import enum
import functools
import numbers
import re
import uuid
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np
from dateutil import parser

# A unit is one of these, or what is written beside a number, such as "# kg" or "$#".
NUMBER, DURATION = "numbers", "durations or times of day"
DATE, ZONED_DATE = "dates", "dates with a time zone"
TIMES = (DATE, ZONED_DATE, DURATION)
EPOCHS = {
    DATE: datetime.datetime(1970, 1, 1),
    ZONED_DATE: datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC),
}
# Text that some readers of CSV turn into missing values or booleans, and others leave.
MISSING = frozenset(
    ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None")
)
_BOOLEANS = {"false": 0, "true": 1}

_CLOCK = re.compile(
    r"(?<!\d)(\d{1,3})(?::([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?|(?= ?[ap]m\b))(?: ?([ap])m)?(?![\d:])",
    re.IGNORECASE,
)
_DAYS = re.compile(r"(?:(-?\d+) days?,? ?\+?)?")
_PERIOD = re.compile(r"(?=.*?(\d{4}))(?:\1[- ]?)?(H[12]|Q[1-4]|M\d\d)(?:[- /]\1)?")
_MONTHS = {"H": 6, "Q": 3, "M": 1}
_QUANTITY = re.compile(r"([-+]?)([$€£¥]?) ?(-?\d*\.?\d+) ?((?:[^\W\d]|[%°$€£¥])\D{,11}[23]?)?")
# Whether the day or the month comes first, only the rest of the column can tell.
DAY_AND_MONTH = re.compile(r"(\d\d?)([-./])(\d\d?)\2(\d{4}|\d\d)\b")


def plain(value: Any) -> Any:
    """A Python object, with text stripped. None if it is missing or blank."""
    if isinstance(value, np.generic):
        kind = value.dtype.kind
        value = (value.astype(f"{kind}8[us]") if kind in "mM" else value).item()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return value if isinstance(value, enum.Enum) else value.strip() or None
    if isinstance(value, dict) and value.keys() == {"left", "right"}:  # pandas' bin, in Arrow
        return "({left}, {right}]".format(**value)
    hash(value)  # A list or a dict is no value.
    return value if (value == value) is True else None


def as_text(value: Any) -> str:
    """Of a plain value. 3 and 3.0 are written alike, and a missing value is empty."""
    is_whole = isinstance(value, float) and value.is_integer()
    return "" if value is None else str(int(value) if is_whole else value)


def _number(value: Any) -> Any:
    if not isinstance(value, str):
        return value if isinstance(value, numbers.Real | Decimal) else None
    try:
        return None if "_" in value else float(value)
    except ValueError:
        return _BOOLEANS.get(value.lower())


def _offset(name: str | None, seconds: int | None) -> int | None:
    if name and seconds is None:
        raise ValueError(f"{name} names several time zones.")
    return seconds


@functools.lru_cache(maxsize=2**16)
def _day(text: str) -> datetime.datetime | None:
    """The start of the day or month that the text names, if it leaves nothing to guess."""
    if period := _PERIOD.fullmatch(text.upper()):
        text = f"{period[1]}-{_MONTHS[period[2][0]] * (int(period[2][1:]) - 1) + 1:02}-01"
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text)
    if not re.search(r"\d{4}|\d[- ]?[A-Za-z]{3}[- ]?\d\d", text):
        return None
    text = re.sub(r"(GMT|UTC)(?=[-+])|(?<=-\d\d)/\d{4}-.*", "", text)  # dateutil inverts GMT+1.
    parse = functools.partial(parser.parse, text, tzinfos=_offset)
    with contextlib.suppress(ValueError, ArithmeticError):
        # What dateutil would guess differs between the two calls.
        day = parse(default=EPOCHS[DATE])
        other = parse(default=datetime.datetime(2000, 3, 1), dayfirst=not re.match(r"\d{4}", text))
        return day if day == other else None
    return None


def _written_time(text: str, day_first: bool | None) -> Any:
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text)
    if found := DAY_AND_MONTH.match(text):
        if day_first is None or len(found[4]) < 4:
            return None
        day, month = found.group(1, 3) if day_first else found.group(3, 1)
        if int(month) > 12:
            return None
        text = f"{found[4]}-{month:0>2}-{day:0>2}{text[found.end() :]}"
    # Without its clock, a date repeats down the column, and is parsed once.
    if not (clock := _CLOCK.search(text)):
        days = _DAYS.fullmatch(text)
        return datetime.timedelta(int(days[1])) if days else _day(text)
    hours, half = int(clock[1]), (clock[4] or "").lower()
    hours = hours % 12 + 12 * (half == "p") if half else hours
    time = datetime.timedelta(0, 3600 * hours + 60 * int(clock[2] or 0) + float(clock[3] or 0))
    before, after = text[: clock.start()], text[clock.end() :]
    if not after and (days := _DAYS.fullmatch(before)):
        return datetime.timedelta(int(days[1] or 0)) + time if clock[3] or hours < 24 else None
    start = _day(f"{before.removesuffix(':').removesuffix('T')} 00:00{after}")
    return start and start + time


def _time(value: Any, day_first: bool | None = None) -> tuple[str, float] | None:
    if isinstance(value, str):
        try:
            value = _written_time(value, day_first)
        except OverflowError:
            return None
    value = getattr(value, "start_time", value)  # a pandas Period
    if isinstance(value, datetime.datetime):
        unit = ZONED_DATE if value.tzinfo else DATE
        return unit, (value - EPOCHS[unit]).total_seconds()
    if isinstance(value, datetime.date):
        return DATE, (value - EPOCHS[DATE].date()).total_seconds()
    if isinstance(value, datetime.time):
        since = datetime.datetime.combine(EPOCHS[DATE], value)
        return DURATION, (since - EPOCHS[ZONED_DATE if value.tzinfo else DATE]).total_seconds()
    return (DURATION, value.total_seconds()) if isinstance(value, datetime.timedelta) else None


def measure(value: Any, day_first: bool | None = None) -> tuple[str, float] | None:
    """The unit and the size of a plain value, with times in seconds. None if it has none."""
    if (number := _number(value)) is not None:
        return NUMBER, float(number)
    if time := _time(value, day_first):
        return time
    if isinstance(value, str) and (found := _QUANTITY.fullmatch(value)):
        sign, currency, number, unit = found.groups("")
        unit = unit.removesuffix("s") if len(unit) > 3 else unit
        return f"{currency}# {unit}".strip(), float(number) * (-1 if sign == "-" else 1)
    return None


def is_written_date(text: str) -> bool:
    """Whether the text was meant as a date or a time, although `measure` may not tell which."""
    if DAY_AND_MONTH.match(text) or _CLOCK.match(text) or re.match(r"\d{4}-\d\d-\d\d", text):
        return True
    has_month = any(map(parser.parserinfo().month, re.findall("[A-Za-z]+", text)))
    if re.search(r"\d" if has_month else r"\d\W\d\d?\W\d{4}", text):
        with contextlib.suppress(ValueError, ArithmeticError):
            return bool(parser.parse(text, ignoretz=True))
    return False


def meanings(value: Any) -> Iterator[str]:
    """What a plain value shares with its other spellings and types, from exact to loose."""
    if isinstance(value, enum.Enum):
        for part in (str(value), value.name, str(value.value)):
            yield from meanings(part)
    elif isinstance(value, uuid.UUID):
        yield from (f"text {x}" for x in (value, value.hex, str(plain(value.bytes)).casefold()))
    elif value is None or value in MISSING:
        yield "missing"
    elif (number := _number(value)) is not None:
        if isinstance(value, str) and value.isdecimal():
            number = int(value)  # A float would round a long code.
        yield f"number {int(number) if number % 1 == 0 else float(number)}"
        if number % 1 and abs(number) < 1e30:
            yield f"float32 {np.float32(number)}"
    elif time := _time(value):
        yield f"{time[0]} {time[1]:.6f}"
    if isinstance(value, bool):
        yield "text yes" if value else "text no"
    if value is not None:
        # pandas writes a bin as (0, 30] or as (0.0, 30.0].
        yield "text " + re.sub(r"\.0(?=[,)\]])", "", str(value).casefold())
