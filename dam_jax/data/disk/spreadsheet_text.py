"""Prevents CSV injection: a spreadsheet program runs any cell that starts like a formula."""

import re

# Also after a semicolon, a tab or a line break, where a spreadsheet set to another separator would start a cell.
FORMULA_START = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[ "]*[=+\-@＝＋－＠])')
_NUMBER = re.compile(r"[+-]?[0-9]+(?:[.,][0-9]+)?(?:[eE][+-]?[0-9]+)?")


def kept_as_text(cell: str) -> str:
    """Puts an apostrophe before anything that could start a formula."""
    return FORMULA_START.sub("'", cell)


def kept_as_text_or_number(cell: str) -> str:
    """Like `kept_as_text`, but leaves a signed number such as -3 alone."""
    return cell if _NUMBER.fullmatch(cell) else kept_as_text(cell)
