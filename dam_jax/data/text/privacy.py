"""Which words may be kept outside the text that they came from: in a run's tables, or in a sketch.

An address or a long number never may, however often it occurs. Another word may enter a table once so many rows have
it that it points to none of them.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable

LEAST_ROWS = 3

# A pattern opens only where its run of characters does, and gives nothing back, so the search is linear.
_IDENTIFIER = re.compile(
    r"""(?:[a-z]{2,9}://|\bwww\.)\S+                                                # a link
      | (?<![\w.+%'-])[\w.+%'-]*+@[\w.-]+                                           # an e-mail address or a handle
      | (?<![\w.-])(?:[\w-]++\.)+(?:(?:com|org|net|edu|gov|io|info|de|uk|fr)\b(?:/\S*)?|[a-z]{2,6}/\S+)  # a domain
      | (?<![a-z_\d])(?:[a-z_]*+\d){5}[a-z_\d]*+(?:[ .()/–-]{1,2}\d+)*              # a word with five digits or more
      | \d(?:[ \u00a0.()/–-]{0,2}\d){6,}                                            # seven digits or more, in groups
      | \b\d{1,3}(?:\.\d{1,3}){3}\b                                                 # an IP address""",
    re.IGNORECASE | re.VERBOSE,
)
_MAY_HOLD_ONE = re.compile(r"[\d@]|\.\w|://")  # most texts do not, and this is far quicker to tell


def without_identifiers(text: str) -> str:
    """With a space in place of each address and long number."""
    return _IDENTIFIER.sub(" ", text) if _MAY_HOLD_ONE.search(text) else text


def common_words(rows: Iterable[str], cut: Callable[[str], Iterable[str]], least_rows: int = LEAST_ROWS) -> set[str]:
    """The words of at least that many rows, which are not all copies of one. `cut` gives a text's words."""
    in_rows, in_distinct_rows = Counter[str](), Counter[str]()
    for row, copies in Counter(" ".join(row.split()) for row in rows).items():
        own = set(cut(without_identifiers(row)))
        in_distinct_rows.update(own)
        in_rows.update(dict.fromkeys(own, copies) if copies > 1 else own)
    least_distinct = min(2, least_rows)
    return {word for word, count in in_rows.items() if count >= least_rows and in_distinct_rows[word] >= least_distinct}
