"""Which words may be kept outside the text that they came from: in a run's tables, or in a sketch.

An address or a long number never may, however often it occurs. Another word may once enough texts have it, of which
two are neither copies nor quotations of each other.
"""

import functools
import ipaddress
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Literal

MIN_ROWS = 3
# A run that began under rule 1 resumes under it, since its checkpoints have a column for each word that it let through.
Rule = Literal[1, 2]
NEWEST: Rule = 2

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
_MAY_HAVE_IDENTIFIER = re.compile(r"[\d@]|[.:][\w:/]")  # most texts do not, and this is far quicker to tell
_MAY_BE_AN_ADDRESS = re.compile(
    r"(?<![\w.+%'@-])(?<!://)(?:[\w.+%'-]++@)?(?P<host>[\w-]++(?:\.[\w-]++)++)(?P<port>:\d{2,5}\b)?(?:[/?#]\S+)?"
)
_MAY_BE_AN_IP = re.compile(r"(?<![\w:])[\da-f]*+(?::[\da-f]*+){2,}+(?:\.\d++)*+", re.IGNORECASE)
_PRIVATE_SUFFIXES = "local", "localdomain", "internal", "intranet", "lan", "home", "corp", "test", "example", "invalid"
_QUOTED = re.compile(r"^[ \t]*>.*|^(?:-+ ?(?:Original|Forwarded) message|On .{1,200} wrote:$)(?s:.*)", re.I | re.M)
_LETTERS = re.compile(r"\w+")
_SENTENCE = re.compile(r".+?(?:[.!?](?=\s)|(?=\s>)|\Z)", re.DOTALL)
_MIN_QUOTATION_WORDS = 5  # two texts that share so long a sentence took it from one source


@functools.cache
def _public_suffixes() -> Any:
    """The list that the library ships. It fetches and stores nothing."""
    import tldextract

    return tldextract.TLDExtract(cache_dir=None, suffix_list_urls=(), extra_suffixes=_PRIVATE_SUFFIXES)


def _redact_address(found: re.Match[str]) -> str:
    is_run_on = re.fullmatch(r"\w+\.[A-Z][a-z]+", found[0])  # as in "Really.It is"
    return " " if found["port"] or (not is_run_on and _public_suffixes()(found["host"][-253:]).suffix) else found[0]


def _redact_ip(found: re.Match[str]) -> str:
    try:
        return " " if ipaddress.ip_address(re.sub(r"(?<!:):$", "", found[0])) else found[0]
    except ValueError:
        return found[0]


def without_identifiers(text: str, rule: Rule = NEWEST) -> str:
    """With a space in place of each address and long number."""
    if not _MAY_HAVE_IDENTIFIER.search(text):
        return text
    if rule > 1:
        text = _MAY_BE_AN_ADDRESS.sub(_redact_address, _MAY_BE_AN_IP.sub(_redact_ip, text))
    return _IDENTIFIER.sub(" ", text)


class SharedWords:
    """Collects the words of two distinct texts, in one pass. `tokenize` gives a text's words."""

    def __init__(self, tokenize: Callable[[str], Iterable[str]]) -> None:
        self.words, self._tokenize = set[str](), tokenize
        self._first: dict[str, frozenset[int]] = {}  # for each other word, hashes of the one text and of its sentences

    def add(self, text: str, words: Iterable[str]) -> None:
        """`words` is its words, without identifiers."""
        if not (unshared := set(words) - self.words):
            return
        unquoted = _QUOTED.sub("", text)
        sentences = _SENTENCE.findall(unquoted)
        spellings = [tuple(_LETTERS.findall(sentence.casefold())) for sentence in sentences]
        whole = hash(tuple(itertools.chain(*spellings)))
        sources = [hash(each) if len(each) >= _MIN_QUOTATION_WORDS else whole for each in spellings]
        hashes = frozenset((whole, *sources))
        for sentence, source in zip(sentences, sources):
            for word in (
                unshared if sentence == text else unshared.intersection(self._tokenize(sentence))
            ) - self.words:
                if source not in self._first.setdefault(word, hashes):
                    self.words.add(word)
                    del self._first[word]


def common_words(
    rows: Iterable[str], tokenize: Callable[[str], Iterable[str]], min_rows: int = MIN_ROWS, rule: Rule = NEWEST
) -> set[str]:
    """The words of at least that many rows, which are not all copies of one. `tokenize` gives a text's words."""
    if rule == 1:
        return _common_words_by_rule_1(rows, tokenize, min_rows)
    counts, shared = Counter[str](), SharedWords(tokenize)
    for row, copies in Counter(rows).items():
        words = set(tokenize(without_identifiers(row, rule)))
        shared.add(row, words)
        counts.update(dict.fromkeys(words, copies) if copies > 1 else words)  # counting a set is faster
    return {word for word, count in counts.items() if count >= min_rows and (word in shared.words or min_rows < 2)}


def _common_words_by_rule_1(rows: Iterable[str], tokenize: Callable[[str], Iterable[str]], min_rows: int) -> set[str]:
    """Under rule 1, any two rows that differ in more than their spacing are independent."""
    counts, distinct_counts = Counter[str](), Counter[str]()
    for row, copies in Counter(" ".join(row.split()) for row in rows).items():
        words = set(tokenize(without_identifiers(row, 1)))
        distinct_counts.update(words)
        counts.update(dict.fromkeys(words, copies))
    return {word for word, count in counts.items() if count >= min_rows and (distinct_counts[word] > 1 or min_rows < 2)}
