"""Take dates and times of day out of a system prompt. Clients rewrite them on every request.

Other digits stay: a customer's number makes another prompt.
"""

import re

_YEAR, _MONTH_NUMBER, _DAY = r"(?:19|20)\d\d", r"(?:0?[1-9]|1[0-2])", r"(?:0?[1-9]|[12]\d|3[01])"
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?)\.?"
)
_WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\.?"
_NTH = rf"{_DAY}(?:st|nd|rd|th|\.)?"
_DATES = (
    rf"{_YEAR}[-/.]{_MONTH_NUMBER}[-/.]{_DAY}",
    rf"{_DAY}[-/.]{_DAY}[-/.]{_YEAR}",
    rf"{_DAY}/{_DAY}/\d\d",
    rf"{_NTH}(?: of |[ -]){_MONTH}(?:,?[ -]{_YEAR})?",
    rf"{_MONTH} +{_NTH}(?:,? {_YEAR})?",
    rf"{_MONTH} {_YEAR}",
    rf"{_YEAR}年{_MONTH_NUMBER}月{_DAY}日(?: ?星期.)?",
)
_HALF_OF_DAY = r"\s?[ap]\.?m\b"
_TIMES = (
    rf"[012]?\d:[0-5]\d(?::[0-6]\d(?:[.,]\d+)?)?(?:{_HALF_OF_DAY})?(?:z|[+-]\d\d:?\d\d)?",
    rf"[01]?\d{_HALF_OF_DAY}",
    r"\d+ o'clock",
)
_DATE, _TIME = "|".join(_DATES), "|".join(_TIMES)
_MOMENT = re.compile(
    rf"(?<![0-9a-z])(?:(?:{_WEEKDAY},? )?(?:{_DATE})(?:,? \(?{_WEEKDAY}|t(?:{_TIME}))?|{_TIME})(?![0-9a-z])",
    re.IGNORECASE,
)
_HAS_DIGIT = re.compile(rb"[0-9]").search


def without_dates(text: bytes) -> bytes:
    # Most lines of a long prompt have no digit, and are spared the slow pattern.
    lines = [_MOMENT.sub("", line.decode()).encode() if _HAS_DIGIT(line) else line for line in text.split(b"\n")]
    return b"\n".join(lines)
