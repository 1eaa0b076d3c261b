"""Applies Excel's number formats, so that a cell reads as it does when the sheet is saved as CSV.

Neither openpyxl nor calamine renders these formats.
"""

import datetime
import decimal
import re
from typing import Any

GENERAL = "General"

_SECTION = re.compile(r'(?:"[^"]*"|\\.|\[[^\]]*\]|[^;])*')
# A token is quoted or escaped text, a currency such as [$€-407], padding or a colour, or any other character.
_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]|(.)', re.DOTALL)
_DIGIT = "0#?"
_EXACT = decimal.Context(prec=400, rounding=decimal.ROUND_HALF_UP)


def render(value: Any, number_format: str = GENERAL) -> str:
    """Returns a cell's displayed text. Dates are always ISO 8601, since the usual date formats depend on the locale."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, int | float):
        formatted = None if number_format == GENERAL else _formatted(value, number_format)
        return formatted or (str(value) if isinstance(value, int) else f"{value:.15g}")
    return str(value)


def _formatted(value: float, number_format: str) -> str | None:
    """Returns None for a format that is not a plain pattern of digits, such as a fraction or a condition."""
    sections = _SECTION.findall(number_format)[::2]  # for positive numbers, negative ones and zero
    section = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    tokens = [("".join(found[:3]), found[3]) for found in _TOKEN.findall(sections[section])]
    pattern = "".join(symbol for _, symbol in tokens)
    if re.search(r"[A-Za-z/@]|,(?![0#?])", pattern) or re.search(r"\[[<>=]", number_format) or abs(value) > 1e300:
        return None
    whole_places, _, decimal_places = re.sub(r"[^0#?.]", "", pattern).partition(".")
    scaled = _EXACT.multiply(decimal.Decimal(repr(abs(value))), 100 ** pattern.count("%"))
    rounded = scaled.quantize(decimal.Decimal(1).scaleb(-min(len(decimal_places), 30)), context=_EXACT)
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(whole_places.count("0"))
    decimals = decimals.rstrip("0").ljust(decimal_places.count("0"), "0")
    # If the number has more digits than the format has placeholders, the first placeholder takes the extra ones.
    spare = len(whole) - len(whole_places)
    digits = [whole[: spare + 1], *whole[spare + 1 :]] if spare > 0 else [""] * -spare + list(whole)
    if "," in pattern:
        digits = [re.sub(r"(?<=\d)(?=(?:\d{3})+$)", ",", whole)] + [""] * (len(whole_places) - 1)
    remaining = iter([*(digits if whole_places else []), *decimals])
    point = ("" if whole_places else whole) + "."
    parts = [
        text or (next(remaining, "") if symbol and symbol in _DIGIT else {",": "", ".": point}.get(symbol, symbol))
        for text, symbol in tokens
    ]
    return "-" * (value < 0 and section == 0 and bool(rounded)) + "".join(parts).strip()
